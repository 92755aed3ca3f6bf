"""`start_at_boot`: with a real cron on real SSH hosts, and with stand-ins for systemd."""

import shutil
import time

import pytest

from spin_agent.jobs import boot
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths
from tests.cluster import wait_until
from tests.cluster.base import SYSTEM_PATH
from tests.conftest import require
from tests.jobs.lasting import QUICK, Job, reboot

USER, OWN_LINE = "ada", "0 3 1 1 * true # a page\fbreak\n"
DENIED = "echo You are not allowed to use this program >&2; exit 1"


def start_cron(world, node):
    """With crontabs on the node's own disk, and none of this machine's."""
    spool = world.cluster.root / node / "crontabs"
    spool.mkdir(exist_ok=True)
    world.cluster.run_on(
        node,
        f"chown root:crontab {spool}; chmod 1730 {spool}; mount --bind {spool} /var/spool/cron/crontabs\n"
        "mount --bind /dev/null /etc/crontab; mount -t tmpfs tmpfs /etc/cron.d\n"
        "env -i /usr/sbin/cron >/dev/null 2>&1",
    )


@pytest.mark.slow
def test_with_start_at_boot_nobody_is_needed_and_one_command_removes_it(own_world):
    def crontabs():
        return [world.cluster.run_on(node, f"crontab -u {USER} -l") for node in world.nodes]

    require(not shutil.which("cron", path=SYSTEM_PATH) and "this test needs cron")
    world = own_world(2, user=USER)
    world.configure(start_at_boot=True)
    assert "neither cron nor systemd runs" in " ".join(world.spin("run", "--push", *QUICK, "--", "true").stderr.split())
    for node in world.nodes:
        start_cron(world, node)
    world.cluster.run_on("node0", f"printf '{OWN_LINE}' | crontab -u {USER} -")
    world.spin("run", "--all", "--push", *QUICK, "--", "true")
    job = Job(world, *QUICK, then="command -v torchrun")  # only sshd's PATH has it
    assert [crontab.count("@reboot") for crontab in crontabs()] == [1, 1]

    reboot(world, *world.nodes)
    address = f"{world.cluster.address('node0')}/16 dev eth0"
    world.cluster.run_on("node0", f"ip address del {address}")  # cron does not wait for the network
    for node in world.nodes:
        start_cron(world, node)
    wait_until(lambda: world.supervisors("node1"), "node1 to come back")
    time.sleep(2)
    assert not world.supervisors("node0")
    world.cluster.run_on("node0", f"ip address add {address}")
    job.await_end_unattended()
    assert (job.notes("attempt"), job.notes("on_end")) == (["1 node0 0 0", "1 node1 1 0"], ["succeeded 0"])

    assert "node[0-1]" in world.spin("disconnect", "--remove-boot-entry").stderr
    assert crontabs() == [OWN_LINE, ""]


class Host:
    """A node that has only the programs that a test gives it. They note how they were called."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(boot, "runtime_dir", lambda: str(folder))
        monkeypatch.setattr(boot, "_SYSTEMD_RUNS", str(folder))
        monkeypatch.setattr(boot, "_may_cron_run", lambda: True)
        self.paths = NodePaths("node0", str(folder), str(folder / "state"))
        self.env = {"PATH": str(folder), "XDG_CONFIG_HOME": str(folder / "config")}
        self._folder = folder
        (folder / self.paths.folder).mkdir(parents=True)

    def give(self, name, script):
        (self._folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {self._folder}/calls\n{script}\n')
        (self._folder / name).chmod(0o755)

    def calls(self):
        return (self._folder / "calls").read_text().splitlines()

    def units(self):
        return list(self._folder.glob("config/systemd/user/*"))


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.mark.parametrize("cron", ["absent", "denied"])
def test_without_cron_a_systemd_unit_is_enabled_and_removed(host, cron):
    if cron == "denied":
        host.give("crontab", DENIED)
    host.give("systemctl", "")
    host.give("loginctl", "echo Linger=yes")
    boot.install(host.paths, host.env)
    (unit,) = host.units()
    assert f'ExecStart=/bin/sh "{host.paths.folder}/at-boot.sh"' in unit.read_text()
    assert boot.remove(host.paths, host.env) and not host.units()
    assert [call for call in host.calls() if "systemctl" in call] == [
        f"systemctl --user {verb} {unit.name}" for verb in ("enable", "disable")
    ]


def test_a_unit_that_would_wait_for_a_login_is_reported(host):
    host.give("systemctl", "")
    host.give("loginctl", "echo Linger=no")
    with pytest.raises(AgentError, match="only when you log in"):
        boot.install(host.paths, host.env)


def test_a_crontab_that_cannot_be_read_is_not_overwritten(host):
    host.give("crontab", DENIED)
    with pytest.raises(AgentError, match="not allowed"):
        boot.install(host.paths, host.env)
    assert host.calls() == ["crontab -l"]
