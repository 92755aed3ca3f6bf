"""The job's processes, as far as they bear on its files: what they hold open, and whether one has died.

They are the supervisor's descendants, since it adopts orphans, and the warm workers that those stand in for. The
watcher asks in the middle of a save, when it must be quick, so a process that is not the job's is looked at only once.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import NamedTuple

_EXITING = 0x4  # PF_EXITING, which the kernel sets before it closes a process's files
_OFTEN, _RARELY = 0.25, 10.0  # seconds between listings, while the job is writing and while it is not
_HAS_PROC = os.path.exists("/proc/self/fdinfo")


class _Status(NamedTuple):
    parent: int
    is_exiting: bool
    is_dead: bool  # it has closed its files


class Writers:
    def __init__(self) -> None:
        self._others: set[int] = set()
        self._trainers: set[int] = set()
        self._began = self._listed_at = time.monotonic()
        if _HAS_PROC:
            self._list()

    def open_files(self) -> dict[str, bool] | None:
        """The files that are open for writing, and whether for appending. None if the system does not tell."""
        if not _HAS_PROC:
            return None
        found = {}
        for pid in self._list():
            with contextlib.suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError, IndexError):
                        path = os.readlink(f"/proc/{pid}/fd/{number}")
                        if path.startswith("/") and not path.startswith("/dev/nvidia"):
                            flags = int(_read(pid, f"fdinfo/{number}").partition(b"flags:")[2][:16].split()[0], 8)
                            if flags & (os.O_WRONLY | os.O_RDWR):
                                found[path] = bool(flags & os.O_APPEND)
        return found

    def has_lost_one(self, is_writing: bool) -> bool:
        """Whether a training process is dying, or has died since the last call. Death closes files as `close` does."""
        if not _HAS_PROC:
            return False
        statuses = {pid: _status(pid) for pid in self._trainers}
        self._trainers = {pid for pid, status in statuses.items() if status and not status.is_dead}
        pause = min(self._listed_at - self._began, _OFTEN if is_writing else _RARELY)  # most processes start early
        if time.monotonic() >= self._listed_at + pause:
            self._list()
        return not self._trainers or any(status is None or status.is_exiting for status in statuses.values())

    def _list(self) -> list[int]:
        """Return the job's processes. Note the command, each rank, and each Python that is not another's helper."""
        me, self._listed_at = os.getpid(), time.monotonic()
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        statuses = {pid: status for pid in pids - self._others if (status := _status(pid))}
        own = _descendants({me}, statuses)
        # A reaper's child may be a warm worker that has yet to show whose it is, so it is looked at again.
        forks = {pid: _fork_of(pid) for pid in statuses.keys() - own if _is_reaper(statuses[pid].parent)}
        warm = {pid for pid, named in forks.items() if named and named[0] in own}
        own += [*warm, *_descendants(warm, statuses)]
        self._trainers.update(pid for pid in warm if forks[pid][-1] == pid and not statuses[pid].is_dead)
        self._others = pids.difference(own, forks)
        for pid in own:
            parent = statuses[pid].parent
            is_first_python = _is_python(pid) and not _is_python(parent)
            if not statuses[pid].is_dead and (parent == me or is_first_python or _rank(pid) != _rank(parent)):
                self._trainers.add(pid)
        return own


def _descendants(generation: set[int], statuses: dict[int, _Status]) -> list[int]:
    found: list[int] = []
    while generation := {pid for pid, status in statuses.items() if status.parent in generation}:
        found += generation
    return found


def _is_reaper(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _read(pid, "cmdline").startswith(b"spin-reaper\0")
    return False


def _fork_of(pid: int) -> list[int]:
    """The pids of its stand-in, reaper and worker (see worker/warm). Empty if it shows none."""
    return [int(word) for word in _variable(pid, b"SPIN_FORKED").split() if word.isdigit()]


def _status(pid: int) -> _Status | None:
    with contextlib.suppress(OSError, IndexError):
        fields = _read(pid, "stat").rpartition(b")")[2].split()
        return _Status(int(fields[1]), bool(int(fields[6]) & _EXITING), fields[0] in b"ZX" and int(fields[17]) <= 1)
    return None


def _is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return False


def _rank(pid: int) -> bytes:
    return _variable(pid, b"LOCAL_RANK")


def _variable(pid: int, name: bytes) -> bytes:
    with contextlib.suppress(OSError):
        return (b"\0" + _read(pid, "environ")).partition(b"\0%s=" % name)[2].partition(b"\0")[0]
    return b""


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
