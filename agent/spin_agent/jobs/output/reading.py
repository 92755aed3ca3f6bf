"""Reading a job's streams on one node as one output, in the order in which they were written."""

from __future__ import annotations

import collections
import heapq
import itertools
from typing import Iterator, NamedTuple, Sequence

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.output import log, streams
from spin_agent.shared.operations.jobs import SHARED, Cursor, Output

_READ_LIMIT = 2 << 20


class _Stream(NamedTuple):
    number: int
    rank: int | None
    key: str
    folder: str
    end: int  # of what is stored


class _Span(NamedTuple):
    time: float
    stream: _Stream
    size: int  # negative, for dropped output
    data: bytes = b""


class LogReader:
    """`ranks` are the [first, last] ranges to read. With None, it reads all streams."""

    def __init__(self, folder: JobFolder, ranks: Sequence[Sequence[int]] | None) -> None:
        self._folder = folder
        self._ranks = ranks

    def read(self, cursor: Cursor, written: dict[str, int]) -> Output:
        """`written` has the sizes of finished streams, which exceed what is stored if the last of it was dropped."""
        attempt, offsets = cursor["attempt"], dict(cursor["offsets"])
        later = [number for number in self._folder.attempts() if number > attempt]
        found = self._streams(attempt, written)
        ends = {one: max(one.end, written.get(one.key, 0)) for one in found if self._is_wanted(one)}
        behind = [one for one, end in ends.items() if offsets.get(one.key, 0) < end]
        parts = [_spans(one, offsets.get(one.key, 0), ends[one], _READ_LIMIT // len(behind)) for one in behind]
        last_spans = {part[-1].stream: part[-1] for part in parts}
        spans = []
        for span in heapq.merge(*parts, key=lambda span: span.time):
            spans.append(span)
            offset = offsets[span.stream.key] = offsets.get(span.stream.key, 0) + abs(span.size)
            if span is last_spans[span.stream] and offset < ends[span.stream]:
                break  # the rest of that stream is unread, and may come before the others' next spans
        return Output(
            attempt=attempt,
            payload=b"".join(span.data for span in spans),
            spans=[(span.stream.number, span.time, span.size) for span in spans],
            ranks=[one.number for one in found[1:]],
            shared_rank=found[0].rank,
            next=Cursor(attempt=attempt, offsets=offsets) if spans or not later else _from(later[0], offsets),
            more=bool(later) or any(offsets.get(one.key, 0) < ends[one] for one in behind),
            final=None,
        )

    def seek(self, tail: int | None, since: float | None) -> Cursor:
        by_attempt = {number: self._streams(number, {}) for number in self._folder.attempts()}
        offsets = {} if tail is None else self._tail(list(by_attempt.values()), tail)
        if since is not None:
            for one in itertools.chain(*by_attempt.values()):
                start = log.offset_at(one.folder, since)
                offsets[one.key] = max(offsets.get(one.key, 0), one.end if start is None else start)
        unread = (
            number for number, found in by_attempt.items() if any(offsets.get(one.key, 0) < one.end for one in found)
        )
        return _from(next(unread, max(by_attempt, default=0)), offsets)

    def growing_files(self, attempt: int) -> list[str]:
        """The paths of which one changes when there is more to read."""
        top = self._folder.attempt(attempt)
        folders = [streams.folder_of(top, number) for number in (SHARED, *streams.ranks(top))]
        return [path for folder in folders for path in log.growing_files(folder)]

    def has_output(self, attempt: int) -> bool:
        return any(one.end for one in self._streams(attempt, {}))

    def _streams(self, attempt: int, written: dict[str, int]) -> list[_Stream]:
        """The shared stream is measured first. So a launcher's report is never read without the output before it."""
        top = self._folder.attempt(attempt)
        shared_end = log.end(top)
        found = [_Stream(SHARED, streams.shared_rank(top), streams.key(attempt, SHARED), top, shared_end)]
        unstored = [rank for number, rank in map(streams.parse_key, written) if number == attempt and rank != SHARED]
        for rank in sorted({*streams.ranks(top), *unstored}):
            folder = streams.folder_of(top, rank)
            found.append(_Stream(rank, rank, streams.key(attempt, rank), folder, log.end(folder)))
        return found

    def _is_wanted(self, stream: _Stream) -> bool:
        rank = stream.rank
        return self._ranks is None or (rank is not None and any(low <= rank <= high for low, high in self._ranks))

    def _tail(self, attempts: list[list[_Stream]], count: int) -> dict[str, int]:
        """Where the node's last lines begin in each stream, or each rank's if ranks are chosen."""
        offsets = {}
        lacking: dict[int | None, int] = collections.defaultdict(lambda: count)
        for found in reversed(attempts):
            groups: dict[int | None, list[_Stream]] = {}
            for one in found:
                offsets[one.key] = one.end
                if self._is_wanted(one):
                    groups.setdefault(None if self._ranks is None else one.rank, []).append(one)
            for name, group in groups.items():
                for one, share in _shares(group, lacking[name]).items():
                    offsets[one.key], missing = log.back_by_lines(one.folder, share)
                    lacking[name] -= share - missing
        return offsets


def _from(attempt: int, offsets: dict[str, int]) -> Cursor:
    kept = {key: offset for key, offset in offsets.items() if streams.parse_key(key)[0] >= attempt}
    return Cursor(attempt=attempt, offsets=kept)


def _spans(stream: _Stream, offset: int, end: int, limit: int) -> list[_Span]:
    piece = log.read(stream.folder, offset, max(min(limit, stream.end - offset), 1))
    spans = [_Span(at, stream, len(data), data) for at, data in piece.timed()]
    if not spans:
        return [_Span(0.0, stream, offset - end)]
    return [_Span(spans[0].time, stream, offset - piece.offset), *spans] if piece.offset > offset else spans


def _shares(group: list[_Stream], count: int) -> dict[_Stream, int]:
    """How many of the streams' last `count` lines are in each. Those with none are left out."""
    if len(group) == 1:
        return {group[0]: count} if count else {}

    def line_ends(stream: _Stream) -> Iterator[tuple[float, int, _Stream]]:
        return ((at, lines, stream) for at, lines in log.line_ends(stream.folder) if lines)

    shares: dict[_Stream, int] = collections.Counter()
    for _, lines, stream in heapq.merge(*map(line_ends, group), key=lambda end: end[0], reverse=True):
        if count <= 0:
            break
        shares[stream] += min(lines, count)
        count -= lines
    return shares
