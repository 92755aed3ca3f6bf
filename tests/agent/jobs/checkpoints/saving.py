"""Running saver.py as a job, and looking at the nodes' disks."""

import json
import re
import sys
from pathlib import Path

from spin_agent.shared.saves import newest
from tests.cluster import wait_until

SAVER = Path(__file__).with_name("saver.py")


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
    written = max(path.stat().st_mtime_ns / 1e9 for path in folder_of(world, "node0", job).glob("ckpt/**/*.pt"))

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
