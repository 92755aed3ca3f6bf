"""Jobs that look after themselves: nothing here keeps a controller attached while the fault plays out."""

import os
import time
from pathlib import Path

import pytest

from tests.cluster import wait_until
from tests.jobs.support import (
    SLEEP,
    Gate,
    agents,
    await_no_processes,
    await_text,
    blamed,
    kill,
    lines_of,
    sh,
    start,
    states,
)

LOST_AFTER = "5s"  # short, and yet safe on a busy machine
SECOND_TIME_LUCKY = 'echo "up $SPIN_ATTEMPT rank $SPIN_NODE_RANK"; [ $SPIN_ATTEMPT = 1 ] || exec sleep 600'


def on_end_calls(world):
    """Set `on_end`, and return the function that lists its calls."""
    calls = world.project.with_suffix(".calls")
    calls.touch()
    world.configure(on_end=f'echo "$SPIN_JOB_STATE/$SPIN_JOB_CAUSE" >> {calls}')
    return lambda: calls.read_text().splitlines()


def test_one_nodes_failure_stops_the_rest_with_no_controller_or_agent(ssh_world):
    world, gate = ssh_world, Gate(ssh_world)
    calls = on_end_calls(world)
    job = start(world, *sh(f"echo up; [ $SPIN_NODE_RANK = 0 ] && exec sleep 600; {gate.wait}; exit 7"))
    kill([agent for node in world.nodes for agent in agents(world, node)])
    gate.open()
    wait_until(lambda: not world.supervisors(), "the job to end", timeout=60)
    assert (world.job_processes(), calls()) == ([], ["failed/node1: exited with code 7"])
    info = world.json("wait", job, code=7)
    assert (blamed(info), states(info)) == (("node1", "exit"), {"node0": "stopped", "node1": "failed"})


def test_on_end_runs_once_and_cannot_change_the_verdict(local_world):
    local_world.configure(on_end='echo "ended: $SPIN_JOB_STATE"; exit 4')
    output = local_world.spin("run", "--all", "--", "true").stdout
    assert output.splitlines() == ["[node0] ended: succeeded", "[node0] spin: on_end exited with code 4"]


def test_on_end_fails_in_front_of_tee(local_world):
    local_world.configure(on_end="sh -c 'exit 3' | tee /dev/null")
    assert "spin: on_end exited with code 3" in local_world.spin("run", "--", "true").stdout


def test_on_end_starts_a_line_of_its_own(local_world):
    local_world.configure(on_end="echo ended")
    local_world.spin("run", "--", "printf", "step 5")
    assert local_world.spin("logs").stdout == "[node0] step 5\n[node0] ended\n"


def test_a_restart_has_a_new_port_and_begins_when_the_last_attempt_is_gone(world):
    script = """
        echo "attempt $SPIN_ATTEMPT port $SPIN_MASTER_PORT"
        [ $SPIN_ATTEMPT = 1 ] && exec test -e $0.ended
        [ $SPIN_NODE_RANK = 1 ] && { until [ -e $0.up ]; do sleep 0.1; done; exit 3; }
        trap 'sleep 2; touch $0.ended; exit' TERM
        touch $0.up; sleep 600 & wait
    """
    result = world.spin("run", "--all", "--restarts", "2", *sh(script), world.project)
    first, mark, second = lines_of("node1", result.stdout)
    assert mark == "spin: attempt 1 begins; the last ended on node1: exited with code 3"
    assert (first.split()[1], second.split()[1]) == ("0", "1")
    assert first.split()[3] != second.split()[3]
    assert lines_of("node0", result.stdout) == [first, mark, second]


def test_restarts_run_out(local_world):
    calls = on_end_calls(local_world)
    job = local_world.detach("--restarts", "1", *sh("echo $SPIN_ATTEMPT; exit 3"))
    assert (local_world.json("wait", job, code=3)["attempt"], len(calls())) == (1, 1)
    assert lines_of("node0", local_world.spin("logs", "--tail", "3").stdout)[::2] == ["0", "1"]


@pytest.mark.parametrize("victim", ["node0", "node1"])
def test_a_killed_supervisors_processes_are_ended_and_its_node_is_named(ssh_world, victim):
    ssh_world.configure(lost_after=LOST_AFTER)
    job = start(ssh_world, *sh("env -i setsid sleep 600 & " + SLEEP))
    kill(ssh_world.supervisors(victim))
    await_no_processes(ssh_world)
    info = ssh_world.json("wait", job, code=125)
    assert (blamed(info), info["cause"]["message"]) == ((victim, "node-lost"), "its supervisor was killed")
    assert not [process for process in ssh_world.cluster.processes() if process.cmdline == ["sleep", "600"]]


def test_orphans_are_ended_even_if_the_keeper_dies_too(ssh_world):
    job = ssh_world.detach(*sh(SLEEP))
    ssh_world.await_log(job, "up")
    watchdogs = [process for process in ssh_world.cluster.processes("node0") if "spin-watchdog" in process.cmdline]
    kill(watchdogs + ssh_world.supervisors())
    assert blamed(ssh_world.json("wait", job, code=125)) == ("node0", "node-lost")
    assert not ssh_world.job_processes()


def test_a_job_is_unknown_while_its_node_is_down_and_failed_once_it_is_back(own_world):
    world = own_world(1)
    job = start(world, *sh(SLEEP))
    world.cluster.crash("node0")
    listing = world.json("jobs")
    assert (listing["jobs"][0]["state"], listing["unreachable"]) == ("unknown", ["node0"])
    world.cluster.boot("node0")
    assert world.json("wait", job, code=125)["cause"]["message"] == "the node restarted"
    assert world.spin("logs").stdout == "[node0] up\n"


@pytest.mark.parametrize("victim", ["node0", pytest.param("node1", marks=pytest.mark.slow)])
def test_a_spare_takes_a_lost_rank_and_the_node_that_comes_back_stays_out(own_world, victim):
    world = own_world(3)
    world.nodes, spare = world.nodes[:2], world.nodes[2]
    world.configure(nodes=world.nodes, spares=[spare], lost_after=LOST_AFTER)
    calls, gate = on_end_calls(world), Gate(world)
    world.write({"job.sh": f"{SECOND_TIME_LUCKY}; echo $SPIN_MASTER_ADDR; {gate.wait}"})
    job = start(world, "--push", "--restarts", "1", "--grace", "1", "--", "sh", "job.sh")
    world.cluster.cut(victim)
    wait_until(lambda: world.job_processes(spare), "the spare to start", timeout=90)
    assert not world.job_processes(victim)
    world.cluster.heal(victim)
    gate.open()

    info = world.json("wait", job)
    ranks = [spare if node == victim else node for node in world.nodes]
    assert (info["attempt"], [node["name"] for node in info["nodes"]], calls()) == (1, ranks, ["succeeded/"])
    output, rank = world.spin("logs").stdout, world.nodes.index(victim)
    assert lines_of(victim, output) == [f"up 0 rank {rank}"]
    assert lines_of(spare, output)[1:] == [f"up 1 rank {rank}", world.cluster.address(ranks[0])]


def test_a_follower_does_not_wait_for_a_node_that_was_lost(own_world):
    world = own_world(3)
    world.configure(lost_after="3s")
    run = world.start("run", "--all", *sh(SLEEP))
    wait_until(lambda: len(world.job_processes()) == 3, "the job to start", timeout=120)
    world.cluster.cut("node2")
    _, stderr = run.communicate(timeout=120)
    assert run.returncode == 125
    assert "node2 was lost" in stderr
    assert "trying again" not in stderr  # which is said once the connection has timed out


def test_the_halves_of_an_even_split_both_end_and_give_one_account(own_world):
    world = own_world(2)
    world.configure(lost_after="3s", rejoin_within="1s")
    job = start(world, "--restarts", "1", *sh(SLEEP))
    world.cluster.isolate_peers()
    await_no_processes(world)
    info = world.json("wait", job, code=125)
    assert (blamed(info), info["attempt"]) == (("node1", "node-lost"), 0)
    assert "node0 is in no majority, and may be the one that was cut off" in info["cause"]["message"]


def test_of_two_nodes_the_one_that_the_controller_lost_too_stays_blamed(own_world):
    world = own_world(2)
    world.configure(lost_after="3s")
    run = world.start("run", "--all", *sh(SLEEP))
    await_text(run, "up", 2)
    world.cluster.cut("node0")
    assert "node0 was lost" in run.communicate(timeout=120)[1]
    world.cluster.heal("node0")
    wait_until(lambda: not world.json("jobs")["unreachable"], "node0 to answer", timeout=120)
    assert blamed(world.json("wait", code=125)) == ("node0", "node-lost")


@pytest.mark.slow
def test_by_default_an_outage_of_half_a_minute_is_survived(own_world):
    world = own_world(3)
    job = start(world, *sh(SLEEP))
    world.cluster.cut("node1")
    time.sleep(25)
    world.cluster.heal("node1")
    wait_until(lambda: not world.json("jobs", job)["waiting_for"], "node1 to be heard", timeout=120)
    assert len(world.job_processes()) == 3
    world.spin("stop", job)


@pytest.fixture
def small_cgroup():
    """A memory cgroup of 64 MB inside the test's own, whose limits therefore still hold."""
    lines = Path("/proc/self/cgroup").read_text().splitlines() if os.path.exists("/proc/self/cgroup") else []
    paths = dict(line.split(":", 2)[1:] for line in lines)
    root, limit = ("/sys/fs/cgroup/memory", "limit_in_bytes") if "memory" in paths else ("/sys/fs/cgroup", "max")
    folder = Path(root + paths.get("memory", paths.get("", "/")), f"spin-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made: {error}")
    try:
        if not (folder / f"memory.{limit}").exists():
            pytest.skip("the memory controller is not delegated")
        (folder / f"memory.{limit}").write_text(str(64 << 20))
        yield folder
    finally:
        folder.rmdir()


def test_the_kernels_oom_kill_is_told_from_any_other_sigkill(small_cgroup, local_world):
    hog = f"echo $$ > {small_cgroup}/cgroup.procs; exec python3 -c 'hoard = chr(1) * 10**9'"
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        pytest.skip("the hoard would be swapped out")
    assert blamed(local_world.json("wait", local_world.detach(*sh(hog)), code=137)) == ("node0", "oom")
    assert blamed(local_world.json("wait", local_world.detach(*sh("kill -KILL $$")), code=137)) == ("node0", "signal")
