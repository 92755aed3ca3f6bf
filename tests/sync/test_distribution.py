"""Content on its way to many nodes: the relay, and what may go wrong in mid-push."""

import json
import os
import shutil
import signal

import pytest

from spin.core.parallel import Results
from spin.errors import Refused
from spin.sync.distribution import Distribution, sources_of
from tests.cluster import wait_until
from tests.sync.files import MB, agents, contents, everywhere, noise, staged

DIRECT = "so it is sent directly"


def finish(push, code=0):
    stdout, stderr = push.communicate(timeout=200)
    assert push.returncode == code, stderr
    return stdout, stderr


def start_slow_push(world, node):
    """Return it when about a third has reached the node."""
    world.write({"big": noise(12 * MB)})
    push = world.start("push", "--json")
    wait_until(lambda: staged(world, node) >= 4 * MB, "content to arrive", timeout=120)
    return push


def test_every_node_falls_back_along_its_ancestors_to_the_seed():
    assert [sources_of(position) for position in (0, 1, 2, 3, 12)] == [[], [0], [0], [1, 0], [5, 2, 0]]


def test_content_leaves_once_and_a_new_or_wiped_node_is_filled_by_its_peers(world):
    files = {"noise": noise(3 * MB), "text": b"".join(b"line %d\n" % number for number in range(300_000))}
    world.write(files)
    world.configure(nodes=world.cluster.names[1:])
    first = world.spin("push", "--json")
    assert DIRECT not in first.stderr
    assert json.loads(first.stdout)["bytes_sent"] < (7 if world.transport == "local" else 4) * MB

    world.nodes = world.cluster.names
    world.configure(nodes=world.nodes)
    shutil.rmtree(world.workspace("node2"))
    assert world.json("push")["bytes_sent"] < 20_000
    assert everywhere(world) == files


def test_the_manifest_of_a_large_project_leaves_once_too(ssh_world):
    world = ssh_world
    world.nodes = world.cluster.names
    world.configure(nodes=world.nodes)
    for number in range(400):
        (world.project / f"link{number}").symlink_to(noise(500, number).hex())
    assert 200_000 < world.json("push")["bytes_sent"] < 400_000
    assert len(everywhere(world)) == 400


def test_nodes_that_cannot_reach_the_seed_are_sent_the_content_directly(own_world):
    world = own_world(4)
    world.cluster.partition([["node0"]])  # node3 still reaches its parent, which has nothing to pass on
    world.write({"big": noise(MB)})
    said = world.spin("push", timeout=100).stderr
    assert f"node[1-3] cannot get the content from node0, {DIRECT}" in said
    assert "peer_ports" in said
    assert everywhere(world) == {"big": noise(MB)}


@pytest.mark.parametrize("victim", ["relay", "seed"])
@pytest.mark.slow
def test_a_spare_that_dies_while_it_passes_content_on_is_routed_around(own_world, victim):
    world = own_world(4, rate=24)
    world.configure(nodes=["node0"], spares=["node1", "node2", "node3"])  # node1 is between node0 and node3
    if victim == "seed":  # the node that lacks least is the seed
        world.write({"big": noise(12 * MB)[:MB]})
        world.spin("push", "--nodes", "node1")
    push = start_slow_push(world, "node3")
    world.cluster.crash("node1")
    said = finish(push)[1]
    assert "the spare node1 is left out" in said and DIRECT not in said
    world.nodes = ["node0", "node2", "node3"]
    assert everywhere(world) == {"big": noise(12 * MB)}
    assert world.cluster.sent() < 20 * MB


def test_a_push_goes_on_where_it_was_when_an_agent_is_killed(own_world):
    world = own_world(2, rate=24)
    push = start_slow_push(world, "node1")
    os.kill(*agents(world, "node0"), signal.SIGKILL)
    finish(push)
    assert everywhere(world) == {"big": noise(12 * MB)}
    assert world.cluster.sent() < 20 * MB


def test_a_killed_controller_leaves_nothing_visible_and_the_next_push_resumes(own_world):
    world = own_world(2, rate=24)
    start_slow_push(world, "node1").kill()
    assert everywhere(world) == {}
    assert world.json("push")["bytes_sent"] < 9 * MB
    assert everywhere(world) == {"big": noise(12 * MB)}
    assert staged(world, "node0") == staged(world, "node1") == 0


def test_a_disk_that_fills_in_mid_push_changes_no_node(own_world):
    world = own_world(2, rate=24)
    cluster, disk = world.cluster, f"/srv/spin/{world.project.name}"
    cluster.run_on("node1", "mkdir /srv/spin; mount -t tmpfs -o size=16m tmpfs /srv/spin")
    push = start_slow_push(world, "node0")
    cluster.run_on("node1", "cat /dev/zero > /srv/spin/filler || true")
    assert "node1: No space left on device: big" in finish(push, code=1)[1]
    assert "node1: not enough disk space" in world.spin("push", code=1).stderr
    assert contents(world.workspace("node0")) == {}
    assert cluster.run_on("node1", f"ls {disk}; rm /srv/spin/filler") == ""
    assert world.json("push")["bytes_sent"] < 9 * MB
    assert cluster.run_on("node1", f"wc -c < {disk}/big") == f"{12 * MB}\n"


def test_nodes_that_share_a_home_are_written_and_read_once(own_world):
    world = own_world(4, shared_home=True)
    for seed in range(2):
        world.write({"big": noise(MB, seed)})
        result = world.json("push")
        (worker,) = (node for node in result["nodes"] if node["changed"])
        assert [node["shared_with"] for node in result["nodes"]].count(worker["name"]) == 3
        assert result["bytes_sent"] < 1.1 * MB
        assert everywhere(world) == {"big": noise(MB, seed)}
    world.spin("pull", "big")
    assert list(contents(world.project / "spin-out")) == ["node0/big"]
    world.write({".spinignore": "*\n", "data/x": "1"})
    assert sum(node["changed"] for node in world.json("copy", "data", "--from", "local")["nodes"]) == 1


def test_a_spare_that_fails_while_it_writes_a_shared_disk_fails_the_push(local_world, monkeypatch, request):
    local_world.configure(nodes=["node0"], spares=["node1"])

    def stage_on_all(distribution, request):
        node, spare = distribution._links
        full = Refused("No space left on device", "", "os", nodes=["node1"])
        return Results({node: {"shared_with": "node1", "plan": None, "running_jobs": []}}, {spare: full})

    monkeypatch.setattr(Distribution, "_stage_on_all", stage_on_all)
    with pytest.raises(Refused, match="node1: No space"):
        request.getfixturevalue("syncset").push()


def test_a_node_that_fails_while_applying_is_refused_by_run_until_the_next_push(own_world):
    world = own_world(2, user="ada")
    world.write({"a": "1", "locked/b": "1"})
    world.spin("push")
    (world.workspace("node1") / "locked").chmod(0o555)
    world.write({"a": "2", "locked/b": "2"})
    said = world.spin("push", code=1).stderr
    assert "node1: Permission denied" in said and "the next push mends" in said
    assert "node1" in world.spin("run", "--nodes", "1", "--", "true", code=125).stderr
    (world.workspace("node1") / "locked").chmod(0o755)
    world.spin("push")
    assert everywhere(world) == {"a": b"2", "locked/b": b"2"}
    world.spin("run", "--all", "--", "true")
