"""`--checkpoints` with real supervisors, and a script that checks what it is given."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from spin_agent.shared.saves import newest
from tests.cluster import wait_until

SAVER = Path(__file__).with_name("saver.py")


@pytest.fixture
def world(local_world):
    return with_saver(local_world)


def with_saver(world):
    world.write({"saver.py": SAVER.read_text()})
    return world


def command(style, steps, *events, options=(), nodes=("--all",)):
    return [
        *nodes,
        "--push",
        "--checkpoints",
        "ckpt",
        *options,
        "--",
        sys.executable,
        "saver.py",
        style,
        str(steps),
        *events,
    ]


def folder_of(world, node, job=None):
    own = world.workspace(node) / ".spin/jobs" / str(job)
    return own if own.exists() else world.workspace(node)


def files(world, node, job=None, folder="ckpt"):
    top = folder_of(world, node, job) / folder
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def steps_in(found):
    return {path: int(data[:4]) for path, data in found.items()}


def starts(log, attempt):
    return sorted(map(int, re.findall(rf"attempt {attempt}, rank \d: starts after step (\d+)", log)))


def saves(world, job):
    states = (path for node in world.nodes for path in world.home(node).parent.parent.rglob(f"jobs/{job}/state.json"))
    return newest(json.loads(path.read_text())["saves"] for path in set(states)) or {}


def await_safe(world, job, step):
    """Wait until the save after which the script has paused is safe."""
    world.await_log(job, f"paused after step {step}")
    written = max(path.stat().st_mtime for path in folder_of(world, "node0", job).glob("ckpt/**/*.pt"))

    def is_safe():
        found = saves(world, job)
        return found.get("copies") == 2 and found["time"] >= written

    wait_until(is_safe, "the save to be safe")


def go_on(world, job, step):
    for node in world.nodes:
        (folder_of(world, node, job) / f"go-{step}").touch()


def finish(world, job):
    world.spin("wait", job)
    return world.spin("logs", job).stdout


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
    assert not list(folder_of(world, "node0", job).glob(".spin/saves/*/*/chunks/*"))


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
