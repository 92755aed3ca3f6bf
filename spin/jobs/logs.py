"""Reading a job's output from all of its nodes, merged by time.

Each node's reader asks for what follows its cursor, so after a lost connection nothing is missed or repeated. It holds
at most two reads, so a slow consumer costs no memory, and never slows the job.
"""

from __future__ import annotations

import collections
import heapq
import math
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from spin.config import Node, fold_names
from spin.errors import Refused, SpinError, UsageError, combine
from spin.jobs import rank_ranges
from spin.jobs.lines import LineCutter, VerbatimCutter
from spin.jobs.wait import JobWaiter
from spin.reporter import human_size
from spin.transport.connections import retry_pause
from spin.transport.context import Context
from spin_agent.shared.operations.jobs import SHARED, Cursor, Output, read_log, seek_log
from spin_agent.shared.rpc import in_background

_POLL, _PREVIEW_POLL = 5.0, 0.1
_FIRST_ANSWER = 2.0  # how long a node that may be dead keeps a follower from showing the others


class _BlockFields(NamedTuple):
    node: str
    time: float  # by this machine's clock
    data: bytes  # whole lines; or, if raw, any bytes
    preview: bool = False  # an unfinished line, such as a progress bar; it comes again when it is whole


class LogBlock(_BlockFields):
    """It unpacks to (node, time, data, preview), and has a `rank` as `LogLine` does."""

    rank: int | None = None

    def __new__(cls, node: str, time: float, data: bytes, preview: bool = False, rank: int | None = None) -> LogBlock:
        block = super().__new__(cls, node, time, data, preview)
        block.rank = rank
        return block

    def _replace(self, **changes: Any) -> LogBlock:
        return LogBlock(**{**self._asdict(), "rank": self.rank, **changes})


class _LineFields(NamedTuple):
    node: str
    time: float
    text: str


class LogLine(_LineFields):
    """It unpacks to (node, time, text). `rank` is the global rank that printed it, or None, as for a launcher."""

    rank: int | None = None

    def __new__(cls, node: str, time: float, text: str, rank: int | None = None) -> LogLine:
        line = super().__new__(cls, node, time, text)
        line.rank = rank
        return line


class LogQuery(NamedTuple):
    job: str
    tail: int | None
    since: float | None
    raw: bool
    linger: float = 0.0  # how long a node's first answer may wait for the job to end
    typing: bool = False  # whether someone at a keyboard is waiting for the echo
    ranks: list[list[int]] | None = None  # [first, last] ranges


def merged(context: Context, nodes: Sequence[Node], query: LogQuery, following: JobWaiter | None) -> Iterator[LogBlock]:
    # A job that has only just started has no earlier output that could be out of order.
    first_answers_due = math.inf if following is None else 0.0 if query.linger else time.monotonic() + _FIRST_ANSWER
    merge = _Merge(len(nodes), first_answers_due)
    readers = [_Reader(context, node, query, following, merge, number) for number, node in enumerate(nodes)]
    ranks_due = time.monotonic() + _FIRST_ANSWER if following and query.ranks else math.inf
    try:
        while (ready := merge.take()) is not None:
            yield from ready
            if time.monotonic() > ranks_due and all(reader.has_answered for reader in readers):
                ranks_due = math.inf
                _check_ranks(context, query, readers)
            if not ready and following and (lost := following.given_up()) and merge.is_waiting_only_for(nodes, lost):
                break
        cut_short = [reader for number, reader in enumerate(readers) if reader.error or number in merge.unfinished]
        yield from (block for reader in cut_short for block in reader.finish_lines())
    finally:
        merge.close()
    if following is None and any(reader.node not in context.config.spares for reader in cut_short):
        raise combine(reader.error for reader in cut_short if reader.error)
    if cut_short:
        names = fold_names(reader.node.name for reader in cut_short)
        why = next((f": {reader.error.cause}" for reader in cut_short if isinstance(reader.error, Refused)), "")
        context.reporter.warn(f"{names}: the last of its output could not be read{why}")
    else:
        _check_ranks(context, query, readers)


def _check_ranks(context: Context, query: LogQuery, readers: list[_Reader]) -> None:
    """Silence must not pass for the output of a rank that is not there."""
    known = {rank for reader in readers for rank in reader.ranks}
    if not query.ranks or any(first <= rank <= last for first, last in query.ranks for rank in known):
        return
    where = fold_names(reader.node.name for reader in readers)
    problem = f"job {query.job} has no log of rank {rank_ranges.spell(query.ranks)} on {where}"
    others = rank_ranges.spell(rank_ranges.parse(known or None) or [])
    if any(reader.is_running for reader in readers):
        context.reporter.warn(f"{problem} so far{f'; it has ranks {others}' if others else ''}")
    elif others:
        raise UsageError(problem, f"Choose among ranks {others}.")
    else:
        why = "A rank has one only with Spin's hook, and not behind a terminal, a file or a filter."
        raise UsageError(problem, f"Leave out --rank. {why}")


def matching(blocks: Iterator[LogBlock], pattern: re.Pattern[str]) -> Iterator[LogBlock]:
    for block in blocks:
        lines = block.data.split(b"\n")[:-1]
        if not block.preview and (kept := [line for line in lines if pattern.search(line.decode(errors="replace"))]):
            yield block._replace(data=b"\n".join(kept) + b"\n")


def last_lines(blocks: Iterator[LogBlock], count: int, by_rank: bool = False) -> Iterator[LogBlock]:
    """Each node's or rank's last lines, in order of time."""
    kept: dict[object, collections.deque[LogBlock]] = collections.defaultdict(lambda: collections.deque(maxlen=count))
    for block in blocks:
        last = block.data.split(b"\n")[-count - 1 : -1]
        kept[block.rank if by_rank else block.node].extend(block._replace(data=line + b"\n") for line in last)
    yield from sorted((line for lines in kept.values() for line in lines), key=lambda line: line.time)


class _Merge:
    """The blocks that have been read, in order of time. Readers are known by number; each step costs log(readers)."""

    def __init__(self, count: int, first_answers_due: float) -> None:
        self.closed = threading.Event()
        self._changed = threading.Condition()
        self._blocks: list[collections.deque[LogBlock]] = [collections.deque() for _ in range(count)]
        self._has_space = [threading.Semaphore() for _ in range(count)]
        self._heads: list[tuple[float, int]] = []  # a heap, with the time of each reader's next block
        self.unfinished = set(range(count))
        self._unheard, self._first_answers_due = set(range(count)), first_answers_due
        self._behind: set[int] = set()  # those with more output waiting on the node
        self._awaited: set[int] = set()  # those of them with no block here: their next one may be the earliest
        self._crash: Exception | None = None

    def put(self, reader: int, blocks: list[LogBlock], *, behind: bool = False, done: bool = False) -> None:
        """Blocks until the reader's last blocks have been taken."""
        if blocks:
            self._has_space[reader].acquire()
        with self._changed:
            if blocks:
                self._blocks[reader].extend(blocks)
                heapq.heappush(self._heads, (blocks[0].time, reader))
            self._unheard.discard(reader)
            (self._behind.add if behind else self._behind.discard)(reader)
            (self._awaited.add if behind and not self._blocks[reader] else self._awaited.discard)(reader)
            if done:
                self.unfinished.discard(reader)
            if done or self._is_ready():
                self._changed.notify()

    def fail(self, crash: Exception) -> None:
        with self._changed:
            self._crash = crash
            self._changed.notify()

    def take(self) -> list[LogBlock] | None:
        """Wait briefly for the next blocks. Returns None at the end."""
        ready = []
        with self._changed:
            if self.unfinished and not self._is_ready() and not self._crash:
                self._changed.wait(0.25)
            while self._is_ready():
                _, reader = heapq.heappop(self._heads)
                blocks = self._blocks[reader]
                ready.append(blocks.popleft())
                if blocks:
                    heapq.heappush(self._heads, (blocks[0].time, reader))
                else:
                    self._has_space[reader].release()
                    if reader in self._behind:
                        self._awaited.add(reader)
            if self._crash and not ready:
                raise self._crash
            return ready if ready or self.unfinished else None

    def is_waiting_only_for(self, nodes: Sequence[Node], names: set[str]) -> bool:
        with self._changed:
            return not self._heads and all(nodes[reader].name in names for reader in self.unfinished)

    def close(self) -> None:
        self.closed.set()
        for space in self._has_space:
            space.release()

    def _is_ready(self) -> bool:
        is_early = self._unheard and time.monotonic() < self._first_answers_due
        return bool(self._heads) and not self._awaited and not is_early


class _Reader:
    def __init__(
        self, context: Context, node: Node, query: LogQuery, following: JobWaiter | None, merge: _Merge, number: int
    ) -> None:
        self.node = node
        self.error: SpinError | None = None  # while the node does not answer
        self.ranks: set[int] = set()  # those that the node has a log of
        self.has_answered = self.is_running = False
        self._context, self._query, self._following = context, query, following
        self._merge, self._number = merge, number
        self._cursor = Cursor(attempt=0, offsets={}) if query.tail is None and query.since is None else None
        self._cutters: dict[int, LineCutter] = {}  # by stream, with the one that wrote last at the end
        self._shared_rank: int | None = None
        self._time = 0.0
        self._linger = query.linger
        self._is_behind = True
        in_background(self._run)

    def finish_lines(self) -> list[LogBlock]:
        return [
            self._block(stream, rest) for stream, cutter in list(self._cutters.items()) if (rest := cutter.finish())
        ]

    def _run(self) -> None:
        pause = 0.25
        while self._number in self._merge.unfinished and not self._merge.closed.is_set():
            try:
                self._read()
                pause = 0.25
            except SpinError as error:
                self.error = None if isinstance(error, Refused) and error.code == "unknown-job" else error
                may_return = not self.error and self._following and self._following.may_readmit()
                done = (isinstance(error, Refused) and not may_return) or not self._following
                self._merge.put(self._number, [], done=done)
                pause = retry_pause(error, pause)
                self._merge.closed.wait(0 if done else pause)
            except Exception as error:
                self._merge.fail(error)
                return

    def _read(self) -> None:
        connections, query = self._context.connections, self._query
        if self._cursor is None:
            since = None if query.since is None else query.since + connections.link(self.node).clock_offset
            seek = seek_log(job=query.job, tail=query.tail, since=since, ranks=query.ranks)
            self._cursor = connections.call(self.node, seek)
        wait = _PREVIEW_POLL if any(cutter.has_news() for cutter in self._cutters.values()) else _POLL
        if self._is_behind or self.error or not self._following:
            wait = 0.0
        request = read_log(
            job=query.job, cursor=self._cursor, ranks=query.ranks, wait=wait, linger=self._linger, typing=query.typing
        )
        output = connections.call(self.node, request)
        clock = connections.link(self.node).clock_offset  # after the reply, so that no request waits for the greeting
        self._cursor, self._shared_rank = output["next"], output["shared_rank"]
        self._linger, self._is_behind, self.error = 0.0, output["more"], None
        self.ranks.update(output["ranks"], [] if self._shared_rank is None else [self._shared_rank])
        self.has_answered, self.is_running = True, not output["final"]
        if output["final"] and self._following:
            self._following.heard(self.node, output["final"])

        blocks = self._cut(output, clock)
        done = bool(output["final"]) or not (self._following or output["more"])
        if done or self._cursor["attempt"] != output["attempt"]:
            blocks += self.finish_lines()
        elif not output["more"]:
            now = time.monotonic()
            previews = {stream: cutter.preview(now) for stream, cutter in self._cutters.items()}
            blocks += [self._block(stream, text, preview=True) for stream, text in previews.items() if text]
        self._merge.put(self._number, blocks, behind=output["more"], done=done)

    def _cut(self, output: Output, clock: float) -> list[LogBlock]:
        is_uncut = self._query.raw and (rank_ranges.is_one(self._query.ranks) or not output["ranks"])
        blocks, start, now = [], 0, time.monotonic()
        for stream, at, size in output["spans"]:
            self._time = at - clock if at else self._time
            if size < 0:
                blocks += self._gap(stream, -size)
                continue
            data, start = output["payload"][start : start + size], start + size
            if lines := data if is_uncut else self._cutter(stream).feed(data, now):
                blocks.append(self._block(stream, lines))
        return blocks

    def _cutter(self, stream: int) -> LineCutter:
        cutter = self._cutters.pop(stream, None) or (VerbatimCutter() if self._query.raw else LineCutter())
        self._cutters[stream] = cutter
        return cutter

    def _gap(self, stream: int, size: int) -> list[LogBlock]:
        text = f"{human_size(size)} of output was dropped here: the log passed `log_limit:`, or the disk was full"
        lines = self._cutter(stream).finish()
        if self._query.raw:
            self._context.reporter.warn(f"{self.node.name}: {text}")
        else:
            lines += f"spin: {text}\n".encode()
        return [self._block(stream, lines)] if lines else []

    def _block(self, stream: int, data: bytes, preview: bool = False) -> LogBlock:
        return LogBlock(self.node.name, self._time, data, preview, self._shared_rank if stream == SHARED else stream)
