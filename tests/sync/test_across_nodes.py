"""Files that are spread over nodes, or differ between them: `ls`, `pull --merge` and `copy --job`."""

import os

from tests.jobs.support import sh
from tests.sync.files import MB, contents, noise, put


def rows(world, *arguments):
    return [line.split()[-2:] for line in world.spin("ls", *arguments).stdout.splitlines()[1:]]


def test_ls_folds_only_what_is_alike(local_world):
    world, weights = local_world, noise(2 * MB)
    same = {"same/a": b"1", "same/deep/b": b"2"}
    put(world.workspace("node0"), {**same, "shards/0": b"x", "stale/deep/w": weights, "same/__pycache__/a.pyc": b"0"})
    put(world.workspace("node1"), {**same, "shards/1": b"x", "stale/deep/w": weights[::-1]})
    apart = [[node, folder] for folder in ("shards/", "stale/") for node in ("node0", "node1")]
    assert rows(world) == [["node[0-1]", "same/"], *apart]
    assert rows(world, "stale", "-R") == [["node0", "stale/deep/w"], ["node1", "stale/deep/w"]]


def test_a_merged_pull_takes_each_file_once_and_the_newest_of_two(local_world):
    world, weights = local_world, noise(MB)
    put(world.workspace("node0"), {"ckpt/0.shard": b"0", "ckpt/weights": weights, "ckpt/step": b"100"})
    put(world.workspace("node1"), {"ckpt/1.shard": b"1", "ckpt/weights": weights, "ckpt/step": b"200"})
    os.utime(world.workspace("node0") / "ckpt/step", (1000, 1000))
    expected = {"ckpt/0.shard": b"0", "ckpt/1.shard": b"1", "ckpt/weights": weights, "ckpt/step": b"200"}
    said = world.spin("pull", "ckpt", "--merge").stderr
    assert "the nodes hold different ckpt/step; the newest is taken, from node1" in said
    assert contents(world.project / "spin-out/merged") == expected

    (world.workspace("node1") / "ckpt/1.shard").unlink()
    assert "no node has ckpt/1.shard, which an earlier pull left" in world.spin("pull", "ckpt", "--merge").stderr
    result = world.json("pull", "ckpt", "--merge", "--to", "here")
    assert sorted(path for node in result["nodes"] for path in node["fetched"]) == sorted(
        contents(world.project / "here")
    )


def test_one_nodes_link_does_not_lead_anothers_file_out_of_a_merged_folder(local_world, tmp_path):
    world = local_world
    put(world.workspace("node0"), {"other": b""})
    (world.workspace("node0") / "out").symlink_to(tmp_path)
    put(world.workspace("node1"), {"out/file": b"1"})
    world.spin("pull", "--merge")
    assert contents(world.project / "spin-out/merged") == {"other": b"", "out/file": b"1"}
    assert not (tmp_path / "file").exists()


def test_a_copy_within_a_jobs_folder_is_inherited_and_leaves_the_workspace_alone(local_world):
    world = local_world
    world.configure(nodes=world.cluster.names[:3])
    script = sh('[ "$SPIN_NODE_RANK" = 1 ] || { mkdir ckpt; echo saved > ckpt/a; }')
    world.spin("run", "--nodes", "0,1", "--push", "--isolate", "--name", "first", *script)
    assert "need --job JOB" in world.spin("copy", "ckpt", "--from", "node0", code=1).stderr
    result = world.json("copy", "ckpt", "--from", "node0", "--job", "first")
    assert [node["name"] for node in result["nodes"]] == ["node1"]
    assert contents(world.workspace("node1")) == {}
    assert world.spin("run", "--from", "first", "--", "cat", "ckpt/a").stdout.count("saved") == 2
    said = world.spin("copy", "ckpt", "--from", "0", "--job", "first", "--nodes", "node2", code=1).stderr
    assert "node2: the job's own folder is missing" in said
