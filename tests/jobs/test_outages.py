"""Jobs that outlive reboots, killed supervisors and lost disks, on real SSH hosts."""

import re
import stat
import time
from datetime import datetime

import pytest

from tests.cluster import wait_until
from tests.fake_gpus import FakeGpus
from tests.jobs.lasting import QUICK, Job, reboot, record
from tests.jobs.support import Gate, agents, await_no_processes, blamed, kill, lines_of, sh

slow = pytest.mark.slow
SECRET = "s3cr3t-value-of-the-token"


def files_with(text, *folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    assert paths
    return [path for path in paths if text.encode() in path.read_bytes()]


def test_a_killed_supervisor_is_replaced_with_its_secrets_and_needs_nobody(ssh_world):
    ssh_world.write({".env": f"TOKEN={SECRET}\n"})
    job = Job(ssh_world, *QUICK, "--secret", "TOKEN")
    kill([agent for node in ssh_world.nodes for agent in agents(ssh_world, node)] + ssh_world.supervisors())
    job.await_end_unattended()
    assert job.notes("attempt") == [f"1 node0 0 {len(SECRET)}", f"1 node1 1 {len(SECRET)}"]
    assert job.notes("on_end") == [f"succeeded {len(SECRET)}"]
    assert "its supervisor was killed" in ssh_world.spin("logs").stdout


def test_a_successor_keeps_the_gpus_from_a_job_that_is_queued(local_world, gpus):
    gate = Gate(local_world)
    script = f"echo up $SPIN_ATTEMPT on $CUDA_VISIBLE_DEVICES; {gate.wait}"
    job = local_world.detach(*QUICK, "--gpus", "2", *sh(script))
    local_world.await_log(job, "up 0")
    queued = local_world.detach("--queue", "--gpus", "1", "--", "true")
    kill(local_world.supervisors())
    local_world.await_log(job, "up 1")
    assert local_world.json("jobs", queued)["state"] == "queued"
    gate.open()
    local_world.spin("wait", queued)
    first, _, second = lines_of("node0", local_world.spin("logs", job).stdout)
    assert first.split()[3] == second.split()[3]


def test_a_job_that_was_being_stopped_does_not_come_back(local_world):
    script = "trap 'echo ignored' TERM; echo up; while :; do sleep 0.1; done"
    job = local_world.detach("--restarts", "2", "--grace", "1", *sh(script))
    local_world.await_log(job, "up")
    stop = local_world.start("stop", job, "--grace", "600")
    local_world.await_log(job, "ignored")
    kill(local_world.supervisors())
    assert stop.wait(120) == 0
    info = local_world.json("jobs", job)
    assert info["attempt"] == 0 and info["ended"]


@pytest.mark.parametrize("victim", ["node0", pytest.param("node1", marks=slow)])
def test_a_follower_says_what_the_job_waits_for_and_brings_a_rebooted_node_back(own_world, victim):
    world = own_world(2)
    job = Job(world, *QUICK, then="echo done", lost_after=None)  # a known failure does not wait for the 5 minutes
    follower = world.start("logs", job.id, "--follow")
    world.cluster.crash(victim)
    await_no_processes(world)
    info = job.await_wait("nodes")
    assert (info["state"], info["waiting_for"]["nodes"]) == ("running", [victim])
    for listing in (["jobs"], ["jobs", job.id], ["top", "--once"]):
        assert f"waiting for {victim}, until " in " ".join(world.spin(*listing, env={"COLUMNS": "200"}).stdout.split())
    world.cluster.boot(victim)
    stdout, stderr = follower.communicate(timeout=120)
    assert re.search(rf"is (still )?waiting for {victim}, until \d\d:\d\d:\d\d \((59m|1h)", stderr), stderr
    assert lines_of(victim, stdout) == [
        "up",
        f"spin: attempt 1 begins; the last ended on {victim}: the node restarted",
        "done",
    ]
    assert (job.notes("attempt"), job.notes("on_end")) == (["1 node0 0 0", "1 node1 1 0"], ["succeeded 0"])


@slow
def test_any_command_brings_a_node_back_and_a_peer_gives_it_the_secrets(own_world):
    world = own_world(2)
    world.env["TOKEN"] = SECRET
    job = Job(world, *QUICK, "--secret", "TOKEN")
    (membership,) = world.home("node1").rglob("membership.json")
    assert stat.S_IMODE(membership.stat().st_mode) == 0o600 and "PRIVATE KEY" in membership.read_text()
    assert not files_with(SECRET, *map(world.home, world.nodes))
    del world.env["TOKEN"]
    reboot(world, "node1")
    world.spin("exec", "--", "true")
    job.await_end_unattended()
    assert job.notes("attempt") == [f"1 node0 0 {len(SECRET)}", f"1 node1 1 {len(SECRET)}"]
    assert not membership.exists() and not files_with(SECRET, *map(world.home, world.nodes))


@slow
def test_when_all_nodes_reboot_the_job_waits_for_its_secrets_until_a_controller_has_them(own_world):
    world = own_world(3)
    world.env["TOKEN"] = SECRET
    job = Job(world, *QUICK, "--secret", "TOKEN")
    del world.env["TOKEN"]
    reboot(world, *world.nodes)
    assert job.await_wait("secrets")["state"] == "running"
    shown = world.spin("jobs")
    assert "TOKEN has no value" in shown.stderr and not job.notes("attempt")
    assert "sending the secret TOKEN to node" in world.spin("jobs", env={"TOKEN": SECRET}).stderr
    job.await_end_unattended()
    assert job.notes("attempt") == [f"1 node{rank} {rank} {len(SECRET)}" for rank in range(3)]
    assert job.notes("on_end") == [f"succeeded {len(SECRET)}"]


@slow
@pytest.mark.parametrize("victim", ["node0", "node1"])
def test_a_node_with_a_wiped_disk_gets_the_jobs_own_code_and_its_setup(own_world, victim):
    world = own_world(2)
    world.configure({"setup": "mkdir -p tools; echo built > tools/tool", "shared": ["tools/", "data/"]})
    world.write({"data/set": "rows\n", "version": "first\n"})
    job = Job(world, *QUICK, then="cat version tools/tool data/set")
    world.write({"version": "second\n"})
    world.spin("push")
    reboot(world, victim, wiping=True)
    result = world.spin("logs", job.id, "--follow")
    assert f"{victim} had no record of job {job.id}, and has been given it" in result.stderr
    assert lines_of(victim, result.stdout)[-3:] == ["first", "built", "rows"]
    assert (job.info()["state"], job.notes("on_end")) == ("succeeded", ["succeeded 0"])


@slow
def test_nodes_whose_ports_and_addresses_have_changed_find_each_other(own_world):
    world = own_world(2)
    second = {"node0": "10.77.9.8", "node1": "10.77.9.9"}
    world.cluster.run_on("node0", f"ip address add {second['node0']}/16 dev eth0")
    job = Job(world, *QUICK, peer_ports="29400-29419")
    reboot(world, *world.nodes)
    ports = "[socket.create_server(('', port)) for port in range(29400, 29404)]"
    squat = f"import socket, time; held = {ports}; open('/tmp/held', 'w'); time.sleep(600)"
    for node in world.nodes:
        world.cluster.run_on(node, f'python3 -c "{squat}" >/dev/null 2>&1 & until [ -e /tmp/held ]; do sleep 0.1; done')
    assert world.json("wait", job.id)["attempt"] == 1


@slow
def test_gpus_are_claimed_again_after_a_reboot(own_world):
    world = own_world(1)
    fake, gate = FakeGpus(world.cluster.root / "gpus", count=2), Gate(world)
    (world.home("node0") / ".profile").write_text(f"PATH={fake.folder}:$PATH\n")
    job = Job(world, *QUICK, "--gpus", "2", then=f"echo got $CUDA_VISIBLE_DEVICES; {gate.wait}")
    reboot(world, "node0")
    world.await_log(job.id, "got ")
    assert f"held by job {job.id}" in " ".join(world.spin("run", "--gpus", "1", "--", "true", code=125).stderr.split())
    gate.open()
    world.spin("wait", job.id)
    assert len(lines_of("node0", world.spin("logs", job.id).stdout)[-1].split(",")) == 2


@slow
def test_an_outage_of_all_nodes_is_ridden_out(own_world):
    world = own_world(3)
    job = Job(world, *QUICK)
    for node in world.nodes:
        world.cluster.cut(node)
    await_no_processes(world)
    for node in world.nodes:
        world.cluster.heal(node)
    job.await_end_unattended()
    assert (len(job.notes("attempt")), job.notes("on_end")) == (3, ["succeeded 0"])


@slow
def test_a_node_that_never_returns_ends_the_job_with_the_reason_and_on_end(own_world):
    world = own_world(2)
    job = Job(world, *QUICK, rejoin_within="2s")
    world.cluster.crash("node0")
    wait_until(lambda: job.notes("on_end"), "on_end", timeout=120)
    info = world.json("wait", job.id, code=125)
    assert blamed(info) == ("node0", "node-lost") and "node0" in info["not_restarted"]
    world.cluster.boot("node0")
    wait_until(lambda: not world.json("jobs")["unreachable"] and not world.supervisors(), "node0 to hear", timeout=120)
    assert (job.info()["state"], job.notes("attempt"), job.notes("on_end")) == ("failed", [], ["failed 0"])


@slow
@pytest.mark.parametrize("count", [1, 2])
def test_on_end_runs_once_when_all_nodes_return_to_a_job_without_restarts(own_world, count):
    world = own_world(count)
    world.env["TOKEN"] = SECRET
    job = Job(world, "--secret", "TOKEN")
    reboot(world, *world.nodes)
    assert world.json("wait", job.id, code=125)["cause"]["message"] == "the node restarted"
    assert job.notes("on_end") == [f"failed {len(SECRET)}"]


@slow
def test_by_default_two_nodes_wait_five_minutes_for_each_other_and_ride_an_outage_out(own_world):
    world = own_world(2)
    job = Job(world, *QUICK, lost_after=None)
    before = [process.pid for process in world.job_processes()]
    world.cluster.partition([["node0"]])
    cut = time.time()
    until = job.await_wait("nodes")["waiting_for"]["until"]
    assert 290 < datetime.fromisoformat(until).timestamp() - cut < 330
    world.cluster.rejoin_peers()
    wait_until(lambda: not job.info()["waiting_for"], "the nodes to hear each other", timeout=120)
    assert [process.pid for process in world.job_processes()] == before
    world.spin("stop", job.id)


@slow
def test_three_attempts_that_die_at_once_of_one_error_end_the_job(ssh_world):
    script = "import os, time; 1 / int(os.environ['SPIN_NODE_NAME'] != 'node1'); time.sleep(600)"
    result = ssh_world.spin("run", "--all", "--push", "--restarts", "9", "--", "python3", "-c", script, code=1)
    assert "3 attempts in a row died of this error" in " ".join(result.stderr.split())
    assert ssh_world.json("jobs")["jobs"][0]["attempt"] == 2


@slow
def test_the_back_off_starts_afresh_after_a_long_attempt(ssh_world):
    world, gate = ssh_world, Gate(ssh_world)
    script = f"case $SPIN_ATTEMPT in 2) echo up; {gate.wait}; sleep 61;; 3) exit;; esac; exit $((SPIN_ATTEMPT + 1))"
    job = world.detach("--all", "--push", "--restarts", "4", *sh(script))
    world.await_log(job, "up")
    assert record(world, "node0", job)["plan"]["delay"] == 2
    gate.open()
    world.spin("wait", job)
    assert record(world, "node0", job)["plan"]["delay"] == 0


@slow
def test_on_end_still_runs_if_its_node_reboots_while_it_waits_for_its_secrets(own_world):
    world = own_world(1)
    world.env["TOKEN"] = SECRET
    job = Job(world, "--secret", "TOKEN")
    del world.env["TOKEN"]
    reboot(world, "node0")
    wait_until(lambda: job.await_wait("secrets")["waiting_for"]["until"], "on_end to wait")
    reboot(world, "node0")
    world.spin("wait", job.id, env={"TOKEN": SECRET}, code=125)
    assert job.notes("on_end") == [f"failed {len(SECRET)}"]
