"""A lock that works on NFS and expires.

It is a symbolic link, whose creation is atomic on every file system, and whose target names the holder. The holder
keeps touching it. A waiter breaks it when the holder is seen to be dead, or when the link has not changed for a while
by the waiter's own clock.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any, Iterator

from .. import processes
from ..channel import in_background
from ..refusal import Refusal

EXPIRY = 30.0
_first_seen: dict[str, tuple[object, float]] = {}


class Held(Refusal):
    __slots__ = ("holder",)  # keeps it out of vars(), which is what crosses the wire

    def __init__(self, holder: dict[str, Any]) -> None:
        super().__init__(f"the workspace is busy with {holder['purpose']}", "Try again when that has ended.", "busy")
        self.holder = holder


@contextlib.contextmanager
def locked(path: str, purpose: str, wait: float, token: str = "", node: str = "") -> Iterator[None]:
    """Hold the lock. Raises Held after `wait` seconds, and at once if another node holds it with the same token."""
    pid = os.getpid()
    me = {"purpose": purpose, "token": token, "node": node, "nonce": os.urandom(4).hex()}
    target = json.dumps({**me, "boot": _pid_space(), "pid": pid, "birth": processes.birth(pid)})
    deadline = time.monotonic() + wait
    while holder := _try(path, target):
        if time.monotonic() >= deadline or (token and holder["token"] == token and holder["node"] != node):
            raise Held(holder)
        time.sleep(0.02)
    released = threading.Event()
    in_background(_keep_fresh, path, released)
    try:
        yield
    finally:
        released.set()
        _remove_if(path, target)


def observe(path: str) -> None:
    """Start the clock on a lock that will be wanted next, so that a dead holder's two locks expire together."""
    with contextlib.suppress(OSError):
        _is_stale(path, json.loads(os.readlink(path)))


def _try(path: str, target: str) -> dict[str, Any] | None:
    """Take the lock, or return its holder."""
    while True:
        with contextlib.suppress(FileExistsError):
            os.symlink(target, path)
            return None
        with contextlib.suppress(FileNotFoundError):
            current = os.readlink(path)
            if current == target:  # NFS can report failure for a request that it carried out
                return None
            holder: dict[str, Any] = json.loads(current)
            if not _is_stale(path, holder):
                return holder
            _remove_if(path, current)


def _is_stale(path: str, holder: dict[str, Any]) -> bool:
    if holder["boot"] == _pid_space():
        return bool(processes.birth(holder["pid"]) != holder["birth"])
    stamp = (holder["nonce"], os.lstat(path).st_mtime_ns)
    if _first_seen.get(path, (None, 0))[0] != stamp:
        _first_seen[path] = (stamp, time.monotonic())
    return time.monotonic() - _first_seen[path][1] > EXPIRY


def _pid_space() -> str:
    """Equal for two processes only if they see each other's pids. Containers that start together share a boot id."""
    with contextlib.suppress(OSError):
        return f"{processes.boot_id()}/{os.readlink('/proc/self/ns/pid')}"
    return processes.boot_id()


def _remove_if(path: str, target: str) -> None:
    # Two waiters can break a stale lock together, and one may then remove the other's new one. At worst both stage,
    # and the second to apply finds that the manifest it planned against is gone.
    with contextlib.suppress(OSError):
        if os.readlink(path) == target:
            os.unlink(path)


def _keep_fresh(path: str, released: threading.Event) -> None:
    while not released.wait(EXPIRY / 6):
        with contextlib.suppress(OSError):
            os.utime(path, follow_symlinks=False)
