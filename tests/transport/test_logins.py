"""Getting in: routes, keys, passwords, and each way in which it fails."""

import os
import shutil
import signal

import asyncssh
import pytest

from tests.cluster import CONTROLLER, LoopbackCluster, wait_until
from tests.cluster.credentials import write_key
from tests.conftest import require
from tests.sync.files import contents
from tests.transport.hosts import errors, logins, prepend_ssh_config, sshd_log
from tests.transport.terminal import Terminal

PASSWORD = "correct horse $battery"


def test_an_alias_with_include_match_a_port_and_two_jumps(own_world, transport):
    world = own_world(4, sshd_options="Port 22\nPort 2222", transport=transport)
    cluster = world.cluster
    included = cluster.ssh_config.with_name("included")
    included.write_text(
        f"Host far0\n  HostName {cluster.address('node0')}\nHost far1\n  HostName {cluster.address('node1')}\n"
        "Match originalhost far*\n  Port 2222\n  ProxyJump node2,node3\n"
    )
    prepend_ssh_config(world, f"Include {included}")
    cluster.credentials.known_hosts.write_text("")  # the jump hosts' keys are new too
    for node in ("node0", "node1"):
        cluster.run_on(node, f"ip route add blackhole {cluster.address(CONTROLLER)}")
    world.configure(nodes=["far0", "far1"])
    lines = world.spin("run", "--push", "--all", "--", "printenv", "SPIN_MASTER_ADDR").stdout.splitlines()
    assert sorted(lines) == [f"[far{rank}] {cluster.address('node0')}" for rank in range(2)]
    assert [logins(world, node) for node in cluster.names] == [1, 1, 2, 2]


def test_a_key_and_a_jump_host_from_the_sets_settings(own_world, transport):
    world = own_world(2, transport=transport)
    key = world.cluster.credentials.identity.rename(world.project / "my key")
    world.configure(nodes=["node0"], jump="node1", identity=str(key))
    world.spin("exec", "--", "true")
    assert logins(world, "node1") == 1
    world.configure(nodes=["node0:1"])
    assert "the connection was refused" in world.spin("push", code=1).stderr
    world.configure(nodes=["node0"], jump="stranger@node1")
    assert "the login was refused" in world.spin("push", code=1).stderr
    assert sshd_log(world, "node1").count("Invalid user stranger") == 1


def test_a_login_that_is_slow_and_drops_once_is_retried(own_world, transport):
    world = own_world(2, transport=transport)
    proxy = world.project / "proxy"
    proxy.write_text(
        f'mkdir "$0.once" 2>/dev/null && exit\nsleep 5\nexec ssh -F {world.cluster.ssh_config} -W "$1" node1\n'
    )
    prepend_ssh_config(world, f"Host node0\n  ProxyCommand sh {proxy} %h:%p\n  ConnectTimeout 60")
    world.spin("run", "--", "sh", "-c", "echo started >> starts")
    assert (world.project / "proxy.once").exists()
    assert contents(world.workspace("node0")) == {"starts": b"started\n"}


@pytest.mark.parametrize("transport", ["openssh", pytest.param("asyncssh", marks=pytest.mark.slow)])
def test_twenty_commands_at_once_each_start_one_job(own_world, transport):
    world = own_world(1, transport=transport, installed=False)
    runs = [world.start("run", "--", "sh", "-c", f"echo {number} >> starts") for number in range(20)]
    for run in runs:
        assert run.wait(280) == 0, run.stderr.read()
    assert sorted(map(int, (world.workspace("node0") / "starts").read_text().split())) == list(range(20))
    assert logins(world, "node0") == (1 if transport == "openssh" else 20)


@pytest.mark.slow
def test_forty_nodes_behind_one_default_sshd(own_world, transport):
    world = own_world(2, transport=transport, installed=False)
    prepend_ssh_config(world, f"Host many*\n  HostName {world.cluster.address('node0')}\n  ProxyJump node1")
    world.configure(nodes="many[0-39]")
    assert world.spin("exec", "--", "echo", "here").stdout == "[many[0-39]] here\n"
    assert "MaxStartups" not in sshd_log(world, "node1")


def test_each_cause_gets_one_line_with_its_nodes_and_a_next_step(own_world, transport):
    world = own_world(6, transport=transport, installed=False)
    cluster, folder = world.cluster, world.cluster.ssh_config.parent
    write_key(folder / "wrong")
    (folder / "changed").write_text(f"{cluster.address('node2')} {write_key(folder / 'impostor')}")
    cluster.ssh_config.write_text(
        cluster.ssh_config.read_text()
        .replace("  IdentityFile", "Host * !node0 !node1\n  IdentityFile", 1)
        .replace("  IdentitiesOnly", "Host *\n  IdentitiesOnly")
    )
    prepend_ssh_config(
        world,
        f"Host node0 node1\n  IdentityFile {folder}/wrong\nHost node2\n  UserKnownHostsFile {folder}/changed\n"
        f"Host node3\n  StrictHostKeyChecking yes\n  UserKnownHostsFile {folder}/empty",
    )
    (world.home("node4") / ".bashrc").write_text("PATH=/nowhere\n")
    cluster.run_on("node5", "mount -o remount,bind,ro /srv")
    world.configure(nodes=[*world.nodes, "nowhere.invalid"])
    expected = [
        ("node[0-1]: the login was refused", "identity:"),
        ("node2: its host key has changed", "ssh-keygen -R"),
        ("node3: its host key is unknown", "known_hosts"),
        ("node4: there is no python3 there", "python:"),
        ("node5: the agent cannot be installed", "writable home"),
        ("nowhere.invalid: its host name is unknown", "spelling"),
    ]
    lines = errors(world.spin("push", code=1))
    assert len(lines) == len(expected), lines
    for line, (cause, next_step) in zip(lines, expected, strict=True):
        assert line.startswith(cause) and next_step in line
    assert sshd_log(world, "node0").count("authenticating user") == 1  # retries would earn a ban
    assert "Too many" not in sshd_log(world, "node0")


def test_a_dead_host_is_named_and_the_others_still_answer(own_world, transport):
    world = own_world(2, transport=transport)
    world.cluster.cut("node1")
    result = world.spin("exec", "--", "echo", "here", code=None, timeout=55)
    assert result.returncode and result.stdout == "[node0] here\n"
    assert errors(result) == [
        "node1: it does not answer. Check that it is up and reachable, or leave it out with --nodes."
    ]


@pytest.fixture
def loopback_world(own_world, transport):
    require(transport == "openssh" and not shutil.which("ssh") and "there is no ssh")
    return own_world(2, kind=LoopbackCluster, transport=transport)


def test_a_new_host_key_is_accepted_recorded_and_said_once(loopback_world):
    world, known_hosts = loopback_world, loopback_world.cluster.credentials.known_hosts
    another_machine = f"127.0.0.1 {write_key(world.project / 'other')}"  # on port 22 of the same address
    known_hosts.write_text(another_machine)
    assert world.spin("status").stderr.count("accepted the new host key of [127.0.0.1]:") == 2
    assert known_hosts.read_text().startswith(another_machine)
    world.spin("disconnect")
    assert world.spin("status").stderr == ""


def test_a_missing_ssh_config_is_a_usage_error(ssh_world, transport):
    ssh_world.configure(transport=transport)
    assert "SPIN_SSH_CONFIG" in ssh_world.spin("push", env={"SPIN_SSH_CONFIG": "nothing"}, code=2).stderr


def assert_stored_nowhere(world, secret):
    assert not [path for path, data in contents(world.cluster.root).items() if secret.encode() in os.fsencode(data)]
    assert not [process for process in world.cluster.processes() if secret in str(process)]


def test_a_password_comes_from_the_environment_or_one_prompt_and_is_never_stored(own_world):
    world = own_world(2, kind=LoopbackCluster, transport="asyncssh", password=PASSWORD)
    for env in ({}, {"SPIN_SSH_PASSWORD": "wrong"}):
        (line,) = errors(world.spin("push", env=env, code=1))
        assert line.startswith("node[0-1]: the login was refused") and "SPIN_SSH_PASSWORD" in line
    declined = Terminal(world, "push")
    declined.answer("Password for", "\x04")
    assert "the login was refused" in declined.finish(code=1)
    world.spin("run", "--push", "--all", "--", "env", env={"SPIN_SSH_PASSWORD": PASSWORD})
    terminal = Terminal(world, "exec", "--", "echo", "here")
    terminal.answer("Password for", PASSWORD)
    shown = terminal.finish()
    assert "here" in shown and shown.count("Password for") == 1 and PASSWORD not in shown
    assert_stored_nowhere(world, PASSWORD)


@pytest.mark.parametrize("transport", ["openssh"])
@pytest.mark.slow
def test_a_keys_passphrase_is_asked_once_on_the_terminal_and_never_stored(loopback_world):
    world, identity = loopback_world, loopback_world.cluster.credentials.identity
    require(not shutil.which("ssh-keygen") and "there is no ssh-keygen")
    world.program(["ssh-keygen", "-p", "-a", "1", "-N", PASSWORD, "-f", identity])
    assert "the login was refused" in world.spin("push", code=1).stderr
    abandoned = Terminal(world, "push")
    wait_until(lambda: "passphrase" in abandoned.text and not abandoned.echoes(), "the prompt", timeout=120)
    abandoned.child.kill()
    wait_until(abandoned.echoes, "the terminal to echo again")
    abandoned.finish(code=-9)
    interrupted = Terminal(world, "push")
    wait_until(lambda: "passphrase" in interrupted.text and not interrupted.echoes(), "the prompt", timeout=120)
    interrupted.child.send_signal(signal.SIGINT)
    assert interrupted.child.wait(120) == 130
    assert interrupted.echoes()  # already, since a shell keeps the state that it finds
    interrupted.finish(code=130)

    terminal = Terminal(world, "exec", "--", "echo", "here")
    terminal.answer("passphrase for", PASSWORD)
    shown = terminal.finish()
    assert "here" in shown and shown.count("passphrase for") == 1 and PASSWORD not in shown
    world.spin("disconnect")
    world.configure(nodes=["node0"])
    terminal = Terminal(world, "push")
    terminal.answer("passphrase for", "a typo")
    terminal.answer("passphrase for", PASSWORD, count=2)
    terminal.finish()
    assert_stored_nowhere(world, PASSWORD)


def test_a_missing_key_file_a_stray_line_and_an_authority_are_no_obstacle(loopback_world):
    world = loopback_world
    world.cluster.credentials.known_hosts.write_text(f"stray\n@cert-authority * {write_key(world.project / 'ca')}")
    prepend_ssh_config(world, f"IdentityFile {world.project}/on-another-laptop")
    assert world.spin("status").stderr.count("accepted the new host key") == 2


@pytest.mark.parametrize("kind", ["ssh-ed25519", "ecdsa-sha2-nistp256"])
def test_a_key_that_differs_from_the_systems_own_list_is_refused(loopback_world, kind):
    world, other = loopback_world, asyncssh.generate_private_key(kind).export_public_key().decode()
    world.cluster.credentials.known_hosts.write_text("")
    world.write({"pinned": "".join(f"[127.0.0.1]:{world.cluster.port(node)} {other}" for node in world.nodes)})
    prepend_ssh_config(world, f"GlobalKnownHostsFile {world.project}/pinned")
    assert "its host key has changed" in world.spin("push", code=1).stderr


def test_an_encrypted_identity_works_through_ssh_add(loopback_world):
    world, identity = loopback_world, loopback_world.cluster.credentials.identity
    require(not shutil.which("ssh-agent") and "there is no ssh-agent")
    agent = world.env["SSH_AUTH_SOCK"] = str(world.cluster.root / "agent")
    world.start_program(["ssh-agent", "-D", "-a", agent])
    wait_until(lambda: os.path.exists(agent), "ssh-agent")
    identity.with_suffix(".pub").write_text(world.cluster.credentials.authorized_keys.read_text())
    world.program(["ssh-add", identity])
    world.program(["ssh-keygen", "-p", "-a", "1", "-N", PASSWORD, "-f", identity])
    prepend_ssh_config(world, f"IdentityAgent {agent}")
    world.configure(identity=str(identity))
    assert "here" in world.spin("exec", "--", "echo", "here").stdout
