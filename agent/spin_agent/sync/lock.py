"""A lock that works on NFS and expires.

It is a symbolic link, whose creation is atomic on every file system, and whose target names the holder. The holder
keeps touching it. A waiter breaks it when the holder is seen to be dead, or was this node before it restarted, or when
the link has not changed for a while by the waiter's own clock.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from typing import Iterator, TypedDict

from spin_agent.shared.errors import AgentError
from spin_agent.shared.rpc import in_background
from spin_agent.system import processes

EXPIRY = 30.0
this_node = ""  # an agent serves one node, and names it here
_first_seen: dict[str, tuple[object, float]] = {}
_mine: set[str] = set()  # the nonces of the locks that this process holds or waits for


class Holder(TypedDict):
    """A lock's target."""

    purpose: str
    token: str  # of a transfer
    node: str  # an earlier release's lock may lack this and `host`
    host: str
    nonce: str
    boot: str
    pid: int
    birth: str | None


class Held(AgentError):
    __slots__ = ("holder",)  # keeps it out of vars(), which is what crosses the wire

    def __init__(self, holder: Holder) -> None:
        super().__init__(f"the workspace is busy with {holder['purpose']}", "Try again when that has ended.", "busy")
        self.holder = holder


@contextlib.contextmanager
def locked(path: str, purpose: str, wait: float, token: str = "", node: str = "") -> Iterator[None]:
    """Hold the lock. Raises Held after `wait` seconds, and at once if another node holds it with the same token."""
    pid, nonce, node = os.getpid(), os.urandom(4).hex(), node or this_node
    host, boot, birth = os.uname().nodename, _pid_space(), processes.birth(pid)
    me = Holder(purpose=purpose, token=token, node=node, host=host, nonce=nonce, boot=boot, pid=pid, birth=birth)
    target = json.dumps(me)
    deadline = time.monotonic() + wait
    released = threading.Event()
    _mine.add(nonce)
    try:
        while holder := _try(path, target, node):
            if time.monotonic() >= deadline or (token and holder["token"] == token and holder["node"] != node):
                raise Held(holder)
            time.sleep(0.02)
        in_background(_keep_fresh, path, released)
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):  # then it is stale, for this process at once
            _remove_if(path, target)
        _mine.discard(nonce)


def is_held(path: str) -> bool:
    """This also starts the time after which the lock expires if its holder does not touch it."""
    with contextlib.suppress(FileNotFoundError):
        return _live_holder(path, os.readlink(path), this_node) is not None
    return False


def _try(path: str, target: str, node: str) -> Holder | None:
    """Take the lock, or return its holder."""
    while True:
        with contextlib.suppress(FileExistsError):
            os.symlink(target, path)
            return None
        with contextlib.suppress(FileNotFoundError):
            current = os.readlink(path)
            if current == target:  # NFS can report failure for a request that it carried out
                return None
            if holder := _live_holder(path, current, node):
                return holder
            _remove_if(path, current)


def _live_holder(path: str, target: str, node: str) -> Holder | None:
    try:
        holder: Holder = json.loads(target)
    except ValueError:  # a power cut tore the link
        return None
    return None if _is_stale(path, holder, node) else holder


def _is_stale(path: str, holder: Holder, node: str) -> bool:
    if holder["boot"] == _pid_space():
        is_forgotten = holder["pid"] == os.getpid() and holder["nonce"] not in _mine
        return is_forgotten or processes.birth(holder["pid"]) != holder["birth"]
    touched = os.lstat(path).st_mtime_ns
    # Each sign of an earlier boot could mislead alone: sets reuse node names, clones share host names, clocks differ.
    same_node, same_host = bool(node) and holder.get("node") == node, holder.get("host") == os.uname().nodename
    if (same_node and same_host) or ((same_node or same_host) and touched / 1e9 < _boot_time()):
        return True
    stamp = (holder["nonce"], touched)
    if _first_seen.get(path, (None, 0))[0] != stamp:
        _first_seen[path] = (stamp, time.monotonic())
    return time.monotonic() - _first_seen[path][1] > EXPIRY


def _boot_time() -> float:
    """When this machine or container started, or 0 if the system does not tell."""
    if sys.platform != "linux":
        return 0.0
    first_process = int(processes.birth(1) or 0) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + first_process


def _pid_space() -> str:
    """Equal for two processes only if they see each other's pids. Containers that start together share a boot id."""
    with contextlib.suppress(OSError):
        return f"{processes.boot_id()}/{os.readlink('/proc/self/ns/pid')}"
    return processes.boot_id()


def _remove_if(path: str, target: str) -> None:
    # Two waiters can break a stale lock together, and one may then remove the other's new one. At worst both stage,
    # and the second to apply finds that the manifest it planned against is gone.
    with contextlib.suppress(FileNotFoundError):
        if os.readlink(path) == target:
            os.unlink(path)


def _keep_fresh(path: str, released: threading.Event) -> None:
    while not released.wait(EXPIRY / 6):
        with contextlib.suppress(OSError):
            os.utime(path, follow_symlinks=False)
