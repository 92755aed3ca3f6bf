"""Messages among stand-ins, parents and the pool: a length and then a value, in marshal's quick format.

messages.py declares them.
"""

from __future__ import annotations

import _socket
import marshal
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any, Sequence

POOL = "SPIN_WARM"  # the variable that names the pool's socket
SECRETS = "SPIN_SECRETS"  # the names of the job's secrets
FORKED = "SPIN_FORKED"  # only in /proc: the pids of a stand-in, its reaper and its worker
MOST_DESCRIPTORS = 200
_MARSHAL_VERSION = 4  # the job's Python and the agent's may differ


def connect(path: str, timeout: float) -> _socket.socket:
    sock = _socket.socket(_socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def ask(path: str, timeout: float, op: str, **arguments: object) -> Any:
    """Call the pool's method `op`."""
    sock = connect(path, timeout)
    try:
        send(sock, (op, arguments))
        return receive(sock)
    finally:
        sock.close()


def send(sock: _socket.socket, message: Any) -> None:
    body = marshal.dumps(message, _MARSHAL_VERSION)
    sock.sendall(len(body).to_bytes(4, "big") + body, _socket.MSG_NOSIGNAL)


def receive(sock: _socket.socket) -> Any:
    return marshal.loads(_read(sock, int.from_bytes(_read(sock, 4), "big")))


def send_descriptors(sock: _socket.socket, descriptors: Sequence[int]) -> None:
    numbers = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    sock.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)], _socket.MSG_NOSIGNAL)


def receive_descriptors(sock: _socket.socket) -> list[int]:
    _, rights, _, _ = sock.recvmsg(1, _socket.CMSG_SPACE(4 * MOST_DESCRIPTORS))
    if not rights:
        raise ConnectionResetError("the other end has gone")
    return list(memoryview(rights[0][2]).cast("i"))


def _read(sock: _socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := sock.recv(size - len(data))):
            raise ConnectionResetError("the other end has gone")
        data += piece
    return data
