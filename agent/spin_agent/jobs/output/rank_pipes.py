"""The pipes that bring ranks' output.

They have names, so that the watchdog can read on if the supervisor dies. A worker also holds a read end, so it
never gets SIGPIPE in between, and can still print and save.
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import itertools
import os
import socket
from typing import Iterator

from spin_agent.jobs.output import streams
from spin_agent.jobs.output.log import LogWriter
from spin_agent.system import terminal

_F_SETPIPE_SZ = 1031
_SIZE = 256 << 10  # Linux allows each user 64 MB in all
_SUFFIX = ".pipe"
_numbers = itertools.count()


def enlarge(pipe: int, size: int) -> None:
    """A larger pipe keeps a slow disk from blocking the job."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, _F_SETPIPE_SZ, size)


class RankPipe:
    def __init__(self, folder: str, rank: int) -> None:
        self._path = f"{folder}/{rank:d}.{next(_numbers)}{_SUFFIX}"
        os.mkfifo(self._path, 0o600)
        self.descriptor = _open(self._path)
        enlarge(self.descriptor, _SIZE)

    @contextlib.contextmanager
    def handing_over(self, reply: int) -> Iterator[None]:
        """Send a write end and a read end over a socket, once the block has seen to it that the pipe is read."""
        with contextlib.ExitStack() as stack:
            try:
                writing = os.open(self._path, os.O_WRONLY)
                stack.callback(os.close, writing)
                spare = _open(self._path)
                stack.callback(os.close, spare)
                sock = stack.enter_context(socket.socket(fileno=os.dup(reply)))
                yield
            except Exception:
                self.close()
                raise
            with contextlib.suppress(BrokenPipeError, ConnectionError):  # the worker has died, or stopped waiting
                sock.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [writing, spare]))])

    def close(self) -> None:
        os.close(self.descriptor)
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def read_on(shared_pipe: int, folder: str, shared: LogWriter | None) -> None:
    """Store the rest of a dead supervisor's output, from its pipes in `folder` too. With no writer, discard it."""
    logs: dict[int, LogWriter] = {}
    pipes: dict[int, LogWriter | None] = {}
    with contextlib.suppress(OSError):
        for name in (name for name in os.listdir(folder) if name.endswith(_SUFFIX)):
            rank = int(name.partition(".")[0])
            if shared and rank not in logs:
                logs[rank] = shared.beside(streams.folder_of(shared.folder, rank))
            pipes[_open(f"{folder}/{name}")] = logs.get(rank)
            os.close(os.open(f"{folder}/{name}", os.O_WRONLY))  # a pipe ends only when its reader sees a writer go
    pipes[shared_pipe] = shared
    while pipes:
        for pipe in terminal.readable(pipes, None):
            if not (data := terminal.read(pipe)):
                del pipes[pipe]
            elif log := pipes[pipe]:
                log.write(data)


def _open(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or it would wait for a writer
    os.set_blocking(descriptor, True)
    return descriptor
