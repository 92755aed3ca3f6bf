"""`--checkpoints` with real supervisors, and a script that checks what it is given."""

import os
import random
import re
import shutil

import pytest

from tests.agent.jobs.checkpoints.saving import (
    await_safe,
    command,
    files,
    finish,
    folder_of,
    go_on,
    saves,
    starts,
    steps_in,
    with_saver,
)
from tests.cluster import wait_until


@pytest.fixture
def world(local_world):
    return with_saver(local_world)


@pytest.mark.parametrize(
    ("style", "event"),
    [
        ("single", "0:3:0:tear"),
        ("overwritten", "0:3:1:late"),
        *(
            pytest.param(style, event, marks=pytest.mark.slow)
            for style, event in [
                ("overwritten", "0:3:1:tear"),
                ("overwritten", "0:3:0:late"),
                ("folders", "0:3:1:late"),
                ("folders", "0:3:0:tear"),
                ("renamed", "0:3:1:tear"),
            ]
        ),
    ],
)
def test_an_interrupted_save_is_set_aside_and_all_resume_from_the_one_before(world, style, event):
    job = world.detach(*command(style, 4, "0:2:0:pause", event, options=["--restarts", "1"]))
    await_safe(world, job, 2)
    go_on(world, job, 2)
    log = finish(world, job)

    assert starts(log, 1) == [2, 2]
    assert "moved what is not part of the last whole save" in log
    aside = [steps_in(files(world, node, folder=".spin/aside")).values() for node in world.nodes]
    assert 3 in {*aside[0], *aside[1]}
    first, second = (files(world, node, job) for node in world.nodes)
    assert first == second
    assert set(steps_in(first).values()) == ({4} if style in ("single", "overwritten") else {3, 4})
    assert list(steps_in(first).values()).count(4) == (1 if style == "single" else 2)
    assert saves(world, job)["merged"]
    assert not list(folder_of(world, "node0", job).glob(".spin/saves/*/*/data"))


@pytest.mark.parametrize("style", ["single", pytest.param("folders", marks=pytest.mark.slow)])
def test_a_save_that_was_finished_just_before_a_crash_is_used(world, style):
    job = world.detach(*command(style, 4, "0:3:0:crash", options=["--restarts", "1"]))
    assert starts(finish(world, job), 1) == [3, 3]


@pytest.mark.slow
def test_a_first_save_that_lacks_a_shard_is_not_used(world):
    job = world.detach(*command("folders", 2, "0:1:1:late", options=["--restarts", "1"]))
    log = finish(world, job)
    assert starts(log, 1) == [0, 0]
    assert "this attempt starts without one" in log


@pytest.mark.slow
def test_a_wiped_node_gets_the_safe_save_back(world):
    job = world.detach(*command("overwritten", 3, "0:2:0:pause", "0:2:0:crash", options=["--restarts", "1"]))
    await_safe(world, job, 2)
    shutil.rmtree(folder_of(world, "node0", job) / ".spin/saves")
    (folder_of(world, "node0", job) / "ckpt/shard0.pt").write_bytes(b"   9 torn")
    go_on(world, job, 2)
    assert starts(finish(world, job), 1) == [2, 2]


@pytest.mark.slow
def test_a_save_on_term_is_kept_and_the_next_job_resumes_from_it(world):
    job = world.detach(*command("single", 9, "0:1:0:save-on-term"))
    world.await_log(job, "paused after step 1")
    world.spin("stop", job)
    assert [steps_in(files(world, node)) for node in world.nodes] == [{"model.pt": 2}] * 2
    assert starts(world.spin("run", *command("single", 3)).stdout, 0) == [2, 2]


@pytest.mark.slow
def test_a_node_that_missed_a_job_does_not_bring_its_stale_copy_back(world):
    world.spin("run", *command("single", 1))
    world.spin("run", *command("single", 2, nodes=["--nodes", "node1"]))
    assert starts(world.spin("run", *command("single", 3)).stdout, 0) == [2, 2]

    shutil.rmtree(world.workspace("node0") / "ckpt")
    assert starts(world.spin("run", *command("single", 1)).stdout, 0) == [0, 0]


def test_files_of_a_job_without_checkpoints_are_merged_and_conflicts_are_told_once(world):
    script = "mkdir -p ckpt; echo $SPIN_NODE_NAME | tee ckpt/own > ckpt/$SPIN_NODE_NAME.bin; echo same > ckpt/same"
    world.spin("run", "--all", "--push", "--", "sh", "-c", script)
    log = world.spin("run", "--all", "--checkpoints", "ckpt", "--", "sh", "-c", f"cat ckpt/*.bin; {script}").stdout

    assert log.count("nodes wrote different content to ckpt/own; each keeps its own") == 1
    assert len(re.findall(r"node\d$", log, re.MULTILINE)) == 4
    for node in world.nodes:
        expected = {"node0.bin": b"node0\n", "node1.bin": b"node1\n", "same": b"same\n", "own": f"{node}\n".encode()}
        assert files(world, node) == expected


@pytest.mark.slow
def test_an_attempts_first_save_is_not_mixed_with_the_one_that_it_began_with(world):
    job = world.detach(*command("pair", 4, "0:2:0:crash", "1:3:0:between", options=["--restarts", "2"]))
    log = finish(world, job)
    assert starts(log, 1) == starts(log, 2) == [2, 2]


@pytest.mark.slow
def test_old_saves_that_rank_0_deletes_leave_the_other_disks_while_the_job_runs(world):
    job = world.detach(*command("folders", 5, *(f"0:{step}:0:pause" for step in (3, 4))))
    await_safe(world, job, 3)
    assert "step-1/shard1.pt" in files(world, "node1")  # its own script might still want to delete it
    go_on(world, job, 3)
    await_safe(world, job, 4)
    wait_until(lambda: not (world.workspace("node1") / "ckpt/step-1").exists(), "the old shard to go")
    assert sorted(steps_in(files(world, "node1")).values()) == [2, 3, 4]
    go_on(world, job, 4)
    finish(world, job)
    assert sorted(steps_in(files(world, "node1")).values()) == [4, 4, 5, 5]


@pytest.mark.slow
def test_an_old_copy_that_came_by_hand_gives_way_to_the_newer_save(world):
    world.spin("push")
    for node, step, age in (("node0", 2, 0), ("node1", 1, 3600)):
        (path := world.workspace(node) / "ckpt/model.pt").parent.mkdir()
        path.write_bytes(b"%4d" % step + random.Random(f"{step} 0").randbytes(100_000 - 4))
        os.utime(path, (path.stat().st_mtime - age,) * 2)
    assert starts(world.spin("run", *command("single", 2)).stdout, 0) == [2, 2]
    assert list(steps_in(files(world, "node1", folder=".spin/aside")).values()) == [1]


@pytest.mark.slow
def test_a_conflict_ends_when_only_one_node_goes_on_writing(world):
    def run(script):
        return world.spin("run", "--all", "--push", "--checkpoints", "ckpt", "--", "sh", "-c", script).stdout

    assert "each keeps its own" in run("mkdir ckpt; echo $SPIN_NODE_NAME > ckpt/model")
    run("[ $SPIN_NODE_RANK = 1 ] || for step in 1 2; do printf $step > ckpt/model; done")
    assert files(world, "node0") == files(world, "node1") == {"model": b"2"}


@pytest.mark.slow
def test_a_declared_path_may_be_a_link_to_the_newest_save(world):
    def run(paths, script, **options):
        flags = [word for path in paths for word in ("--checkpoints", path)]
        return world.spin("run", "--all", "--push", *flags, "--", "sh", "-c", script, **options)

    save = "[ $SPIN_NODE_RANK = 1 ] || (mkdir -p ckpt/{0}; echo step {0} > ckpt/{0}/a; ln -sfn $PWD/ckpt/{0} latest)"
    run(["ckpt", "latest"], save.format(1))
    assert run(["ckpt", "latest"], f"cat latest/a; {save.format(2)}").stdout.count("step 1") == 2
    assert (world.workspace("node1") / "latest").resolve() == world.workspace("node1") / "ckpt/2"
    refused = run(["latest"], "true", code=None)
    assert refused.returncode and "latest is only a link" in refused.stderr


def test_a_job_with_the_default_paths_runs_beside_the_one_that_keeps_them(world):
    world.configure(checkpoints=["ckpt"])
    job = world.detach(*command("single", 3, "0:2:0:pause"))
    await_safe(world, job, 2)
    beside = world.spin("run", "--all", "--", "echo", "evaluated").stdout
    assert beside.count("evaluated") == 2 and beside.count("another running job keeps the same") == 1
    assert "same checkpoint paths" in world.spin("run", "--checkpoints", "ckpt", "--", "true", code=125).stderr
    go_on(world, job, 2)
    finish(world, job)
    assert [set(steps_in(files(world, node)).values()) for node in world.nodes] == [{3}, {3}]
