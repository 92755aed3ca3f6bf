"""Copying an attempt's output into its log, with each rank's in a stream of its own.

The command starts with one pipe or terminal, which feeds the shared stream. worker/output.py then asks for a pipe of
each rank's own. One thread reads all of them, in rounds:

- Ranks are stored in the order in which they began to write, and the shared stream last. So a worker's last words come
  before its launcher's report.
- A rank gets its pipe only after a round, so what was printed before it started comes first.
- Reading goes on even if nothing can be stored, or the job would block.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import selectors
import socket
import threading
import time
from typing import TYPE_CHECKING, Callable, Iterable, Iterator

from spin_agent.jobs.output import rank_pipes, streams
from spin_agent.jobs.output.log import LogWriter
from spin_agent.jobs.output.masking import Masker
from spin_agent.jobs.output.rank_pipes import RankPipe
from spin_agent.jobs.run.shared_owner import SharedOwner
from spin_agent.jobs.run.workers import Message, Worker, Workers
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.operations.jobs import SHARED
from spin_agent.shared.rpc import in_background
from spin_agent.system import terminal

if TYPE_CHECKING:
    from spin_agent.jobs.output.tee import Tee

UNSTORED = "some of its output could not be stored"
_UNSPLIT = "its output could not be told apart by rank"
_MOST_LEFT = 64 << 20  # bytes to read after the end; the pipes hold less, so any more is from an unkillable process
_SHORTEST_ROUND = 0.002  # so that many short lines are stored in one write
_LONGEST_WAIT = 0.2  # seconds to wait for another thread, which may be busy with a flood or waiting for this one


class _Source:
    """What one pipe brings. Each has its own masker, since a secret may be split across its writes."""

    def __init__(self, log: LogWriter, masker: Masker, worker: Worker | None = None) -> None:
        self.log, self.masker, self.worker = log, masker, worker
        self.is_closed = False

    @property
    def has_ended(self) -> bool:
        """A worker's children may keep its pipe open long after it has died."""
        return self.is_closed or bool(self.worker and self.worker.gone_at)


class Capture:
    def __init__(
        self, log: LogWriter, ends: tuple[int, int], secrets: Iterable[str], workers: Workers, troubles: Troubles
    ) -> None:
        """`ends` are the read and write ends of the command's pipe or terminal. The caller closes them."""
        self.logs = {SHARED: log}
        self.last_output = time.monotonic()
        self.on_shared: Callable[[bytes], object] = lambda data: None
        self._new_masker = functools.partial(Masker, list(secrets))
        self._workers, self._troubles = workers, troubles
        self._reading, self._writing = ends
        self._shared = _Source(log, self._new_masker())
        self._pipes: dict[int, tuple[RankPipe, _Source]] = {}  # by descriptor
        self._tee: Tee[_Source] | None = None
        self._teed: list[_Source] = []
        self._mid_line: dict[LogWriter, _Source] = {}  # streams whose last line is unfinished, and who began it
        self._owner = SharedOwner(log, workers, os.isatty(self._writing))
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._is_closing = False
        self._alarm, self._ring = socket.socketpair()
        # epoll lists pipes in the order in which they became readable.
        self._selector = getattr(selectors, "EpollSelector", selectors.SelectSelector)()
        for descriptor in (self._reading, self._alarm.fileno()):
            self._selector.register(descriptor, selectors.EVENT_READ)
        rank_pipes.enlarge(self._reading, 1 << 20)
        workers.on("output", lambda worker, message: self._after_round(lambda: self._give_pipe(worker, message)))
        self._thread = in_background(self._run)

    def catch_up(self) -> None:
        """Wait until what has been printed so far is stored, but only briefly."""
        done = threading.Event()
        self._after_round(done.set)
        done.wait(_LONGEST_WAIT)

    def recent(self, rank: int | None = None) -> list[tuple[float, bytes]]:
        """A rank's latest output with its monotonic times, or that of all streams, merged by whole lines."""
        if rank is not None:
            log = self.logs.get(rank) or (self._shared.log if rank == self._owner.rank else None)
            return log.recent() if log else []
        if len(self.logs) == 1:
            return self._shared.log.recent()
        lines = (piece for log in list(self.logs.values()) for piece in _in_whole_lines(log.recent()))
        return sorted(lines, key=lambda piece: piece[0])

    def close(self) -> None:
        """Store what is left, once the job's processes have ended."""
        self._is_closing = True
        self._after_round(lambda: None)
        self._thread.join()
        for descriptor in list(self._pipes):
            self._close_pipe(descriptor)
        for source in (*self._teed, self._shared):
            self._finish(source)
        for closable in (*self.logs.values(), self._selector, self._alarm, self._ring):
            closable.close()

    def _after_round(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        with contextlib.suppress(OSError):  # it has been rung often enough, or the attempt is over
            self._ring.send(b".", socket.MSG_DONTWAIT)

    def _run(self) -> None:
        left, next_round = _MOST_LEFT, 0.0
        while left > 0:
            is_last = self._is_closing
            if not is_last:
                self._ready(None)
                if self._tasks.empty():
                    time.sleep(max(next_round - time.monotonic(), 0))
            with contextlib.suppress(BlockingIOError):
                self._alarm.recv(4096, socket.MSG_DONTWAIT)
            tasks = [self._tasks.get() for _ in range(self._tasks.qsize())]
            size = self._round()
            for task in tasks:
                with self._troubles.noting(_UNSPLIT):
                    task()
            next_round = time.monotonic() + _SHORTEST_ROUND if size < 4096 else 0.0
            if is_last:
                left = left - size if size else 0

    def _ready(self, timeout: float | None) -> list[int]:
        return [key.fd for key, _ in self._selector.select(timeout)]

    def _round(self) -> int:
        """Read each pipe once. Returns the number of bytes."""
        ready, shared = self._ready(0), b""
        if self._reading in ready:
            if not (shared := terminal.read(self._reading)):
                self._selector.unregister(self._reading)
            self._workers.catch_up(_LONGEST_WAIT)  # to know whose output this is, and who is gone
            ready = self._ready(0)
        size = sum(self._read_pipe(descriptor) for descriptor in ready if descriptor in self._pipes)
        for source, data in self._tee.sort(shared) if self._tee else [(None, shared)]:
            if source:
                self._store(source, data)
            elif data:
                self._end_last_lines()
                self._store(self._shared, data)
                self.on_shared(data)
        return size + len(shared)

    def _read_pipe(self, descriptor: int) -> int:
        if data := terminal.read(descriptor):
            self._store(self._pipes[descriptor][1], data)
        else:
            self._close_pipe(descriptor)
        return len(data)

    def _close_pipe(self, descriptor: int) -> None:
        pipe, source = self._pipes.pop(descriptor)
        self._selector.unregister(descriptor)
        pipe.close()
        self._finish(source)

    def _give_pipe(self, worker: Worker, message: Message) -> None:
        """Answer a request to replace a descriptor. If it does not lead to the log, the answer is to hang up."""
        with contextlib.ExitStack() as stack:
            for descriptor in message.descriptors:
                stack.callback(os.close, descriptor)
            if worker.gone_at:
                return
            reply, replaced = message.descriptors
            ours = [self._writing, *self._pipes]
            is_direct = any(os.path.sameopenfile(replaced, descriptor) for descriptor in ours)
            tee_input = None if is_direct else self._find_tee(replaced)
            if not is_direct and tee_input is None:
                return
            if tee_input is not None:
                stack.callback(os.close, tee_input)
            self._end_last_lines()
            source = _Source(self._log_of(message.fields["rank"]), self._new_masker(), worker)
            pipe = RankPipe(self._workers.folder, message.fields["rank"])
            with pipe.handing_over(reply):
                if self._tee and tee_input is not None:
                    self._tee.relay(pipe, tee_input, source)
                    self._teed.append(source)
                else:
                    self._selector.register(pipe.descriptor, selectors.EVENT_READ)
                    self._pipes[pipe.descriptor] = pipe, source

    def _find_tee(self, descriptor: int) -> int | None:
        from spin_agent.jobs.output.tee import Tee  # few jobs need it

        self._tee = self._tee or Tee(self._writing)
        return self._tee.input_behind(descriptor)

    def _log_of(self, rank: int) -> LogWriter:
        if rank not in self.logs:
            shared = self._shared.log
            self.logs[rank] = shared.beside(streams.folder_of(shared.folder, rank))
            self._owner.describe()
        return self.logs[rank]

    def _store(self, source: _Source, data: bytes) -> None:
        self.last_output = time.monotonic()
        try:
            self._write(source, source.masker.feed(data))
        except Exception as error:
            source.log.skip(len(data))
            self._troubles.add(UNSTORED, error)

    def _finish(self, source: _Source) -> None:
        source.is_closed = True
        with self._troubles.noting(UNSTORED):
            self._write(source, source.masker.finish())

    def _write(self, source: _Source, data: bytes) -> None:
        if not data:
            return
        source.log.write(data)
        self._mid_line.pop(source.log, None)
        if not data.endswith(b"\n"):
            self._mid_line[source.log] = source
        if source.log.error:
            self._troubles.add(UNSTORED, source.log.error)

    def _end_last_lines(self) -> None:
        """A line is shown when it ends, so a dead worker's must end before anything that follows its death."""
        for source in [source for source in self._mid_line.values() if source.has_ended]:
            with self._troubles.noting(UNSTORED):
                self._write(source, b"\n")


def _in_whole_lines(pieces: list[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    unfinished: list[bytes] = []
    for at, data in pieces:
        head, newline, rest = data.rpartition(b"\n")
        if newline:
            yield at, b"".join([*unfinished, head, newline])
            unfinished.clear()
        unfinished.append(rest)
    if any(unfinished):
        yield pieces[-1][0], b"".join([*unfinished, b"\n"])
