"""Addresses, ports and login shells, on hosts as they really come."""

import re

import pytest

from spin_agent.system import network
from tests.jobs.support import Gate, blamed, lines_of, sh, start

MEET = """
import os, socket, time
address = os.environ["SPIN_MASTER_ADDR"], int(os.environ["SPIN_MASTER_PORT"])
if os.environ["SPIN_NODE_RANK"] == "0":
    socket.create_server(address).accept()
else:
    while socket.socket().connect_ex(address):
        time.sleep(0.05)
print(*address)
"""


def meeting_place(world):
    return lines_of("node1", world.spin("run", "--all", "--timeout", "60", "--", "python3", "-c", MEET).stdout)[
        0
    ].split()


def test_the_master_address_is_one_that_peers_reach_unless_one_is_given(own_world):
    world = own_world(2)
    real, second = world.cluster.address("node0"), "10.77.9.9"
    for node in world.nodes:
        world.cluster.run_on(node, "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
    world.cluster.run_on("node0", "ip address add 10.1.1.1/32 dev lo")  # listed first, and no route leads to it
    assert meeting_place(world)[0] == real

    world.cluster.run_on("node0", f"ip address add {second}/16 dev eth0")
    world.configure(nodes=[{"host": "node0", "address": second}, "node1"])
    assert meeting_place(world)[0] == second


def test_jobs_that_start_together_get_different_free_ports_of_the_range(ssh_world):
    ssh_world.configure(peer_ports="29490-29509")
    gate = Gate(ssh_world)
    squat = f"""
import os, socket
held = [socket.create_server(("", port)) for port in range(29500, 29508)]
print("up")
os.system("{gate.wait}")
"""
    start(ssh_world, "--", "python3", "-c", squat)
    runs = [ssh_world.start("run", "--all", "--timeout", "60", "--", "python3", "-c", MEET) for _ in range(2)]
    ports = [run.communicate(timeout=120)[0].split()[-1] for run in runs]
    gate.open()
    assert sorted(ports) == ["29508", "29509"]


def test_a_used_up_range_offers_its_oldest_port_first(monkeypatch):
    monkeypatch.setattr(network, "_is_free", lambda port: True)
    offers = [network.master_port((1000, 1007)) for _ in range(40)]
    assert sorted(offers[:4]) == [1004, 1005, 1006, 1007] and offers == offers[:4] * 10


def test_where_peers_cannot_connect_the_controller_does_the_watching(own_world):
    world = own_world(2)
    world.cluster.isolate_peers()
    refusal = world.spin("run", "--all", "--", "torchrun", "train.py", code=125).stderr
    assert re.search(rf"node1 cannot reach node0 \(tried {world.cluster.address('node0')}.*address:", refusal)

    world.configure(checkpoints=["ckpt"])
    result = world.spin("run", "--all", *sh("[ $SPIN_NODE_RANK = 0 ] && exec sleep 600; exit 7"), code=7)
    assert "cannot watch each other" in result.stderr and "saves are not safe" in result.stderr
    assert not world.job_processes()
    assert blamed(world.json("jobs")["jobs"][0]) == ("node1", "exit")


def close_ports(world, node, ports):
    rule = f"type filter hook input priority 0; tcp dport {ports} tcp flags syn reject with tcp reset;"
    world.cluster.run_on(node, f"nft 'add table inet t; add chain inet t c {{ {rule} }}'")


@pytest.mark.slow
def test_a_wrong_address_is_refused_and_a_right_one_survives_a_firewall(own_world):
    world = own_world(2)
    first, second = map(world.cluster.address, world.nodes)
    world.cluster.run_on("node0", "ip address add 10.1.1.1/32 dev lo")  # its own, but no route leads to it

    def refusal(*nodes):
        world.configure(nodes=list(nodes))
        stderr = world.spin("run", "--all", "--", "touch", "ran", code=125).stderr
        assert not any((world.workspace(node) / "ran").exists() for node in world.nodes)
        return " ".join(stderr.split())

    for wrong in (second, "10.1.1.1", "localhost"):
        stderr = refusal({"host": "node0", "address": wrong}, "node1")
        assert f"node1 does not reach node0 at {wrong}, its `address:`" in stderr and f"Change it to {first}" in stderr
    assert f"Change it to {second}" in refusal("node0", {"host": "node1", "address": first})

    close_ports(world, "node0", "32768-60999")  # where Spin listens, but not torch
    assert "not among its own" in refusal({"host": "node0", "address": second}, "node1")
    world.configure(nodes=[{"host": "node0", "address": first}, "node1"])
    result = world.spin("run", "--all", "--timeout", "60", "--", "python3", "-c", MEET, "torchrun")
    assert lines_of("node1", result.stdout)[0].startswith(first)
    assert "cannot watch each other" in result.stderr and "will wait" not in result.stderr


@pytest.mark.slow
def test_nccl_is_steered_off_an_interface_that_peers_do_not_reach_unless_someone_chose(own_world):
    world = own_world(2)

    def interfaces(*options):
        stdout = world.spin("run", "--all", *options, *sh("echo ${NCCL_SOCKET_IFNAME-unset}")).stdout
        return [lines_of(node, stdout)[0] for node in world.nodes]

    world.cluster.run_on("node1", "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
    assert interfaces() == ["unset", "unset"]
    world.cluster.run_on("node1", "ip link add ib0 up type bridge; ip address add 192.168.7.2/24 dev ib0")
    assert interfaces() == ["unset", "=eth0"]
    assert interfaces("-e", "NCCL_SOCKET_IFNAME=ib") == ["ib", "ib"]
    assert interfaces("--no-torch-env") == ["unset", "unset"]

    (world.home("node1") / "site.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    assert interfaces("-e", f"NCCL_CONF_FILE={world.home('node1')}/site.conf") == ["unset", "unset"]

    world.configure(nodes=[{"host": node, "address": world.cluster.address(node)} for node in world.nodes])
    assert interfaces() == ["unset", "=eth0"]
    world.cluster.run_on("node0", "ip route add 192.168.7.0/24 dev eth0")
    assert interfaces() == ["unset", "unset"]


def test_the_login_shell_finds_programs_and_a_sites_interface_stands(own_world):
    world = own_world(1)
    home = world.home("node0")
    (home / "conda").mkdir()
    (home / "conda/launcher").write_text('#!/bin/sh\necho "$GLOO_SOCKET_IFNAME"\n')
    (home / "conda/launcher").chmod(0o755)
    world.spin("run", "--", "launcher", code=127)

    (home / ".profile").write_text(". ~/.bashrc\n")
    stock_guard = "case $- in *i*) ;; *) return;; esac"
    (home / ".bashrc").write_text(f"{stock_guard}\nPATH=~/conda:$PATH\nexport GLOO_SOCKET_IFNAME=ib0\n")
    assert world.spin("run", "--", "launcher").stdout == "[node0] ib0\n"
