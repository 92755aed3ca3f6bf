"""Giving a rank's output a pipe of its own, so that its lines never mix with another rank's.

The descriptors themselves are replaced, which also covers C code and child processes. Files, terminals and the user's
own pipes are left alone, except for `| tee`, through which the supervisor relays.
"""

from __future__ import annotations

import _socket
import os
import stat
import sys

from . import hook

_TIMEOUT = 2.0
_split_for: int | None = None  # the rank


def start() -> None:
    global _split_for
    _split_for = None
    hook.when_grouped(_split)  # the rank may change then
    if not hook.is_alone():  # it may yet turn out to be a launcher, so it stays in the shared stream
        _split()


def own_pipe(descriptor: int, rank: int) -> tuple[int, int] | None:
    """Ask the supervisor for a pipe that leads where the descriptor does, but counts as the rank's.

    Returns the end to write to, and a read end to keep open, against SIGPIPE if the supervisor dies.
    """
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return None
    ours, theirs = _socket.socketpair()
    try:
        hook.send("output", {"rank": rank}, [theirs.fileno(), descriptor])
        theirs.close()
        ours.settimeout(_TIMEOUT)
        numbers = b"".join(data for _, _, data in ours.recvmsg(1, _socket.CMSG_SPACE(8))[1])
    except OSError:
        return None
    finally:
        ours.close()
        theirs.close()
    if len(numbers) != 8:
        return None
    writing, spare = memoryview(numbers).cast("i")
    os.set_inheritable(writing, False)
    os.set_inheritable(spare, False)
    return writing, spare


def _split() -> None:
    global _split_for
    rank = hook.rank()
    if rank is None or rank == _split_for:
        return
    _split_for = rank
    for file in (sys.__stdout__, sys.__stderr__):
        if file and not file.closed:
            file.flush()
    # If both lead to one place, they get one pipe, which keeps their order.
    for descriptors in [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]:
        if pipe := own_pipe(descriptors[0], rank):
            for descriptor in descriptors:
                os.dup2(pipe[0], descriptor)
            os.close(pipe[0])
