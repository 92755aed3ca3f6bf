"""Asking a job's Python workers for their stacks, with the help of worker/sitecustomize.py."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import threading
import time
from typing import Sequence, Tuple

from spin_agent.shared.jobs import Stack
from spin_agent.shared.paths import AGENT_ROOT
from spin_agent.system import processes
from spin_agent.system.processes import Process

VARIABLE = "SPIN_STACKS"
HOOK_FOLDER = os.path.join(AGENT_ROOT, "spin_agent", "worker")
LIBRARY = re.compile(r".*/((site|dist)-packages|lib/python[0-9.]+)/")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_TIMEOUT = 1.0
_one_at_a_time = threading.Lock()  # all workers write to the same file

Frame = Tuple[str, int, str]  # path, line, function


def capture(node: str, alive: Sequence[Process], stacks_file: str, folder: str) -> list[Stack]:
    workers = _workers([process for process in alive if _is_hooked(process.pid, stacks_file)])
    return [
        Stack(node=node, rank=rank, pid=pid, frames=[describe(frame, folder) for frame in read(pid, stacks_file)])
        for rank, pid in sorted(workers, key=lambda pair: (pair[0] or 0, pair[1]))
    ]


def read(pid: int, stacks_file: str) -> list[Frame]:
    """A process's stack, innermost first, even if it holds the GIL. Empty if it does not answer."""
    with _one_at_a_time:
        dump = _dump(pid, stacks_file) if _is_hooked(pid, stacks_file) else ""
    return without_hook([(path, int(line), function) for path, line, function in _FRAME.findall(dump)])


def without_hook(stack: Sequence[Frame]) -> list[Frame]:
    """Leave out Spin's own frames: those that start a warm worker, and a debugger's."""
    started = itertools.takewhile(lambda frame: not frame[0].endswith("/spin_agent/worker/warm/worker.py"), stack)
    return [frame for frame in started if "/spin_agent/worker/" not in frame[0]]


def describe(frame: Frame, folder: str) -> str:
    path, line, function = frame
    return f"{shorten(path, folder)}:{line} in {function}"


def shorten(path: str, folder: str) -> str:
    """Shorten a path, so that the same code reads the same on nodes that keep it in different places."""
    return LIBRARY.sub("", path[len(folder) + 1 :] if path.startswith(f"{folder}/") else path)


def _workers(pythons: list[Process]) -> list[tuple[int | None, int]]:
    """Return (rank, pid) for each process that a launcher gave a rank, except data loaders. If none has one, all."""
    ranks = {process.pid: process.variable("RANK") or "" for process in pythons}
    ranked: list[tuple[int | None, int]] = [
        (int(ranks[process.pid]), process.pid)
        for process in pythons
        if ranks[process.pid].isdecimal() and ranks.get(process.parent) != ranks[process.pid]
    ]
    return ranked or [(None, process.pid) for process in pythons]


def _is_hooked(pid: int, stacks_file: str) -> bool:
    """Whether the process still has the stacks file open. If not, the dump could go to a file that reused its fd."""
    if not os.path.isdir("/proc/self"):
        return True
    with contextlib.suppress(OSError):
        for number in sorted(map(int, os.listdir(f"/proc/{pid}/fd")))[:64]:
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{number}") == os.path.realpath(stacks_file):
                    return True
    return False


def _dump(pid: int, stacks_file: str) -> str:
    os.truncate(stacks_file, 0)
    processes.send(pid, signal.SIGURG)
    deadline = time.monotonic() + _TIMEOUT
    text = ""
    while time.monotonic() < deadline:
        time.sleep(0.02)
        with open(stacks_file, errors="replace") as file:
            text, before = file.read(), text
        if text == before and text.endswith("\n"):
            break
    return text
