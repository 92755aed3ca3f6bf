import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import spin_agent
from tests import fake_gpus
from tests.cluster import wait_until
from tests.fake_gpus import FakeGpus
from tests.jobs.support import until

SHOW = 'echo "$CUDA_VISIBLE_DEVICES $SPIN_NPROC_PER_NODE $PET_NPROC_PER_NODE"'


def state(world, job):
    return world.json("jobs", job)["state"]


def hold(world, *options):
    """Start a job that keeps its GPUs until it is stopped."""
    return world.detach(*options, "--", "sh", "-c", f"{SHOW}; exec sleep 600")


def test_a_claim_sets_the_devices_and_the_process_count(local_world, gpus):
    lines = local_world.spin("run", "--all", "--gpus", "2", "--", "sh", "-c", SHOW).stdout.splitlines()
    assert sorted(lines) == ["[node0] 0,1 2 2", "[node1] 2,3 2 2"]


def test_a_shortage_names_the_holders_and_claims_nothing(local_world, gpus):
    gpus.set_users({2: 4242})
    holder = hold(local_world, "--nodes", "1", "--gpus", "1")
    local_world.await_log(holder, "3 1 1")

    error = local_world.spin("run", "--all", "--gpus", "1", "--", "true", code=125).stderr
    assert "node1" in error and "process 4242" in error and f"job {holder}" in error and "--queue" in error
    assert local_world.spin("run", "--gpus", "2", "--", "sh", "-c", SHOW).stdout == "[node0] 0,1 2 2\n"
    local_world.spin("run", "--all", "--", "true")  # without --gpus, nothing is claimed or waited for
    local_world.spin("stop", holder)


def test_asking_for_more_than_a_node_has_fails_even_with_the_queue(local_world, gpus):
    assert "it has 2 GPUs" in local_world.spin("run", "--gpus", "3", "--queue", "--", "true", code=125).stderr


def test_a_job_is_told_of_a_doubtful_count_and_refused_if_it_needs_an_unknown_one(local_world, gpus):
    mistaken = local_world.spin("run", "-e", "CUDA_VISIBLE_DEVICES=0,7", "--", "sh", "-c", SHOW)
    assert mistaken.stdout == "[node0] 0,7 1 1\n" and "ends at '7'" in mistaken.stderr
    fake_gpus.describe(gpus.folder, {"all": {"exit": 18, "says": "Driver/library version mismatch"}})
    assert "version mismatch" in local_world.spin("run", "--", "true").stderr
    assert "version mismatch" in local_world.spin("run", "--", "torchrun", "train.py", code=125).stderr


def test_a_missing_program_is_found_out_before_queueing(local_world, gpus):
    local_world.spin("run", "--gpus", "1", "--queue", "-d", "--", "no-such-program", code=127)
    assert local_world.json("jobs")["jobs"] == []


@pytest.mark.parametrize("upgraded", [False, True], ids=["one version", "across an upgrade"])
def test_the_queue_is_first_come_first_served(local_world, gpus, tmp_path, upgraded):
    holder = hold(local_world, "--nodes", "1", "--gpus", "1")
    log = f"echo $0 >> {tmp_path}/$SPIN_NODE_NAME"
    large = local_world.detach("--all", "--gpus", "2", "--queue", "--", "sh", "-c", log, "large")
    if upgraded:
        agent = shutil.copytree(Path(spin_agent.__file__).parent, tmp_path / "next/spin_agent")
        (agent / "news.py").write_text("# so that this is another version")
        local_world.env["PYTHONPATH"] = str(agent.parent)
    small = local_world.detach("--nodes", "1", "--gpus", "1", "--queue", "--", "sh", "-c", log, "small")
    assert [state(local_world, job) for job in (large, small)] == ["queued", "queued"]
    assert large in local_world.spin("run", "--nodes", "1", "--gpus", "1", "--", "true", code=125).stderr

    local_world.spin("stop", holder)
    local_world.spin("wait", small)
    assert (tmp_path / "node1").read_text() == "large\nsmall\n"


def test_jobs_submitted_together_in_opposite_orders_do_not_deadlock(local_world, gpus):
    submissions = [
        local_world.start("run", "--nodes", nodes, "--gpus", "2", "--queue", "--", "true")
        for nodes in ("0,1", "1,0", "1", "0", "0,1")
    ]
    assert [child.wait(200) for child in submissions] == [0] * 5


def test_a_queued_job_runs_the_code_that_it_was_submitted_with(local_world, gpus):
    gpus.set_users({0: 4242})
    local_world.write({"version": "old\n"})
    job = local_world.detach("--push", "--gpus", "2", "--queue", "--", "cat", "version")
    local_world.write({"version": "new\n"})
    local_world.spin("push")
    assert state(local_world, job) == "queued"
    gpus.set_users({})
    assert local_world.spin("logs", job, "--follow").stdout == "[node0] old\n"


def test_stopping_a_queued_job_frees_its_place_and_its_claims(local_world, gpus):
    gpus.set_users({3: 4242})
    job = local_world.detach("--all", "--gpus", "2", "--queue", "--", "true")
    assert local_world.json("stop", job)["state"] == "stopped"
    local_world.spin("wait", job, code=130)
    local_world.spin("run", "--gpus", "2", "--", "true")


def test_a_crash_frees_its_claims(local_world, gpus):
    holder = hold(local_world, "--gpus", "2")
    local_world.await_log(holder, "0,1")
    [orphan] = local_world.job_processes()
    follower = local_world.detach("--gpus", "2", "--queue", "--", "sh", "-c", f"! grep -q . /proc/{orphan.pid}/cmdline")
    os.kill(local_world.supervisors()[0].pid, signal.SIGKILL)
    local_world.spin("wait", follower)


@pytest.mark.slow
def test_a_sweep_fills_all_the_nodes(local_world, gpus, tmp_path):
    script = f"touch {tmp_path}/$SPIN_NODE_NAME-$CUDA_VISIBLE_DEVICES; {until(tmp_path / 'go')}"
    jobs = [local_world.detach("--nodes", "any", "--gpus", "1", "--queue", "--", "sh", "-c", script) for _ in range(12)]
    wait_until(lambda: sorted(os.listdir(tmp_path)) == ["node0-0", "node0-1", "node1-2", "node1-3"], "four to run")
    listed = local_world.json("jobs")["jobs"]
    assert sorted(job["state"] for job in listed) == ["queued"] * 8 + ["running"] * 4
    assert sorted(node["name"] for job in listed for node in job["nodes"]) == ["node0"] * 2 + ["node1"] * 2
    (tmp_path / "go").touch()
    wait_until(
        lambda: [job["state"] for job in local_world.json("jobs")["jobs"]] == ["succeeded"] * len(jobs), "all", 120
    )


def test_any_takes_the_least_busy_nodes(local_world):
    busy = local_world.detach("--", "sleep", "600")
    assert local_world.spin("run", "--nodes", "any", "--", "echo").stdout == "[node1] \n"
    assert "any:3" in local_world.spin("run", "--nodes", "any:3", "--", "true", code=2).stderr
    local_world.spin("stop", busy)


def with_gpus(world):
    fakes = {node: FakeGpus.on_node(world.home(node), count=1) for node in world.nodes}
    world.configure(lost_after="3s")
    world.spin("push")
    return fakes


def test_a_queued_job_starts_with_the_controller_cut_off(own_world):
    world = own_world(2)
    fakes = with_gpus(world)
    fakes["node1"].set_users({0: 4242})
    world.write({".env": "TOKEN=hunter2hunter2\n"})
    script = 'echo "$SPIN_NODE_RANK $SPIN_MASTER_PORT ${#TOKEN}" > ~/ran'
    world.detach("--all", "--gpus", "1", "--queue", "--secret", "TOKEN", "--", "sh", "-c", script)
    world.spin("disconnect")
    world.cluster.cut("controller")
    fakes["node1"].set_users({})

    def report(node):
        path = world.home(node) / "ran"
        return path.exists() and path.read_text().split()

    first, second = (wait_until(lambda node=node: report(node), f"the job on {node}") for node in world.nodes)
    assert (first[0], second[0]) == ("0", "1") and first[1:] == second[1:] == [first[1], "14"]


def test_a_queued_job_outlasts_a_reboot_unless_it_has_secrets(own_world):
    world = own_world(2)
    fakes = with_gpus(world)
    for fake in fakes.values():
        fake.set_users({0: 4242})
    queue = ["--all", "--gpus", "1", "--queue"]
    secret = world.detach(*queue, "--secret", "TOKEN", "--", "true", env={"TOKEN": "hunter2hunter2"})
    plain = world.detach(*queue, "--", "true")
    world.cluster.crash("node1")
    world.cluster.boot("node1")
    cause = world.json("wait", secret, code=125)["cause"]
    assert cause["node"] == "node1" and "secrets" in cause["message"]
    for fake in fakes.values():
        fake.set_users({})
    world.spin("wait", plain)


def test_the_documented_sweep_runs(local_world, gpus):
    sweep = (Path(__file__).parents[2] / "docs/python.md").read_text().partition("```python\n")[2].partition("```")[0]
    assert len(sweep.strip().splitlines()) <= 10
    local_world.write({"train.py": "import sys\nprint(f'val_loss={abs(float(sys.argv[2]) - 0.001)}')\n"})
    output = local_world.program([sys.executable, "-c", sweep]).stdout
    assert len(output.splitlines()) == 4 and "0.001 succeeded 0.0" in output.splitlines()
