"""One stream of output on disk: its exact bytes, in segments, with the times at which they came.

    log.<offset>     the bytes from that offset on
    times.<offset>   pairs of (offset, Unix time), big-endian u64 and f64

Offsets count every byte that the job wrote, so bytes dropped by the size cap or a full disk leave a gap between
segments, which readers report. Writing never fails and never waits for a reader. streams.py says which streams an
attempt has.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import math
import os
import struct
import time
from typing import Iterable, Iterator, NamedTuple

from spin_agent.shared import records

_MARK = struct.Struct(">Qd")
_MARK_INTERVAL = 0.01
_SEGMENTS, _HEAD_SEGMENTS = 8, 2  # for each stream, if all write alike
_REMEMBERED = 256 << 10
_WINDOW = 256 << 10


class _Quota:
    """The size cap that an attempt's streams share. The largest gives way, so a flood costs other ranks nothing."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.writers: list[LogWriter] = []
        self.last_writer: LogWriter | None = None

    @property
    def segment_size(self) -> int:
        return max(self.limit // (_SEGMENTS * len(self.writers)), 1)

    def make_room(self) -> None:
        while sum(writer.reserved for writer in self.writers) > self.limit:
            # A stream with few segments would lose its head, so it comes last.
            largest = max(self.writers, key=lambda one: (min(len(one.segments), _HEAD_SEGMENTS + 2), one.reserved))
            if len(largest.segments) < 2:
                return
            largest.drop_from_the_middle()


class LogWriter:
    def __init__(self, folder: str, limit: int | _Quota, size: int = 0) -> None:
        self.folder = folder
        self.size = size
        self.error: OSError | None = None  # why output was last dropped
        self.segments: dict[int, int] = {}  # the size of each, by its offset
        self._quota = limit if isinstance(limit, _Quota) else _Quota(limit)
        self._quota.writers.append(self)
        self._head: int | None = None  # how many segments precede the gap, once there is one
        self._start = size  # of the open segment
        self._files: tuple[int, int] | None = None
        self._marked = self._retry_at = float("-inf")
        self._recent: collections.deque[tuple[float, bytes]] = collections.deque()
        self._recent_size = 0
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)

    def beside(self, folder: str) -> LogWriter:
        """A writer for another stream, under the same cap."""
        return LogWriter(folder, self._quota, end(folder))

    @property
    def reserved(self) -> int:
        least = self._quota.segment_size
        return sum(max(size, least) for size in self.segments.values())

    def write(self, data: bytes) -> None:
        now = time.monotonic()
        self._remember(now, data)
        end = self.size + len(data)
        try:
            while self.size < end and now >= self._retry_at:
                self.size += self._append(data[len(data) - (end - self.size) :], now)
        except OSError as error:
            self.error = error
            self.close()
            self._retry_at = now + 1
        self.size = end

    def skip(self, size: int) -> None:
        """Leave a gap for output that cannot be stored."""
        self.close()
        self.size += size

    def end_line(self) -> None:
        if self.size and read(self.folder, self.size - 1, 1).data not in (b"", b"\n"):
            self.write(b"\n")

    def recent(self) -> list[tuple[float, bytes]]:
        """The latest output with its monotonic times. It is kept in memory, so diagnosis works on a full disk."""
        return list(self._recent.copy())

    def close(self) -> None:
        for descriptor in self._files or ():
            with contextlib.suppress(OSError):
                os.close(descriptor)
        self._files = None

    def drop_from_the_middle(self) -> None:
        """Keep the first quarter. The head never grows, so that there is only one gap."""
        count = len(self.segments)
        self._head = min(count if self._head is None else self._head, max(count // 4, _HEAD_SEGMENTS), count - 2)
        self._drop(list(self.segments)[self._head])

    def _remember(self, now: float, data: bytes) -> None:
        self._recent.append((now, data))
        self._recent_size += len(data) + 100  # 100 bytes for Python's overhead
        while len(self._recent) > 1 and self._recent_size - len(self._recent[0][1]) > _REMEMBERED:
            self._recent_size -= len(self._recent.popleft()[1]) + 100

    def _append(self, data: bytes, now: float) -> int:
        quota = self._quota
        if self._files is None or self.size - self._start >= quota.segment_size or self._is_deleted(now):
            self._files = self._next_segment()
        log, times = self._files
        if now - self._marked >= _MARK_INTERVAL or quota.last_writer is not self:  # the times put streams in order
            os.write(times, _MARK.pack(self.size, time.time()))
            self._marked, quota.last_writer = now, self
        written = os.write(log, data[: self._start + quota.segment_size - self.size])
        self.segments[self._start] += written
        return written

    def _is_deleted(self, now: float) -> bool:
        return (
            self._files is not None and now - self._marked >= _MARK_INTERVAL and not os.fstat(self._files[0]).st_nlink
        )

    def _next_segment(self) -> tuple[int, int]:
        self.close()
        if self.segments.get(self._start) == 0:  # it stayed empty: the disk was full
            self._drop(self._start)
        self._start, self.segments[self.size] = self.size, 0
        self._quota.make_room()
        self._marked = float("-inf")
        os.makedirs(self.folder, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        times = os.open(f"{self.folder}/times.{self.size}", flags, 0o600)
        try:
            return os.open(f"{self.folder}/log.{self.size}", flags, 0o600), times
        except OSError:
            os.close(times)
            raise

    def _drop(self, start: int) -> None:
        del self.segments[start]
        records.remove(f"{self.folder}/log.{start}")
        records.remove(f"{self.folder}/times.{start}")


class Piece(NamedTuple):
    offset: int  # beyond the one asked for, if bytes were dropped
    data: bytes
    times: list[tuple[int, float]]  # the first is at or before `offset`

    def timed(self) -> Iterator[tuple[float, bytes]]:
        """The data, cut at each time. The time is 0 if a crash has lost it."""
        marks = self.times or [(self.offset, 0.0)]
        starts = [0, *(max(offset - self.offset, 0) for offset, _ in marks[1:]), len(self.data)]
        for (_, at), start, stop in zip(marks, starts, starts[1:]):
            if start < stop:
                yield at, self.data[start:stop]


def read(folder: str, offset: int, limit: int) -> Piece:
    starts = _starts(folder)
    for start in starts[max(bisect.bisect_right(starts, offset) - 1, 0) :]:
        begin = max(offset, start)
        with contextlib.suppress(FileNotFoundError), open(f"{folder}/log.{start}", "rb", buffering=0) as file:
            if data := os.pread(file.fileno(), limit, begin - start):
                return Piece(begin, data, _marks_between(folder, start, begin, begin + len(data)))
    return Piece(offset, b"", [])


def end(folder: str) -> int:
    starts = _starts(folder)
    return starts[-1] + _size(folder, starts[-1]) if starts else 0


def offset_at(folder: str, when: float) -> int | None:
    """The offset of the first line begun at or after a time, or None if there is none."""
    for start in _starts(folder):
        for offset, at in _marks_between(folder, start, start, start + _size(folder, start)):
            if at >= when:
                if offset == 0 or read(folder, offset - 1, 1).data == b"\n":
                    return offset
                return offset + read(folder, offset, 1 << 20).data.find(b"\n") + 1
    return None


def back_by_lines(folder: str, count: int) -> tuple[int, int]:
    """Return the offset at which the last `count` lines begin, and how many of them this log lacks."""
    last = end(folder)
    for start in reversed(_starts(folder)):
        top = min(start + _size(folder, start), last - 1)  # a final newline begins no line
        for stop in range(top, start, -(1 << 20)):
            begin = max(stop - (1 << 20), start)
            data = read(folder, begin, stop - begin).data
            if (found := data.count(b"\n")) >= count:
                return begin + len(data.rsplit(b"\n", count)[0]) + 1, 0
            count -= found
    return 0, count - (last > 0)


def line_ends(folder: str) -> Iterator[tuple[float, int]]:
    """Yield (time, how many lines ended then), latest first. An unfinished line has yet to end."""
    if (last := end(folder)) and read(folder, last - 1, 1).data != b"\n":
        yield math.inf, 1
    for start in reversed(_starts(folder)):
        for stop in range(start + _size(folder, start), start, -_WINDOW):
            begin = max(stop - _WINDOW, start)
            for at, data in reversed(list(read(folder, begin, stop - begin).timed())):
                yield at, data.count(b"\n")


def growing_files(folder: str) -> list[str]:
    """The paths of which one changes whenever the stream is written to."""
    return [folder, *(f"{folder}/log.{start}" for start in _starts(folder)[-1:])]


def _starts(folder: str) -> list[int]:
    try:
        return sorted(int(name[4:]) for name in os.listdir(folder) if name.startswith("log.") and name[4:].isdigit())
    except FileNotFoundError:
        return []


def _size(folder: str, start: int) -> int:
    try:
        return os.stat(f"{folder}/log.{start}").st_size
    except FileNotFoundError:
        return 0


def _marks_between(folder: str, start: int, begin: int, stop: int) -> list[tuple[int, float]]:
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/times.{start}", "rb", buffering=0) as file:
        count = os.fstat(file.fileno()).st_size // _MARK.size

        def first_beyond(offset: int) -> int:
            low, high = 0, count
            while low < high:
                middle = (low + high) // 2
                beyond = _MARK.unpack(os.pread(file.fileno(), _MARK.size, middle * _MARK.size))[0] > offset
                low, high = (low, middle) if beyond else (middle + 1, high)
            return low

        first, last = max(first_beyond(begin) - 1, 0), first_beyond(stop - 1)
        marks = _MARK.iter_unpack(os.pread(file.fileno(), max(last - first, 0) * _MARK.size, first * _MARK.size))
        return _plausible(marks, start, stop)
    return []


def _plausible(marks: Iterable[tuple[int, float]], start: int, stop: int) -> list[tuple[int, float]]:
    """Drop invalid time marks. A power cut can leave zeros or garbage, and marks out of order would repeat output."""
    kept = []
    for offset, at in marks:
        if start <= offset < stop and 0 < at < math.inf:
            kept.append((offset, at))
            start = offset
    return kept
