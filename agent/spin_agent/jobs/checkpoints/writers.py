"""The job's processes, as far as they bear on its files: what they hold open, and whether one has died."""

from __future__ import annotations

import contextlib
import os
import time

from spin_agent.system import processes

_EXITING = 0x4  # PF_EXITING, which the kernel sets before it closes a process's files
_RARELY = 60.0


class Writers:
    def __init__(self, marker: str) -> None:
        self._marker = marker
        self._trainers: dict[int, str | None] = {}  # with their births
        self._began = self._counted_at = time.monotonic()

    def open_files(self) -> dict[str, bool] | None:
        """The files that are open for writing, and whether for appending. None if the system does not tell."""
        if not os.path.exists("/proc/self/fdinfo"):
            return None
        found = {}
        for process in self._count():
            with contextlib.suppress(OSError):
                for number in os.listdir(f"/proc/{process.pid}/fd"):
                    with contextlib.suppress(OSError):
                        path = os.readlink(f"/proc/{process.pid}/fd/{number}")
                        if path.startswith("/") and not path.startswith("/dev/nvidia"):
                            with open(f"/proc/{process.pid}/fdinfo/{number}") as file:
                                flags = int(file.read().partition("flags:")[2].split()[0], 8)
                            if flags & (os.O_WRONLY | os.O_RDWR):
                                found[path] = bool(flags & os.O_APPEND)
        return found

    def has_lost_one(self, is_writing: bool) -> bool:
        """Whether a training process is dying, or has died since the last call. Death closes files as `close` does."""
        dying = [pid for pid in self._trainers if _is_dying(pid)]
        for pid in dying:
            if processes.birth(pid) != self._trainers[pid]:
                del self._trainers[pid]
        # Listing processes is costly, and most start early.
        pause = 1.0 if is_writing else min(self._counted_at - self._began, _RARELY)
        if time.monotonic() >= self._counted_at + pause or not self._trainers:
            self._count()
        return bool(dying)

    def _count(self) -> list[processes.Process]:
        """Note the command, and each Python that is a rank or no other Python's helper. The rest come and go."""
        found = {process.pid: process for process in processes.find(self._marker, os.getpid())}
        self._counted_at = time.monotonic()
        for pid, process in found.items():
            parent = found.get(process.parent)
            is_rank = parent and process.variable("LOCAL_RANK") != parent.variable("LOCAL_RANK")
            if parent is None or is_rank or (_is_python(pid) and not _is_python(parent.pid)):
                self._trainers.setdefault(pid, processes.birth(pid))
        return list(found.values())


def _is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return False


def _is_dying(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _EXITING)
    except (OSError, IndexError):
        return not processes.send(pid, 0)
