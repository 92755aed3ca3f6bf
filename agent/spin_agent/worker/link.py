"""A worker's connection to its supervisor.

A message is a 4-byte length and then (kind, fields) in marshal's format, because json is slow to import. Descriptors
travel with its first byte. The supervisor never answers, so a worker never waits for it to act.
"""

from __future__ import annotations

import _socket
import _thread
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

FOLDER = "SPIN_WORKERS"  # the variable that names the attempt's private folder
SOCKET = "socket"
LENGTH_SIZE = 4
LONGEST = 4 << 20
_MARSHAL_VERSION = 4  # the job's Python and the agent's may differ
_TIMEOUT = 2.0
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


class Link:
    def __init__(self, folder: str) -> None:
        sock = _socket.socket(_socket.AF_UNIX)
        try:
            sock.settimeout(_TIMEOUT)
            name = f"{folder}/{os.getpid()}.link"  # by which system/traits.py tells it from the program's own sockets
            sock.bind(name)
            os.unlink(name)
            sock.connect(f"{folder}/{SOCKET}")
            self._descriptor = sock.detach()  # a socket object that is left open causes a ResourceWarning at exit
        finally:
            sock.close()
        self._file = os.fstat(self._descriptor)
        self._lock = _thread.allocate_lock()

    def send(self, kind: str, fields: dict[str, Any], descriptors: Sequence[int] = ()) -> bool:
        try:
            body = marshal.dumps((kind, fields), _MARSHAL_VERSION)
        except ValueError:
            return False
        if len(body) > LONGEST or not self._lock.acquire(timeout=_TIMEOUT):
            return False
        try:
            return self._is_open() and self._write(len(body).to_bytes(LENGTH_SIZE, "big") + body, descriptors)
        except OSError:
            return False
        finally:
            self._lock.release()

    def close(self) -> None:
        if self._is_open():
            os.close(self._descriptor)

    def _is_open(self) -> bool:
        """A program that closes all its descriptors may have opened a file of its own with our number."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._file)
        except OSError:
            return False

    def _write(self, data: bytes, descriptors: Sequence[int]) -> bool:
        numbers = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if numbers else []
        sock, sent = _socket.socket(fileno=self._descriptor), 0
        try:
            sock.settimeout(_TIMEOUT)
            while sent < len(data):
                sent += sock.sendmsg([memoryview(data)[sent:]], [] if sent else rights, _NO_SIGPIPE)
            return True
        finally:
            try:
                if 0 < sent < len(data):  # whatever followed half a message would be misread
                    sock.shutdown(_socket.SHUT_WR)
            finally:
                sock.detach()
