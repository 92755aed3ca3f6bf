"""The end of a worker's stderr, where that bypasses the job's log. It is read only to explain a failure."""

from __future__ import annotations

import contextlib
import os
import threading

from spin_agent.jobs.output.rank_pipes import enlarge
from spin_agent.shared.rpc import in_background
from spin_agent.system import terminal

_KEPT = 256 << 10


class FileTail:
    def __init__(self, path: str, start: int) -> None:
        self._path, self._start = path, start

    def read(self) -> bytes:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(max(self._start, os.fstat(file.fileno()).st_size - _KEPT))
            return _whole_lines(file.read(_KEPT))
        return b""


class PipeTail:
    """Stands in for /dev/null."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._data = bytearray()
        self._is_open = True
        self._lock = threading.Lock()
        enlarge(descriptor, _KEPT)  # for what a rank prints as it saves, if the supervisor has died
        in_background(self._drain)

    def read(self) -> bytes:
        self._take()
        return _whole_lines(bytes(self._data))

    def _drain(self) -> None:
        while self._is_open:
            terminal.is_readable(self._descriptor, None)
            self._take()
        os.close(self._descriptor)

    def _take(self) -> None:
        with self._lock:
            if self._is_open and terminal.is_readable(self._descriptor, 0):
                data = terminal.read(self._descriptor)
                self._data += data
                del self._data[:-_KEPT]
                self._is_open = bool(data)


def _whole_lines(data: bytes) -> bytes:
    """A line that was cut may begin in the middle of a secret, which could then not be masked."""
    return data.partition(b"\n")[2] if len(data) >= _KEPT else data
