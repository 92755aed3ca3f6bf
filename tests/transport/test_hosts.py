"""The agent on the hosts that people really have."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import LoopbackCluster
from tests.cluster.base import SYSTEM_PATH
from tests.conftest import require
from tests.sync.files import agents, contents, put
from tests.transport.hosts import check_everything_works, logins

NOISE = b"printf 'Welcome\\n\\001\\377 no final newline'; sh -c 'printf \"no final newline\" >&2'\n"
START_UP_FILES = [".bashrc", ".bash_profile", ".zshenv", ".config/fish/config.fish", ".tcshrc"]


@pytest.mark.parametrize(
    ("shell", "transport"), [("bash", "asyncssh"), *((shell, "openssh") for shell in ("bash", "zsh", "fish", "tcsh"))]
)
@pytest.mark.slow
def test_any_login_shell_may_print_what_it_likes(own_world, shell, transport):
    require(not shutil.which(shell) and f"{shell} is not installed")
    world = own_world(1, shell=shutil.which(shell), transport=transport, installed=False)
    put(world.home("node0"), dict.fromkeys(START_UP_FILES, NOISE))
    by_hand = world.program(["ssh", "-F", world.cluster.ssh_config, "node0", "true"])
    assert by_hand.stdout.endswith("no final newline") and by_hand.stderr.endswith("no final newline")
    check_everything_works(world)


def test_a_locked_down_host_is_enough(own_world, transport):
    """An unprivileged user, no forwarding of any kind, no SFTP or rsync, and nothing may run from /tmp."""
    world = own_world(2, user="ada", sshd_options="DisableForwarding yes\nPermitTTY no", transport=transport)
    for node in world.nodes:
        world.cluster.run_on(node, "mount -o remount,bind,noexec /tmp")
        for tool in filter(None, map(shutil.which, ["rsync", "scp", "sudo"])):
            world.cluster.run_on(node, f"mount --bind /dev/null {tool}")
    check_everything_works(world)
    assert "subsystem" not in (world.cluster.root / "node0/log").read_text()
    assert logins(world, "node0") == (1 if transport == "openssh" else 3)


def test_dropbear_serves_as_well_as_openssh(own_world, transport):
    require(not shutil.which("dropbear", path=SYSTEM_PATH) and "not installed: dropbear-bin")
    world = own_world(2, transport=transport, installed=False)
    for node in world.nodes:
        put(world.home(node), {".ssh/authorized_keys": world.cluster.credentials.authorized_keys.read_bytes()})
        world.cluster.run_on(node, "dropbearkey -t ed25519 -f /run/key; dropbear -r /run/key -p 2222 -P /run/pid")
    world.configure(nodes=[f"{node}:2222" for node in world.nodes], python=sys.executable)
    check_everything_works(world)
    assert logins(world, "node0") == 0


def python38():
    path = os.environ.get("SPIN_TEST_PYTHON38") or shutil.which("python3.8")
    script = "import sys; assert sys.version_info[:2] == (3, 8); print(sys.executable)"
    found = subprocess.run([path, "-c", script], capture_output=True, text=True).stdout.strip() if path else ""
    require(not found and "there is no Python 3.8: set SPIN_TEST_PYTHON38")
    return found


def test_the_agent_runs_on_python_38(own_world):
    python = python38()
    world = own_world(2, kind=LoopbackCluster, transport="asyncssh", installed=False)
    world.configure(python=python)
    check_everything_works(world)
    put(world.workspace("node0"), {"output": b"1"})
    world.spin("copy", "output", "--from", "node0")
    world.spin("pull")
    assert contents(world.project / "spin-out") == {"node0/output": b"1"}
    assert {Path(f"/proc/{pid}/exe").resolve() for pid in agents(world)} == {Path(python).resolve()}
