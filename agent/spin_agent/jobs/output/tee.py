"""Telling ranks apart behind the user's `| tee FILE`.

Each rank's output is relayed to tee, so the file gets what it always did. tee copies it to the shared pipe unchanged
and in order, so each chunk is recognised when it comes back. Whatever is not recognised stays in the shared stream. At
worst a chunk is given to the wrong stream; nothing is lost or repeated.
"""

from __future__ import annotations

import collections
import contextlib
import os
import select
import threading
from typing import Generic, Iterator, TypeVar

from spin_agent.jobs.output.rank_pipes import RankPipe
from spin_agent.shared.rpc import in_background, write_all
from spin_agent.system import processes, terminal

Source = TypeVar("Source")
_MOST_CHUNKS = 4096  # on their way through tee
_DISTINCT = 8  # bytes; a shorter chunk could turn up anywhere by chance


class ChunkMatcher(Generic[Source]):
    """Recognises chunks in a stream that also has other text between them. No I/O."""

    def __init__(self) -> None:
        self._sent: collections.deque[tuple[Source, bytes]] = collections.deque(maxlen=_MOST_CHUNKS)
        self._awaited: collections.deque[tuple[Source, bytes]] = collections.deque(maxlen=_MOST_CHUNKS)

    def expect(self, source: Source, chunk: bytes) -> None:
        """Any thread may call this."""
        self._sent.append((source, chunk))

    def sort(self, data: bytes) -> list[tuple[Source | None, bytes]]:
        """Cut the stream's next bytes by their source, which is None for the other text."""
        self._awaited.extend(self._sent.popleft() for _ in range(len(self._sent)))
        runs: list[tuple[Source | None, int]] = []  # with the offset at which each ends
        for source, stop in self._cuts(data):
            if runs and runs[-1][0] is source:
                runs.pop()
            runs.append((source, stop))
        return [(source, data[start:stop]) for (source, stop), (_, start) in zip(runs, [(None, 0), *runs])]

    def _cuts(self, data: bytes) -> Iterator[tuple[Source | None, int]]:
        done = 0
        while done < len(data) and (start := self._find_next(data, done)) is not None:
            source, chunk = self._awaited.popleft()
            if start > done:
                yield None, start
            done = min(start + len(chunk), len(data))
            yield source, done
            if rest := chunk[done - start :]:
                self._awaited.appendleft((source, rest))
        if done < len(data):
            yield None, len(data)

    def _find_next(self, data: bytes, begin: int) -> int | None:
        """Where the first awaited chunk starts. If other text has split it, a later one shows that it is past."""
        if not self._awaited:
            return None
        first = self._awaited[0][1]
        for start in _matches(first, data, begin):
            # A few bytes could be from the middle of a secret, and neither half would then be masked.
            if min(len(first), len(data) - start) >= _DISTINCT or start == begin or data[start - 1] in b"\r\n":
                return start
        for index in (1, len(self._awaited) - 1) if len(self._awaited) > 1 else ():
            later = self._awaited[index][1]
            if len(later) >= _DISTINCT and (start := data.find(later, begin)) >= 0:
                for _ in range(index):
                    self._awaited.popleft()
                return start
        return None


def _matches(chunk: bytes, data: bytes, begin: int) -> Iterator[int]:
    """Where the chunk is in the data: whole, or cut off by its end."""
    start = begin - 1
    while (start := data.find(chunk, start + 1)) >= 0:
        yield start
    start = max(begin - 1, len(data) - len(chunk))
    while (start := data.find(chunk[:1], start + 1)) >= 0:
        if chunk.startswith(memoryview(data)[start:]):
            yield start


class Tee(ChunkMatcher[Source]):
    def __init__(self, shared_pipe: int) -> None:
        super().__init__()
        self._shared_pipe = os.fstat(shared_pipe)
        self._leads_to_tee: dict[int, bool] = {}  # by the pipe's inode
        self._relays: dict[RankPipe, int] = {}
        self._relays_lock, self._writing = threading.Lock(), threading.Lock()

    def input_behind(self, descriptor: int) -> int | None:
        """A new descriptor for the input of the tee that this one leads to, if that tee writes to the shared pipe."""
        with self._relays_lock:
            for pipe, tee_input in self._relays.items():  # one rank has started another, as in Lightning
                if os.path.sameopenfile(descriptor, pipe.descriptor):
                    return os.dup(tee_input)
        found = os.fstat(descriptor)
        if found.st_ino not in self._leads_to_tee:
            descendants = processes.find("", os.getpid())
            self._leads_to_tee[found.st_ino] = any(self._is_tee_of(process.pid, found) for process in descendants)
        return os.dup(descriptor) if self._leads_to_tee[found.st_ino] else None

    def relay(self, pipe: RankPipe, tee_input: int, source: Source) -> None:
        """Pass on all that the pipe brings, and then close it."""
        with self._relays_lock:
            own_input = os.dup(tee_input)
            try:
                in_background(self._relay, pipe, own_input, source)
            except RuntimeError:  # no thread can be started, and tee must not wait for this descriptor
                os.close(own_input)
                raise
            self._relays[pipe] = own_input

    def _is_tee_of(self, pid: int, pipe: os.stat_result) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as name:
            return (
                name.read() == b"tee\n"
                and os.path.samestat(os.stat(f"/proc/{pid}/fd/0"), pipe)
                and os.path.samestat(os.stat(f"/proc/{pid}/fd/1"), self._shared_pipe)
            )
        return False

    def _relay(self, pipe: RankPipe, tee_input: int, source: Source) -> None:
        while data := terminal.read(pipe.descriptor):
            with self._writing, contextlib.suppress(OSError):  # if tee has died, so has the way to the log
                for start in range(0, len(data), select.PIPE_BUF):  # no other writer can split a chunk this small
                    self.expect(source, chunk := data[start : start + select.PIPE_BUF])
                    write_all(tee_input, chunk)
        with self._relays_lock:
            os.close(self._relays.pop(pipe))
        pipe.close()
