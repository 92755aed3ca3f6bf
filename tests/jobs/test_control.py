"""jobs, wait, stop, status, exec and clean."""

import datetime

from tests.cluster import wait_until
from tests.jobs.support import SLEEP, sh, start, states

FIELDS = "id name owner state exit_code attempt started ended snapshot git command env nodes cause"


def test_json_has_the_contracts_fields(local_world):
    snapshot = local_world.json("push")["snapshot"]
    first = local_world.detach("--", "true")
    command = sh("[ $SPIN_NODE_RANK = 0 ] && exec sleep 600; exit 3")
    local_world.spin("run", "--all", "--name", "two", "-e", "A=b", *command, env={"SPIN_USER": "alice"}, code=3)

    listing = local_world.json("jobs")
    newest, oldest = listing.pop("jobs")
    assert (listing, oldest["id"]) == ({"unreachable": []}, first)
    assert local_world.json("jobs", "two") == local_world.json("jobs", newest["id"][:6]) == newest
    assert newest.keys() >= set(FIELDS.split())
    started, ended = (datetime.datetime.fromisoformat(newest[name]) for name in ("started", "ended"))
    assert started <= ended
    expected = {"name": "two", "owner": "alice", "state": "failed", "exit_code": 3, "attempt": 0, "git": None}
    assert newest.items() >= {**expected, "snapshot": snapshot, "command": command[1:], "env": {"A": "b"}}.items()
    assert newest["nodes"] == [
        {"name": "node0", "rank": 0, "state": "stopped", "exit_code": 143},
        {"name": "node1", "rank": 1, "state": "failed", "exit_code": 3},
    ]
    cause = {"node": "node1", "kind": "exit", "message": "exited with code 3", "worker_exit_code": None}
    assert newest["cause"].items() >= cause.items()
    assert "node1: exited with code 3" in local_world.spin("jobs", "two").stdout
    assert local_world.json("wait")["id"] == first  # the latest of one's own


def test_stop_leaves_no_process_however_it_hides(world):
    script = """
        sh -c 'sleep 600 & wait' &
        setsid sh -c 'sleep 600 &'
        env -i setsid sh -c 'sleep 600 &'
        sh -c 'trap "" TERM; echo up; exec sleep 600' &
        wait
    """
    job = start(world, *sh(script))

    def sleepers():
        return [process for process in world.cluster.processes() if process.cmdline == ["sleep", "600"]]

    wait_until(lambda: len(sleepers()) == 8, "every child to start")
    running = world.json("jobs", job)
    assert (running["state"], running["ended"], running["exit_code"]) == ("running", None, None)
    assert [node["jobs"] for node in world.json("status")["nodes"]] == [[job], [job]]

    info = world.json("stop", "--grace", "0.5")
    assert not sleepers()
    assert (info["state"], info["cause"], set(states(info).values())) == ("stopped", None, {"stopped"})
    world.spin("wait", job, code=130)


def test_a_command_that_succeeds_leaves_no_daemon_behind(local_world):
    local_world.spin("run", *sh("setsid sleep 600 &"))
    assert not local_world.job_processes()


def test_a_bare_stop_refuses_to_choose_and_a_stop_never_restarts(local_world):
    first, second = (local_world.detach("--restarts", "3", *sh(SLEEP)) for _ in range(2))
    refusal = local_world.spin("stop", code=2).stderr
    assert first in refusal
    assert second in refusal
    assert local_world.json("stop", second)["attempt"] == 0
    assert local_world.json("stop")["id"] == first


def test_a_job_that_does_not_exist_is_explained(local_world):
    assert "you have no job" in local_world.spin("logs", code=1).stderr
    assert "no job nope" in local_world.spin("wait", "nope", code=2).stderr


def test_a_second_controller_sees_and_controls_the_same_jobs(ssh_world):
    job = start(ssh_world, *sh(SLEEP))
    laptop = ssh_world.cluster.root / "laptop"
    laptop.mkdir(mode=0o700)
    other = dict.fromkeys(["XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"], str(laptop))
    assert sorted(ssh_world.spin("logs", env=other).stdout.splitlines()) == ["[node0] up", "[node1] up"]
    ssh_world.spin("run", "--all", "--", "true", env=other)
    assert ssh_world.json("stop", env=other)["id"] == job
    assert ssh_world.json("jobs", job)["state"] == "stopped"


def test_exec_folds_equal_output_and_is_no_job(world):
    world.configure(activate="export A=a", env={"B": "b"})
    assert world.spin("exec", *sh("echo $A$B")).stdout == "[node[0-1]] ab\n"
    assert world.json("jobs")["jobs"] == []


def test_exec_exits_as_the_lowest_failing_rank(local_world):
    local_world.configure(nodes=local_world.cluster.names)
    script = "case $PWD in */node1/*) exit 5;; */node3/*) exit 4;; esac"
    assert "node3: exited with code 4" in local_world.spin("exec", *sh(script), code=5).stderr
    local_world.spin("exec", "--", "no-such-program", code=127)


def test_clean_keeps_running_jobs_and_outputs_unless_their_job_is_named(local_world):
    local_world.spin("run", "--name", "plain", *sh("echo 1 > plain.out"))
    local_world.spin("run", "--name", "isolated", "--isolate", *sh("echo 1 > isolated.out"))
    running = local_world.detach("--name", "running", *sh(SLEEP))

    def after(*arguments, code=0):
        local_world.spin("clean", *arguments, code=code)
        outputs = sorted(
            path.name for path in local_world.home("node0").rglob("*.out") if local_world.project.name in str(path)
        )
        return [job["name"] for job in local_world.json("jobs")["jobs"]], outputs

    assert after() == (["running", "isolated", "plain"], ["isolated.out", "plain.out"])
    assert after("--older-than", "0") == (["running", "isolated"], ["isolated.out", "plain.out"])
    assert after("--job", "isolated") == after("--job", running, code=1) == (["running"], ["plain.out"])
    local_world.spin("stop")


def test_a_name_stops_the_running_job_and_not_a_later_one_that_is_over(local_world):
    job = local_world.detach("--name", "train", "--", "sleep", "600")
    local_world.spin("run", "--name", "train", "--", "false", code=1)
    assert "give its id" in local_world.spin("stop", "train", env={"SPIN_USER": "another"}, code=2).stderr
    assert local_world.json("stop", "train")["id"] == job


def test_clean_keeps_a_job_while_one_of_its_nodes_is_silent(own_world):
    world = own_world(2)
    world.spin("run", "--all", "--", "true")
    world.cluster.crash("node1")
    assert world.json("clean", "--older-than", "0", code=1)["removed"] == []
