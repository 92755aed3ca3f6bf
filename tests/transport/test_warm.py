"""What lingers between commands, and how it is replaced and ended."""

import contextlib
import functools
import os
import signal
import stat

import pytest

from tests.cluster import CONTROLLER, LocalCluster, NamespaceCluster, wait_until
from tests.sync.files import agents, everywhere
from tests.transport.hosts import logins, prepend_ssh_config


@pytest.fixture(params=["local", "openssh", "asyncssh"])
def new_world(request, own_world):
    kind = LocalCluster if request.param == "local" else NamespaceCluster
    return functools.partial(own_world, 2, kind=kind, transport=request.param)


def push(world, version):
    world.write({"a": version})
    result = world.spin("push")
    assert everywhere(world) == {"a": version.encode()}
    assert len(result.stderr.splitlines()) == 1, result.stderr


def kill_agents(world):
    for pid in agents(world):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not agents(world), "the agents to end")


def test_later_commands_neither_log_in_nor_run_ssh(own_world, tmp_path):
    world = own_world(2)
    push(world, "1")
    world.env["PATH"] = f"{tmp_path}:{world.env['PATH']}"
    (tmp_path / "ssh").symlink_to("/bin/false")
    push(world, "2")
    assert [logins(world, node) for node in world.nodes] == [1, 1]


def test_an_agent_lingers_is_replaced_if_killed_and_ends_on_disconnect(new_world):
    world = new_world()
    push(world, "1")
    first = agents(world)
    push(world, "2")
    assert len(first) == 2 and agents(world) == first
    kill_agents(world)
    push(world, "3")
    world.spin("disconnect")
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not world.cluster.processes(), "every process to end")
    assert not (left := world.cluster.processes()), [(one.pid in agents(world), one.cmdline) for one in left]
    push(world, "4")


def test_a_damaged_agent_is_installed_again(own_world):
    world = own_world(2, kind=LocalCluster, installed=False)
    push(world, "1")
    kill_agents(world)
    (source,) = world.cluster.root.glob("**/spin_agent/server/bridge.py")
    source.write_bytes(b"")
    world.spin("push", "--nodes", "0")
    assert source.read_bytes()


def test_a_connection_that_went_stale_is_replaced_unnoticed(own_world):
    world = own_world(2)
    cluster = world.cluster
    push(world, "1")
    cluster.cut("node1")  # so that the controller does not see it go
    cluster.crash("node1")
    cluster.boot("node1")
    cluster.heal("node1")
    push(world, "2")

    # As after a laptop's sleep: a router has forgotten the connection, and drops its packets.
    port = cluster.run_on("node0", "ss -Htn state established sport = 22").split()[-1].rpartition(":")[2]
    cluster.run_on(
        "node0", f"nft 'table ip t {{ chain c {{ type filter hook input priority 0; tcp sport {port} drop; }}; }}'"
    )
    push(world, "3")
    assert [logins(world, node) for node in world.nodes] == [2, 2]


def test_an_alias_that_now_means_another_machine_is_not_served_warm(own_world):
    world = own_world(2)
    included = world.cluster.ssh_config.with_name("pods")
    prepend_ssh_config(world, f"Include {included}")
    world.configure(nodes=["pod"])
    for node in world.nodes:
        included.write_text(f"Host pod\n  HostName {world.cluster.address(node)}\n")
        assert world.spin("exec", "--", "hostname").stdout == f"[pod] {node}\n"


def test_state_keys_and_sockets_are_private(new_world):
    world = new_world(installed=False)
    root = world.cluster.root
    world.write({"big": os.urandom(400_000)})
    world.spin("run", "--push", "--all", "--", "true", umask=0)
    home = world.cluster.home(CONTROLLER)
    state = (home if world.transport == "local" else world.home("node0")) / ".local/state/spin"
    runtime = [*root.glob("run/spin-*"), *root.glob("**/tmp/spin-*")]
    sockets = [path for folder in runtime for path in folder.iterdir() if path.is_socket()]
    (credentials,) = (home / ".cache/spin/credentials").iterdir()
    assert len(sockets) >= 2
    for path in (state, credentials, *runtime, *sockets):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path
    assert not [path for folder in runtime for path in folder.glob("key-*")]
