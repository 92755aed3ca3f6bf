"""The end of a worker's stderr, where that bypasses the job's log. It is read only to explain a failure."""

from __future__ import annotations

import contextlib
import os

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
        self._data = bytearray()
        self._reader = in_background(self._drain, descriptor)

    def read(self) -> bytes:
        self._reader.join(0.01)  # it ends with the worker, unless a child of that still has the pipe
        return _whole_lines(bytes(self._data))

    def _drain(self, descriptor: int) -> None:
        while data := terminal.read(descriptor):
            self._data += data
            del self._data[:-_KEPT]
        os.close(descriptor)


def _whole_lines(data: bytes) -> bytes:
    """A line that was cut may begin in the middle of a secret, which could then not be masked."""
    return data.partition(b"\n")[2] if len(data) >= _KEPT else data
