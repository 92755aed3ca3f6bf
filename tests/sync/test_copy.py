import os

from tests.sync.files import MB, contents, everywhere, noise, put


def test_a_checkpoint_spreads_over_the_nodes_own_network(world):
    world.nodes = world.cluster.names
    world.configure(nodes=world.nodes)
    files = {"ckpt/model.pt": noise(2 * MB), "ckpt/step": b"100"}
    put(world.workspace("node2"), files)
    result = world.json("copy", "ckpt", "--from", "node2")
    assert (result["changed"], [node["name"] for node in result["nodes"]]) == (2, ["node0", "node1", "node3"])
    assert result["bytes_sent"] < 30_000
    assert everywhere(world) == files


def test_an_ignored_data_set_is_copied_once_and_outlives_pushes(local_world):
    world = local_world
    world.write({".spinignore": "/spin.yaml\n/.spinignore\ncorpus/\n", "corpus/a": noise(2 * MB), "train.py": "1"})
    snapshot = world.json("push")["snapshot"]
    assert world.json("copy", "corpus", "--from", "local")["bytes_sent"] < 2.1 * MB
    assert world.json("copy", "corpus", "--from", "local")["changed"] == 0
    assert world.json("push")["snapshot"] == snapshot
    assert everywhere(world) == {"corpus/a": noise(2 * MB), "train.py": b"1"}
    assert not any(node["fetched"] for node in world.json("pull", "--outputs")["nodes"])


def test_a_copy_replaces_what_spin_wrote_and_nothing_else(local_world):
    world = local_world
    world.write({"model": "pushed"})
    world.spin("push")
    for version in (b"newer", b"newest"):
        put(world.workspace("node0"), {"model": version})
        world.spin("copy", "model", "--from", "node0")
        assert everywhere(world) == {"model": version}
    put(world.workspace("node1"), {"model": b"its own"})
    assert "node1: model" in world.spin("copy", "model", "--from", "0", code=1).stderr
    result = world.json("copy", "model", "--from", "0", "--force")
    assert contents(result["nodes"][0]["aside"]) == {"model": b"its own"}
    assert everywhere(world) == {"model": b"newest"}


def test_what_cannot_be_copied_is_named(local_world):
    world = local_world
    (world.project / "link").symlink_to("spin.yaml")
    assert "nothing is not in the project" in world.spin("copy", "nothing", "--from", "local", code=1).stderr
    assert "link is a link" in world.spin("copy", "link", "--from", "local", code=1).stderr
    assert "node1: nothing is not in the workspace" in world.spin("copy", "nothing", "--from", "1", code=1).stderr


def test_free_space_is_checked_first_and_unreachable_peers_are_served_by_the_controller(own_world):
    world = own_world(3)
    put(world.workspace("node0"), {"model": noise(3 * MB)})
    world.cluster.run_on("node2", "mkdir /srv/spin; mount -t tmpfs -o size=2m tmpfs /srv/spin")
    said = world.spin("copy", "model", "--from", "node0", code=1).stderr
    assert "node2: not enough disk space: 3.1 MB needed" in said
    assert contents(world.workspace("node1")) == {}
    world.cluster.isolate_peers()
    assert "sent directly" in world.spin("copy", "model", "--from", "node0", "--nodes", "node1").stderr
    assert contents(world.workspace("node1")) == {"model": noise(3 * MB)}


def test_ls_shows_who_has_what(local_world):
    world = local_world
    assert "no node has a workspace" in world.spin("ls", code=1).stderr
    world.write({"train.py": "12345", "src/a.py": ""})
    world.spin("push")
    put(world.workspace("node1"), {"ckpt/1.pt": b"1"})
    os.symlink("ckpt", world.workspace("node1") / "link")

    def rows(*arguments, **options):
        return [line.split()[-2:] for line in world.spin("ls", *arguments, **options).stdout.splitlines()[1:]]

    assert rows() == [["node1", "ckpt/"], ["node1", "link@"], ["node[0-1]", "src/"], ["node[0-1]", "train.py"]]
    assert [path for _, path in rows("-R")] == ["ckpt/1.pt", "link@", "src/a.py", "train.py"]
    assert rows(cwd=world.project / "src") == [["node[0-1]", "src/a.py"]]
    (file,) = world.json("ls", "train.py")["nodes"][1]["files"]
    assert (file["path"], file["kind"], file["size"]) == ("train.py", "file", 5)
