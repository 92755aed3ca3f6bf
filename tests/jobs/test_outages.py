"""Jobs that outlive reboots, killed supervisors and lost disks, on real SSH hosts."""

import re
import shutil
import stat

import pytest

from tests.cluster import wait_until
from tests.fake_gpus import FakeGpus
from tests.jobs.support import SLEEP, Gate, agents, await_no_processes, blamed, kill, lines_of, sh, start

slow = pytest.mark.slow
QUICK = ("--restarts", "2", "--grace", "1")
SECRET = "s3cr3t-value-of-the-token"
CRONTAB = """\
#!/bin/sh
if [ "$1" = - ]; then cat > ~/crontab.txt
elif [ -e ~/crontab.txt ]; then cat ~/crontab.txt
else echo "no crontab for $USER" >&2; exit 1
fi
"""


class Job:
    """Its first attempt runs until it is ended. Later ones note where they ran, which shows without a controller."""

    def __init__(self, world, *options, then="true", **settings):
        self.world, self._notes = world, world.project.with_suffix(".notes")
        self._notes.touch()
        on_end = f'echo "on_end $SPIN_JOB_STATE ${{#TOKEN}}" >> {self._notes}'
        world.configure(**{"lost_after": "4s", "on_end": on_end, **settings})
        note = f'echo "attempt $SPIN_ATTEMPT $SPIN_NODE_NAME $SPIN_NODE_RANK ${{#TOKEN}}" >> {self._notes}'
        world.write({"job.sh": f"[ $SPIN_ATTEMPT = 0 ] && {{ {SLEEP}; }}\n{note}\n{then}\n"})
        self.id = start(world, "--push", *options, "--", "sh", "job.sh")

    def notes(self, kind):
        return sorted(line.partition(" ")[2] for line in self._notes.read_text().splitlines() if line.startswith(kind))

    def await_end_unattended(self):
        wait_until(lambda: self.notes("on_end") and not self.world.supervisors(), "the job to end", timeout=120)

    def info(self, **options):
        return self.world.json("jobs", self.id, **options)

    def await_wait(self, what, **options):
        def waiting():
            info = self.info(**options)
            return info if info["waiting_for"] and info["waiting_for"]["what"] == what else None

        return wait_until(waiting, f"the job to wait for {what}", timeout=120)


def reboot(world, *nodes, wiping=False):
    for node in nodes:
        world.cluster.crash(node)
    for node in nodes:
        for path in world.home(node).iterdir() if wiping else ():
            shutil.rmtree(path)
        world.cluster.boot(node)


def with_spares(own_world, nodes, spares):
    world = own_world(nodes + spares)
    world.nodes, spares = world.nodes[:nodes], world.nodes[nodes:]
    world.configure(nodes=world.nodes, spares=spares)
    return world


def stand_in(world, name, text):
    """Put a program on each node's PATH."""
    for node in world.nodes:
        home = world.home(node)
        (home / "bin").mkdir(exist_ok=True)
        (home / "bin" / name).write_text(text)
        (home / "bin" / name).chmod(0o755)
        (home / ".profile").write_text("PATH=~/bin:$PATH\n")


def run_crontab(world, node):
    """As cron would after a boot: with hardly any variables."""
    (line,) = [one for one in (world.home(node) / "crontab.txt").read_text().splitlines() if one.startswith("@reboot")]
    world.cluster.run_on(node, f"env -i HOME=/srv SHELL=/bin/sh PATH=/usr/bin:/bin {line.removeprefix('@reboot')}")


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
    job = Job(world, *QUICK, then="echo done")
    follower = world.start("logs", job.id, "--follow")
    world.cluster.crash(victim)
    await_no_processes(world)
    info = job.await_wait("nodes")
    assert (info["state"], info["waiting_for"]["nodes"]) == ("running", [victim])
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
    (record,) = world.home("node1").rglob("membership.json")
    assert stat.S_IMODE(record.stat().st_mode) == 0o600 and "PRIVATE KEY" in record.read_text()
    assert not files_with(SECRET, *map(world.home, world.nodes))
    del world.env["TOKEN"]
    reboot(world, "node1")
    world.spin("exec", "--", "true")
    job.await_end_unattended()
    assert job.notes("attempt") == [f"1 node0 0 {len(SECRET)}", f"1 node1 1 {len(SECRET)}"]
    assert not record.exists() and not files_with(SECRET, *map(world.home, world.nodes))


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
def test_with_start_at_boot_nobody_is_needed_and_one_command_removes_it(own_world):
    world = own_world(2)
    stand_in(world, "crontab", CRONTAB)
    own = "0 3 * * * backup\n"
    (world.home("node0") / "crontab.txt").write_text(own)
    job = Job(world, *QUICK, start_at_boot=True, then="python -c 'import spin_agent'")  # only sshd's PATH has it
    world.spin("run", "--all", "--", "true")
    reboot(world, *world.nodes)
    for node in world.nodes:
        run_crontab(world, node)
    job.await_end_unattended()
    assert (job.notes("attempt"), job.notes("on_end")) == (["1 node0 0 0", "1 node1 1 0"], ["succeeded 0"])

    assert "node[0-1]" in world.spin("disconnect", "--remove-boot-entry").stderr
    assert [(world.home(node) / "crontab.txt").read_text() for node in world.nodes] == [own, ""]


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
def test_the_controller_is_the_third_voice_for_one_node_and_one_spare(own_world):
    world = with_spares(own_world, 1, 1)
    job = Job(world, *QUICK, on_end=None)
    waiting = world.start("wait", job.id)
    world.cluster.cut("node0")
    wait_until(lambda: job.notes("attempt"), "the spare to take over", timeout=120)
    assert (waiting.wait(120), job.notes("attempt")) == (0, ["1 node1 0 0"])
    world.cluster.heal("node0")
    wait_until(lambda: not world.json("jobs")["unreachable"] and not world.supervisors(), "node0 to hear", timeout=120)
    assert job.info()["state"] == "succeeded"


@slow
def test_a_job_starts_on_a_spare_if_a_node_is_down_and_that_node_becomes_its_spare(own_world):
    world, gate = (world := with_spares(own_world, 2, 1)), Gate(world)
    world.cluster.crash("node0")
    job = Job(world, *QUICK, on_end=None, then=gate.wait)
    assert [node["name"] for node in job.info()["nodes"]] == ["node2", "node1"]
    world.cluster.boot("node0")
    wait_until(lambda: job.info() and world.supervisors("node0"), "node0 to be given the job", timeout=120)
    wait_until(lambda: list(world.workspace("node0").glob(".spin/jobs/*/job.sh")), "its code", timeout=120)
    world.cluster.crash("node1")
    wait_until(lambda: len(job.notes("attempt")) == 2, "the takeover", timeout=120)
    gate.open()
    assert job.notes("attempt") == ["1 node0 1 0", "1 node2 0 0"]


@slow
def test_absent_spares_neither_hold_up_a_start_nor_a_restart(own_world):
    world = with_spares(own_world, 1, 2)
    world.cluster.cut("node1")
    world.cluster.crash("node2")
    result = world.spin("run", "--push", *QUICK, *sh("exit $((1 - SPIN_ATTEMPT))"))
    assert all(f"the spare {spare} is left out for now" in result.stderr for spare in ("node1", "node2"))
    assert "backing off before the next attempt" in result.stderr
