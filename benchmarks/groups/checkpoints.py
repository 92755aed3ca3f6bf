"""What it costs to keep checkpoints safe without a shared disk."""

import contextlib
import filecmp
import json
import shlex
import shutil
import time

from tests.cluster import wait_until

from .. import trees, usage
from ..lab import PROGRAMS, Lab
from ..registry import benchmark
from ..rows import MB, Row, at_most, ratio_at_most
from ..sampling import check, interleave
from .supervision import busiest_share

MEGABYTES = 2000
FILES = 10_000


@benchmark("safe", repeats=2)
def safe(settings):
    """From the end of a 2 GB save until it is safe, beside rsync between the same two nodes."""
    large = max(MEGABYTES // settings.shrink, 10)
    with Lab.open(2, on_disk=True) as lab:
        shutil.copy(PROGRAMS / "save_on_request.py", lab.project)
        with running(lab, "python", "save_on_request.py") as job:
            time_until_safe(lab, job, 1)  # a job's first save is held back for some seconds, whatever its size
            (small,) = interleave(settings.repeats, lambda: time_until_safe(lab, job, large // 10))
            ours, theirs = interleave(
                settings.repeats, lambda: time_until_safe(lab, job, large), lambda: time_rsync(lab)
            )
            memory = usage.peak_resident_megabytes(usage.supervisors(lab))
        check(is_same(lab, lab.workspace(lab.nodes[1]) / "ckpt/model.pt"), "the second node did not get the last save")
    work = f"a save of {large:,} MB, from its end until it is safe, on disk, 2 nodes"
    yield Row(work, "s", ours, "rsync -a over ssh, then sync", [synced for _, synced in theirs])
    yield Row(work, "s", ours, "rsync -a over ssh", [copied for copied, _ in theirs], ratio_at_most(1.3))
    yield Row(work, "s", ours, "a tenth of the size", small, ratio_at_most(10))
    yield Row(f"{work}: a supervisor's peak memory", "MB", [memory], target=at_most(150))


@benchmark("watch", repeats=1)
def watch(settings):
    """A supervisor's CPU while it watches 10,000 files that do not change."""
    count = max(FILES // settings.shrink, 10)
    with Lab.open(2) as lab:
        for number in range(count):
            path = lab.workspace(lab.nodes[0]) / f"ckpt/step-{number // 100}/{number}.bin"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(number))
        with running(lab, "sleep", "infinity") as job:
            wait_until(lambda: saves(lab, job).get("files") == count, "the files to be safe", 120)
            trees.settle()
            supervisors = usage.supervisors(lab)
            (shares,) = interleave(settings.repeats, lambda: busiest_share(supervisors))
    yield Row(f"a supervisor that watches {count:,} unchanged files: CPU", "% of a core", shares, target=at_most(1))


@contextlib.contextmanager
def running(lab, *command):
    job = lab.detach("--push", "--all", "--checkpoints", "ckpt", "--", *command)
    try:
        yield job
    finally:
        lab.spin("stop", job)
        lab.spin("wait", job, code=None)


def saves(lab, job):
    """Read from the first node's disk, since asking through spinctl would compete for the cores."""
    node = lab.nodes[0]
    return (
        json.loads((lab.home(node) / f".local/state/spin/nodes/{node}/jobs/{job}/state.json").read_text())["saves"]
        or {}
    )


def time_until_safe(lab, job, megabytes):
    workspace, before = lab.workspace(lab.nodes[0]), saves(lab, job).get("number", 0)
    wait_until((workspace / "requests").exists, "the script to start")
    (workspace / "requests").write_text(str(megabytes))

    def is_safe():
        found = saves(lab, job)
        return found.get("copies") == 2 and found["number"] > before and found["bytes"] == megabytes * MB

    wait_until(is_safe, "the save to be safe", 300)
    return time.time() - (workspace / "ckpt/model.pt").stat().st_mtime


def time_rsync(lab):
    """Seconds until rsync has copied the save to the second node, and until that has it on disk, as Spin does."""
    source, target = lab.nodes
    identity = shutil.copy(lab.cluster.credentials.identity, lab.home(source) / "identity")
    ssh = ["ssh", "-i", str(identity), "-p", str(lab.cluster.port(target)), "-oStrictHostKeyChecking=accept-new"]
    save, copy = lab.workspace(source) / "ckpt/model.pt", lab.home(target) / "model.pt"
    began = time.monotonic()
    lab.cluster.run_on(
        source, shlex.join(["rsync", "-ae", shlex.join(ssh), str(save), f"{lab.cluster.address(target)}:"])
    )
    copied = time.monotonic()
    lab.cluster.run_on(target, shlex.join(["sync", str(copy)]))
    synced = time.monotonic()
    check(is_same(lab, copy), "rsync did not copy the save")
    copy.unlink()
    return copied - began, synced - began


def is_same(lab, copy):
    return filecmp.cmp(lab.workspace(lab.nodes[0]) / "ckpt/model.pt", copy, shallow=False)
