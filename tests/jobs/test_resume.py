"""A job that resumes starts with one consistent save on all its nodes, wherever the last one ran."""

import os
import shutil

import pytest

from spin.jobs.resume.choice import Earlier, choose
from tests.cluster import wait_until
from tests.jobs.support import sh
from tests.sync.files import MB, contents, noise, put

SECOND = 10**9
SAVE = "mkdir -p ckpt/{0}; echo {0}-$SPIN_NODE_RANK > ckpt/{0}/shard$SPIN_NODE_RANK"
SHOW = "cat ckpt/*/* | xargs echo has"


def survey(files, order=None, merged=False):
    stored = None if order is None else {"order": [order], "merged": merged}
    return {"stored": stored, "files": {path: time * SECOND for path, time in files.items()}}


def seen(output):
    return dict(line[1:].split("] has ") for line in output.splitlines() if "] has " in line)


@pytest.fixture
def four(local_world):
    local_world.configure(nodes=local_world.cluster.names)
    local_world.spin("push")
    return local_world


def test_without_any_stored_save_all_disks_count_and_the_newer_file_wins_by_our_clock():
    surveys = {"a": survey({"c/0": 1, "c/w": 50}), "b": survey({"c/1": 1, "c/w": 100}), "c": survey({})}
    assert choose(surveys, None, {}).files == {"c/0": "a", "c/1": "b", "c/w": "b"}
    assert choose(surveys, None, {"b": 60}) == (None, {"c/0": "a", "c/1": "b", "c/w": "a"}, {"a", "b"})


def test_after_an_orderly_end_a_replaced_nodes_files_do_not_count_unless_they_are_later():
    earlier = Earlier(["c"], ["spare"], ended=100)
    surveys = {"replaced": survey({"c/torn": 60}, 1), "spare": survey({"c/w": 90}, 2, merged=True)}
    assert choose(surveys, earlier, {}) == (None, {"c/w": "spare"}, {"spare"})
    surveys["other"] = survey({"c/w": 200})
    assert choose(surveys, earlier, {}).files == {"c/w": "other"}


def test_after_a_crash_the_newest_stored_save_counts_and_no_disk_does():
    surveys = {"a": survey({"c/torn": 90, "more": 1}, 1), "spare": survey({}, 2)}
    assert choose(surveys, Earlier(["c"], ["a", "gone"], 100), {}) == ("spare", {"more": "a"}, {"a", "spare"})


def test_where_ranks_differ_each_gets_its_own_predecessors_version():
    surveys = {"a": survey({"c/own": 1}, 1, merged=True), "b": survey({"c/own": 2}, 1, merged=True)}
    assert [choose(surveys, Earlier(["c"], "ab", 9), {}, own).files["c/own"] for own in "ab"] == ["a", "b"]


def test_from_inherits_the_paths_and_brings_them_to_other_nodes(four):
    first = four.detach("--nodes", "0,1", "--isolate", "--checkpoints", "ckpt", *sh(SAVE.format(1)))
    four.spin("wait", first)
    ran = four.spin("run", "--from", first, "--nodes", "2,3", "--name", "second", *sh(f"{SHOW}; {SAVE.format(2)}"))
    assert seen(ran.stdout) == {"node2": "1-0 1-1", "node3": "1-0 1-1"}
    assert "brought ckpt from" in ran.stderr
    assert four.json("jobs", "second")["checkpoints"] == ["ckpt"]
    assert not list(four.workspace("node2").glob(".spin/stage/for-*"))

    shutil.rmtree(four.workspace("node2"))
    four.configure(nodes=["node0", "node1", "node3"])
    assert "with --nodes or --all" in four.spin("run", "--from", "second", "--", "true", code=2).stderr
    assert seen(four.spin("run", "--from", "second", "--nodes", "node0", *sh(SHOW)).stdout) == {
        "node0": "1-0 1-1 2-0 2-1"
    }
    four.spin("pull", "ckpt", "--job", "second", "--merge", "--to", "out")
    assert len(contents(four.project / "out")) == 4


def test_a_workspace_gets_the_newest_files_with_their_times_and_its_stale_ones_are_set_aside(four):
    weights = noise(2 * MB)
    four.write({"ckpt/.gitkeep": ""})
    four.spin("push")
    put(four.workspace("node0"), {"ckpt/model": weights, "ckpt/shard0": b"0"})
    put(four.workspace("node1"), {"ckpt/shard1": b"1"})
    put(four.workspace("node2"), {"ckpt/model": b"stale"})
    os.utime(four.workspace("node2") / "ckpt/model", (1000, 1000))
    os.utime(four.workspace("node0") / "ckpt/model", (2000, 2000))
    said = four.spin("run", "--nodes", "2,3", "--checkpoints", "ckpt", "--", "true").stderr
    assert "node2: moved ckpt/model aside" in said
    for node in ("node2", "node3"):
        assert contents(four.workspace(node) / "ckpt") == {
            "model": weights,
            "shard0": b"0",
            "shard1": b"1",
            ".gitkeep": b"",
        }
        assert (four.workspace(node) / "ckpt/model").stat().st_mtime == 2000
    assert list(contents(four.workspace("node2") / ".spin/aside").values()) == [b"stale"]


def test_a_task_takes_its_checkpoints_under_a_shared_path_along(four):
    tasks = {"prepare": "true", "train": {"run": "cat data/ckpt/a", "needs": ["prepare"], "checkpoints": ["data/ckpt"]}}
    four.configure({"tasks": tasks})
    put(four.workspace("node0"), {"data/ckpt/a": b"saved\n", "data/corpus": b"large"})
    assert "saved" in four.spin("task", "train", "--nodes", "3", "--isolate").stdout
    assert contents(four.workspace("node3") / "data") == {"ckpt/a": b"saved\n"}


@pytest.mark.slow
def test_after_all_nodes_crash_and_one_loses_its_disk_other_nodes_resume_from_the_last_safe_save(own_world):
    world = own_world(3)
    cluster = world.cluster
    torn = (
        "until [ -e ~/go ]; do sleep 0.1; done; mkdir ckpt/2; exec 3> ckpt/2/shard$SPIN_NODE_RANK; echo torn; sleep 600"
    )
    job = world.detach(
        "--nodes", "0,1", "--push", "--isolate", "--checkpoints", "ckpt", *sh(f"{SAVE.format(1)}; {torn}")
    )
    wait_until(lambda: (world.json("jobs", job)["saves"] or {}).get("files") == 2, "a safe save", 120)
    assert "ckpt: last safe save" in world.spin("jobs", job).stdout
    for node in ("node0", "node1"):
        (world.home(node) / "go").touch()
    world.await_log(job, "torn", 2)
    for node in ("node0", "node1"):
        cluster.cut(node)
    for node in ("node0", "node1"):
        cluster.crash(node)
    cluster.heal("node1")
    cluster.boot("node1")
    world.configure(nodes=["node1", "node2"])
    cluster.isolate_peers()
    ran = world.spin("run", "--from", job, "--nodes", "node2", "--push", *sh(f"{SHOW}; ls ckpt | xargs echo in"))
    assert seen(ran.stdout) == {"node2": "1-0 1-1"} and "in 1\n" in ran.stdout
    assert f"brought the last safe save of job {job} from node1" in ran.stderr
    assert "pass through this machine" in ran.stderr
