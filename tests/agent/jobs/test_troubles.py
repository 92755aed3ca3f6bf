"""Spin's own trouble never takes a job with it, and is never hidden."""

import contextlib
import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import threading

import pytest

from spin_agent.jobs import backup, folder
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.submit.pending_jobs import PendingJobs
from spin_agent.jobs.supervise import shapes, watchdog
from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.shared import rpc
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths
from spin_agent.system import limits
from tests.agent.jobs.supervise.simulation import Simulation
from tests.cluster import LocalCluster, wait_until
from tests.cluster.machine import HOME
from tests.jobs.support import SLEEP, Gate, await_text, job_folder, sh, start

JOBS = f"{HOME}/.local/state/spin/nodes/*/jobs"
UNSTORED = "its record could not be stored: Read-only file system"


def make_read_only(world, node, *paths):
    for path in paths:
        world.cluster.run_on(node, f"mount --bind {path} {path} && mount -o remount,bind,ro {path}")


def test_output_that_resembles_torchruns_does_not_change_the_exit_code(local_world):
    result = local_world.spin("run", *sh(r'printf "failed (exitcode: 1) local_rank: 0\r 50%%\n"; exit 3'), code=3)
    assert "node0: exited with code 3" in result.stderr and "warning: node0" not in result.stderr


# The state folder.


def test_with_a_read_only_state_folder_wait_and_stop_give_the_true_verdict(own_world):
    world = own_world(1)
    gate = Gate(world)
    failing, stopped = start(world, *sh(f"echo up; {gate.wait}; exit 3")), start(world, *sh(SLEEP))
    make_read_only(world, "node0", JOBS)
    gate.open()
    assert world.spin("wait", failing, code=3).stderr.count(UNSTORED) == 1

    # On many machines /tmp is on the same disk.
    world.cluster.run_on("node0", "rm /tmp/spin-*/record-*-" + stopped)
    make_read_only(world, "node0", "/tmp/spin-*")
    result = world.spin("stop", "--json", stopped)
    assert json.loads(result.stdout)["state"] == "stopped" and UNSTORED in result.stderr

    world.cluster.run_on("node0", f"umount -l {JOBS} /tmp/spin-*")
    assert "could not be stored" not in world.spin("wait", failing, code=3).stderr
    assert "could not be stored" not in world.spin("wait", stopped, code=130).stderr
    world.cluster.run_on("node0", f"grep -q '\"over\":true' {JOBS}/{failing}/state.json && ! ls /dev/shm/*/record-*")


def test_a_vote_that_cannot_be_stored_is_not_sent(own_world):
    world = own_world(2)
    gate = Gate(world)
    job = start(world, "--restarts", "1", *sh(f"echo up; {gate.wait}; exit 3"))
    make_read_only(world, "node1", JOBS)
    gate.open()
    result = world.spin("wait", "--json", job, code=3)
    assert json.loads(result.stdout)["attempt"] == 0
    assert f"node1: job {job}: it could not vote for a restart" in result.stderr


@pytest.mark.parametrize(("members", "restarted"), [(2, False), (3, True)])
@pytest.mark.parametrize("abstainer", ["n0", "n1"])
def test_nobody_waits_for_a_member_that_abstains(members, restarted, abstainer):
    simulation = Simulation(0, members, work=10, restarts=1)
    simulation.full_disks.add(abstainer)
    simulation.at(2, simulation.fail, "n1")
    simulation.run(120).check_safety()
    assert not simulation.live
    assert {found["state"] for found in simulation.verdicts()} == {"succeeded" if restarted else "failed"}


def test_a_job_whose_folder_is_deleted_can_be_followed_and_stopped(local_world):
    world, gate = local_world, Gate(local_world)
    job = world.detach(*sh(f"echo up; {gate.wait}; echo after; exec sleep 600"))
    world.await_log(job, "up")
    shutil.rmtree(job_folder(world, job))
    assert world.json("jobs", job)["state"] == "running"
    gate.open()
    await_text(world.start("logs", job, "--follow"), "after", then_kill=True)
    result = world.spin("stop", "--json", job)
    assert json.loads(result.stdout)["state"] == "stopped" and result.stderr.count("was deleted") == 1


def test_with_nowhere_to_write_a_dead_job_still_ends(tmp_path, monkeypatch):
    spec = {"members": ["a"], "size": 1, "master_port": 1, "grace": 0, "lost_after": 12, "isolate": False}
    record = JobFolder(str(tmp_path / "job"))
    record.create(spec)
    record.save(folder.first_state(spec, "a", "", "marker", str(tmp_path / "socket")) | {"supervisor": ("", 0, None)})

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(backup.records, "write_atomically", refuse)
        watchdog.recover(record)
    state = record.state()
    assert state["over"] and state["troubles"][0].startswith(UNSTORED)
    shutil.rmtree(record.path)  # as `clean` does
    assert record.state() is None


# Starting.


def test_a_program_that_is_there_but_cannot_run_is_not_called_missing(local_world):
    local_world.write({"program": b"\x7fELF" + bytes(60)})
    (local_world.project / "program").chmod(0o755)
    assert "did not start" in local_world.spin("run", "--push", "--", "./program", code=125).stderr


def test_low_limits_bind_the_job_and_not_its_supervisor(local_world):
    world, gate = local_world, Gate(local_world)
    world.configure(activate="ulimit -n 12 -f 1000 -t 50 -v 900000; umask 0777")
    job = world.detach(*sh(f"seq 300000; ulimit -n; ulimit -t; umask; echo up; {gate.wait}"))
    await_text(world.start("logs", job, "--follow", "--tail", "1"), "] up", then_kill=True)
    [supervisor] = world.supervisors()
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE, resource.RLIMIT_CPU, resource.RLIMIT_AS):
        assert resource.prlimit(supervisor.pid, kind)[0] not in (12, 1000 << 10, 50, 900000 << 10)
    gate.open()
    assert "warning: node0" not in world.spin("wait", job).stderr
    assert world.spin("logs", job, "--raw").stdout.endswith("\n300000\n12\n50\n0777\nup\n")


def test_a_limit_that_cannot_be_set_is_named():
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    setter = limits.setter({"RLIMIT_NOFILE": [64, 1 << 40]}, None)
    result = subprocess.run(["sh", "-c", "ulimit -n"], preexec_fn=setter, capture_output=True, text=True, check=True)
    assert result.stdout == "64\n"
    assert f"RLIMIT_NOFILE is 64 (hard: {ceiling}), not 64 (hard: {1 << 40})" in result.stderr


# Threads and descriptors.


def test_a_supervisor_that_ran_out_of_descriptors_can_be_stopped_afterwards(local_world):
    job = local_world.detach(*sh(SLEEP))
    [supervisor] = local_world.supervisors()
    path = json.loads((job_folder(local_world, job) / "state.json").read_text())["socket"]
    before = resource.prlimit(supervisor.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(supervisor.pid, resource.RLIMIT_NOFILE, (1, before[1]))
    with contextlib.suppress(TimeoutError):  # the `accept` that was under way has its descriptor already
        for _ in range(2):
            with contextlib.closing(rpc.Channel.to_path(path, 0.3)) as caller:
                caller.call("contact")
    resource.prlimit(supervisor.pid, resource.RLIMIT_NOFILE, before)
    assert local_world.json("stop", job)["state"] == "stopped"


def test_requests_are_answered_when_no_thread_can_be_started(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(rpc, "in_background", refuse)
    monkeypatch.chdir(tmp_path)
    listener = rpc.listen_privately("socket")
    server = threading.Thread(target=rpc.serve_all, args=(listener, {"ping": lambda: {"pong": 1}}), daemon=True)
    server.start()
    for _ in range(2):
        with contextlib.closing(rpc.Channel.to_path("socket", 30)) as caller:
            assert caller.call("ping").header == {"pong": 1}
    rpc.hang_up(listener)
    server.join()


def test_a_descriptor_above_1023_can_be_waited_for():
    code = """
import os, resource
from spin_agent.system.terminal import is_readable
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
reading, writing = os.pipe()
os.dup2(reading, 2000)
assert not is_readable(2000, 0)
os.write(writing, b".")
assert is_readable(2000, None)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


# Bugs, planted in the agent's installed copy.


@pytest.fixture
def faulty_world(own_world):
    """`faulty_world({"jobs/run/stacks.py": "capture"})` makes that function raise in supervisors."""

    def make(functions):
        world = own_world(1, kind=LocalCluster)
        world.spin("exec", "--", "true")  # installs the agent, and starts no fork server
        for module, function in functions.items():
            for path in world.cluster.root.rglob(f"spin_agent/{module}"):
                with path.open("a") as file:
                    file.write(f"\n{function} = lambda *arguments, **options: 1 / 0\n")
                shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
        return world

    return make


def test_a_bug_in_reporting_changes_no_exit_code_and_is_told_once(faulty_world):
    world = faulty_world(
        {
            "jobs/output/diagnosis.py": "diagnose",
            "jobs/output/masking.py": "Masker.feed",
            "jobs/run/stacks.py": "capture",
        }
    )
    result = world.spin("run", *sh("seq 500000; exit 3"), code=3)
    assert "node0: exited with code 3" in result.stderr and "of output was dropped here" in result.stdout
    for what in ("its output could not be searched for the cause", "some of its output could not be stored"):
        assert result.stderr.count(f"{what}: internal error: ZeroDivisionError") == 1
    assert "could not be searched" in world.spin("logs").stderr
    assert "stacks could not be read" in world.spin("run", "--stall-timeout", "1s", *sh(SLEEP), code=124).stderr


def test_a_supervisor_that_cannot_go_on_says_why_and_leaves_no_process(faulty_world):
    world = faulty_world({"jobs/run/attempt.py": "Attempt.watch_memory"})
    info = world.json("wait", world.detach(*sh(SLEEP)), code=125)
    assert info["cause"]["message"].startswith("its supervisor failed: internal error: ZeroDivisionError")


def test_a_bug_in_a_waiting_jobs_thread_ends_the_job(tmp_path, syncset, monkeypatch):
    node_paths = NodePaths("node0", str(tmp_path), str(tmp_path / "state"))
    spec = {**syncset.run(["true"])._spec, "id": "job", "waits": True}
    monkeypatch.setattr("spin_agent.jobs.submit.rehearsal.check_command", lambda *_: [])
    monkeypatch.setattr("spin_agent.jobs.submit.pending_job.PendingJob._start", lambda _: {}["bug"])
    params = {"name": "node0", "pem": None, "secrets": {}, "has_given_env": False}
    submission = {"spec": spec, "params": params, "shared_folders": [], "contacts": {}, "assumed": None, "push": None}
    jobs = PendingJobs(node_paths)
    jobs.submit(submission, None, b"")
    wait_until(jobs.is_empty, "the job to end")
    state = JobFolder.of(node_paths, "job").state()
    os.unlink(state["socket"])
    assert state["over"] and "internal error: KeyError" in state["verdict"]["cause"]["message"]


@pytest.mark.parametrize("broken", ["spin.jobs.logs._Reader._cut", "spin.jobs.wait.JobWaiter.heard"])
def test_a_bug_in_a_followers_thread_is_raised_and_not_waited_for(syncset, monkeypatch, broken):
    job = syncset.run(["echo", "up"])
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(job.logs(follow=True))


# Peers.


def test_every_real_status_passes_the_check_and_none_with_a_field_spoilt():
    sent = []

    class Recorded(Consensus):
        def advance(self, now):
            messages = super().advance(now)
            sent.extend(json.loads(json.dumps(status)) for _, status in messages)
            return messages

    simulation = Simulation(0, 3, restarts=1, consensus=Recorded)
    simulation.at(2, simulation.fail, "n1")
    simulation.at(20, simulation.stop, "n2")
    simulation.run(60)
    assert any(status["verdict"] for status in sent) and any(status["plan"] for status in sent)
    for status in sent:
        shapes.check(status, shapes.STATUS)
    for name in sent[-1]:
        for spoilt in ({**sent[-1], name: {"x": 1}}, {key: sent[-1][key] for key in sent[-1] if key != name}):
            with pytest.raises(AgentError):
                shapes.check(spoilt, shapes.STATUS)
