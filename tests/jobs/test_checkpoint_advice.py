"""What the controller says about checkpoints: which paths it refuses, and when it suggests --checkpoints."""

import sys

import pytest

from spin.errors import UsageError
from spin.jobs import checkpoint_paths
from spin.jobs.missing_files import suspects
from spin.syncset import SyncSet
from tests.sync.files import put

RESUMING = """
import os
if os.environ["SPIN_ATTEMPT"] == "0":
    if os.environ["SPIN_NODE_RANK"] == "0":
        os.makedirs("out/step 3")
        open("out/step 3/model.pt", "w").close()
        raise SystemExit(1)
else:
    open(os.path.abspath("out/step 3/model.pt"))
"""


@pytest.fixture
def context(tmp_path):
    (tmp_path / "spin.yaml").write_text(
        "shared: [data, runs/cache, scratch]\nsets: {here: {nodes: [a], transport: local}}"
    )
    with SyncSet.load("here", tmp_path) as syncset:
        yield syncset._context


def accepted(context, *typed):
    return checkpoint_paths.checked(context, checkpoint_paths.locate(context, typed))


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("/scratch/ckpt", "outside the project.*under `shared:`"),
        ("../ckpt", "outside the project"),
        ("~/ckpt", "outside the project"),
        (".", "the whole project"),
        (".spin/jobs", "Spin's own folder"),
        ("", "cannot name checkpoints"),
        ("ckpt/*.pt", "is a pattern"),
        ("runs", "holds the `shared` path runs/cache"),
        ("away/ckpt", "leads out of the project"),
    ],
)
def test_paths_that_cannot_be_kept_are_refused(context, typed, complaint):
    (context.project.root / "away").symlink_to("/scratch")
    with pytest.raises(UsageError, match=complaint):
        accepted(context, typed)


def test_a_shared_link_may_lead_anywhere_and_nested_paths_count_once(context):
    (context.project.root / "scratch").symlink_to("/scratch")
    assert accepted(context, "scratch/me", "ckpt/best", "./ckpt/", "last.pt") == ["scratch/me", "ckpt", "last.pt"]


def test_a_save_that_would_be_pushed_is_named(context, caplog):
    put(context.project.root, {".spinignore": b"*.bin\n", "ckpt/.gitkeep": b"", "ckpt/ignored.bin": b""})
    checkpoint_paths.warn_of_pushed_files(context, ["ckpt", "absent"])
    assert not caplog.text
    put(context.project.root, {"ckpt/old.pt": b""})
    checkpoint_paths.warn_of_pushed_files(context, ["ckpt", "absent"])
    assert "ckpt/old.pt is among the checkpoints, and is also pushed" in caplog.text


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("ValueError: Can't find a valid checkpoint at ckpt/checkpoint-3", "ckpt/checkpoint-3"),
        ("ValueError: No valid checkpoint found in output directory (ckpt)", "ckpt"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'my ckpt/__1_0.distcp'", "my ckpt/__1_0.distcp"),
        ("FileNotFoundError: Checkpoint file not found: /srv/spin/p/last.ckpt", "/srv/spin/p/last.ckpt"),
        ("cat: model.pt: No such file or directory", "model.pt"),
    ],
)
def test_the_missing_path_is_found_in_each_wording(line, path):
    assert path in suspects([line])
    assert suspects([f"RuntimeError: shapes differ in {path}"]) == []


def test_a_restart_that_lacks_another_nodes_file_is_told_of_checkpoints(local_world):
    world = local_world
    world.write({"train.py": RESUMING})
    said = world.spin("run", "--all", "--push", "--restarts", "1", "--", sys.executable, "train.py", code=1).stderr
    advice = "out/step 3/model.pt is on node0, but not on node1. With `--checkpoints out`"
    assert f"next step: {advice}" in said
    (job,) = world.json("jobs")["jobs"]
    assert world.json("jobs", job["id"])["cause"]["next_step"].startswith(advice)
    assert "--checkpoints" not in world.spin("run", "--all", "--", "cat", "out/nowhere", code=1).stderr
