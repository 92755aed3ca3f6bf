"""A job's metrics on this node. No byte of its log is read twice: what was found is kept in the job's folder.

    metrics-<key>/state           a line with the last values, then one with the place in each stream, and the tracks
    metrics-<key>/<name>.points   the older points of a long track

The key stands for the user's patterns and this reader's version. It is a cache: if it is missing or damaged the log is
read again, and if it cannot be written the answer is given all the same.
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import json
import math
import os
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.metrics import track
from spin_agent.jobs.metrics.collector import Collector, Key, untangled
from spin_agent.jobs.metrics.stream import Stream
from spin_agent.jobs.output import log, streams
from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations.jobs import SHARED

_VERSION = 2  # a higher one has all logs read again
_CHUNK = 256 << 10
_SAVE_EVERY = 64 << 20
_SAMPLE = 1 << 20  # of a stream that may only repeat another rank's numbers
_LINE_ENDS = (b"\n", b"\r", b"\b")


class _Source(NamedTuple):
    key: str
    attempt: int
    number: int
    folder: str
    end: int
    is_finished: bool
    is_inner: bool  # neither the node's first rank nor its last


def cache_of(folder: JobFolder, patterns: Sequence[str]) -> str:
    return f"{folder.path}/metrics-{manifest.digest(json.dumps([_VERSION, *patterns]).encode())[:8]}"


def final_values(folder: JobFolder, patterns: Sequence[str]) -> dict[str, float] | None:
    """The last values, if the job is over and its log has been read."""
    with contextlib.suppress(OSError, ValueError), open(f"{cache_of(folder, patterns)}/state", "rb") as file:
        found: dict[str, float] | None = json.loads(file.readline())
        return found
    return None


class Reading:
    def __init__(self, folder: JobFolder, patterns: Sequence[str]) -> None:
        self._folder, self._patterns, self._cache = folder, patterns, cache_of(folder, patterns)
        self._collector = Collector(patterns, self._cache)
        self._places: dict[str, dict[str, Any]] = {}  # by stream: the offset of its next line, and its `Stream`
        self._is_saved_as_final = False
        self._can_save = False
        state = folder.state()
        if state is None:
            raise AgentError(f"there is no record of job {os.path.basename(folder.path)}", code="unknown-job")
        self._is_over = state["over"]  # before the streams are measured, so that none can grow after it is known
        self._sources = self._find_sources()

    @contextlib.contextmanager
    def opened(self, wait: bool = True) -> Iterator[bool]:
        """Load what earlier readers found. Yields False, without that, if one is at work and `wait` is off."""
        with contextlib.ExitStack() as stack:
            try:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self._cache, 0o700)  # not its parent, which `clean` may just have removed
                lock = stack.enter_context(open(f"{self._cache}/lock", "w"))
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                self._can_save = True
            except BlockingIOError:
                yield False
                return
            except OSError:
                pass
            self._load()
            yield True

    def unread(self) -> int:
        return sum(source.end - self._offset(source) for source in self._sources if self._is_worth_reading(source))

    def catch_up(self, guard: Callable[[], object] = lambda: None) -> None:
        """`guard` is called before each piece of the log."""
        began, unsaved = self._began(), 0
        for source in self._sources:
            while self._offset(source) < source.end and self._is_worth_reading(source):
                guard()
                if not (size := self._read(source, began)):
                    break
                unsaved += size
                if unsaved >= _SAVE_EVERY:
                    self._save(is_final=False)
                    unsaved = 0
        if unsaved or self._is_over > self._is_saved_as_final:
            self._save(self._is_over)

    def skip_to_the_end(self, size: int) -> None:
        """Read only about the last `size` bytes of each stream of the last attempt, and keep nothing."""
        self._collector, self._places, self._can_save = Collector(self._patterns), {}, False
        self._sources = [one for one in self._sources if one.attempt == self._sources[-1].attempt and not one.is_inner]
        for source in self._sources:
            self._places[source.key] = {"offset": max(source.end - size, 0), "is_cut": source.end > size}

    def series(self) -> dict[str, tuple[Key, track.Track]]:
        return self._collector.series()

    def last_values(self) -> dict[str, float]:
        return {name: one.last for name, (_, one) in self.series().items()}

    def is_tangled(self, key: Key) -> bool:
        """Whether several ranks may have written to a track, as all did in the logs of earlier releases."""
        return key.stream == SHARED and key.rank < 0 and streams.shared_rank(self._sources[0].folder) is None

    def points(self, key: Key, one: track.Track) -> array.array[float]:
        return untangled(one.points()) if self.is_tangled(key) else one.points()

    def _find_sources(self) -> list[_Source]:
        sources, attempts = [], self._folder.attempts()
        for attempt in attempts:
            top, is_finished = self._folder.attempt(attempt), self._is_over or attempt != attempts[-1]
            ranks = streams.ranks(top)
            for number in (SHARED, *ranks[:1], *ranks[1:][-1:], *ranks[1:-1]):
                folder, key = streams.folder_of(top, number), streams.key(attempt, number)
                is_inner = number in ranks[1:-1]
                sources.append(_Source(key, attempt, number, folder, log.end(folder), is_finished, is_inner))
        return sources

    def _began(self) -> float:
        first = [one for one in self._sources if one.attempt == self._sources[0].attempt]
        return min((at for one in first for _, at in log.read(one.folder, 0, 1).times), default=0.0)

    def _offset(self, source: _Source) -> int:
        return int(self._places[source.key]["offset"]) if source.key in self._places else 0

    def _is_worth_reading(self, source: _Source) -> bool:
        """With eight ranks that all print the same, most of the log adds nothing."""
        if not source.is_inner or self._offset(source) < _SAMPLE:
            return True
        speakers = {key.stream for key, _ in self.series().values()}
        return source.number in speakers or all(key.stream != source.number for key in self._collector.tracks)

    def _read(self, source: _Source, began: float) -> int:
        """Feed the whole lines of the next piece to the collector. Return how far that has moved the stream's place."""
        place = self._places.setdefault(source.key, {"offset": 0, "is_cut": False})
        stream, start = Stream(source.number, source.attempt), place["offset"]
        vars(stream).update(place.get("stream", {}))
        offset, rest, seconds = start, b"", 0.0
        while offset < source.end and offset - start < _CHUNK:
            piece = log.read(source.folder, offset, min(_CHUNK, source.end - offset))
            if not piece.data:
                break
            if piece.offset > offset:  # the size cap has dropped some, and a line that was cut may hold half a number
                rest, place["is_cut"] = b"", True
            offset = piece.offset + len(piece.data)
            for at, data in piece.timed():
                seconds = round(max(at - began, 0.0), 3) if at else seconds
                stop = max(map(data.rfind, _LINE_ENDS)) + 1
                if not stop:
                    rest += data
                    continue
                lines, rest = rest + data[:stop], data[stop:]
                if place["is_cut"]:
                    lines, place["is_cut"] = lines[min(lines.find(end) % len(lines) for end in _LINE_ENDS) :], False
                self._collector.feed(stream, lines, seconds)
        if len(rest) >= _CHUNK or place["is_cut"]:
            rest, place["is_cut"] = b"", True
        elif source.is_finished and offset >= source.end:
            self._collector.feed(stream, rest, seconds)
            rest = b""
        place.update(offset=offset - len(rest), stream=vars(stream))
        return int(place["offset"] - start)

    def _load(self) -> None:
        try:
            with open(f"{self._cache}/state", "rb") as file:
                self._is_saved_as_final = json.loads(file.readline()) is not None
                saved = json.loads(file.readline())
            self._collector.load(saved)
            self._places = saved["places"]
        except (OSError, ValueError, KeyError, TypeError):
            self._collector, self._is_saved_as_final = Collector(self._patterns, self._cache), False

    def _save(self, is_final: bool) -> None:
        if self._can_save:
            with contextlib.suppress(OSError):
                lines = self.last_values() if is_final else None, {**self._collector.save(), "places": self._places}
                text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
                records.write_atomically(f"{self._cache}/state", text.encode(), durable=False)
                track.remove_other_files(self._cache, list(self._collector.tracks.values()))


def known(number: float) -> float | None:
    return None if math.isnan(number) else number
