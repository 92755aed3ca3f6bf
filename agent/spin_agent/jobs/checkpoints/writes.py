"""One rank's account of the script's writes. It is told what happens to files, and does no I/O itself.

A file is closed when its writer has finished, but also when that raises an exception or dies. So a closed file stays
*suspect* for a time if it looks torn, or if a process died just then and nothing shows that it is whole. The time runs
only while the job does: a file that is suspect when the job fails is not part of any save.

A *log* is a file that grows or stays open. It is copied as it is, and never holds up a save.
"""

from __future__ import annotations

import collections
from typing import Callable, NamedTuple

from spin_agent.jobs.checkpoints import names
from spin_agent.jobs.checkpoints.formats import Content
from spin_agent.jobs.checkpoints.judge import Activity, Ending

# Seconds for which a file is suspect.
_BRIEFLY = 5.0
_UNTIL_FAILURE = 60.0  # a script can be slow to exit after an exception, and torchrun can take 30 s more
_LONG = 600.0
_LARGE = 1 << 20  # smaller files often shrink for no reason
_JITTER = 16  # bytes by which saves of one model differ, as the step's number grows
_RENAMED_WITHIN = 2.0  # a file that is gone this soon had a temporary name
_HELD_OPEN, _IDLE = 5.0, 60.0
_BLOCK = 4096
_ALL = ""  # stands for a series when the script has deleted all its files


class _Suspect(NamedTuple):
    path: str
    until: float
    unless_saving: bool = False  # it is whole after all if the job ends within its grace period


class _Open(NamedTuple):
    since: float
    counts: dict[str, int] | None  # the counts when it was first found to be held open


class Writes:
    def __init__(self, series_of: Callable[[str], str]) -> None:
        self.logs: set[str] = set()
        self.open: dict[str, _Open] = {}
        self.changes = self.log_changes = 0
        self.terminated_at = float("inf")
        self._series_of = series_of
        self._counts: dict[str, int] = {}
        self._times_written: dict[str, int] = {}  # by path
        self._most_written: dict[str, int] = {}  # by series
        self._members: collections.defaultdict[str, set[str]] = collections.defaultdict(set)  # each series' files
        self._contents: dict[str, Content] = {}  # when last finished, by path and by series
        self._suspects: dict[str, _Suspect] = {}  # by series
        self._sizes: dict[str, list[int]] = {}  # the last few of each series
        self._began: dict[str, float] = {}
        self._finished_at: dict[str, float] = {}
        self.ending: Ending | None = None

    def activity(self) -> Activity:
        unfinished = next(iter(self.open), None) or next((one.path for one in self._suspects.values()), None)
        return Activity(
            changes=self.changes,
            log_changes=self.log_changes,
            unfinished=unfinished,
            writes=dict(self._counts),
            ending=self.ending,
        )

    def earlier(self, path: str) -> Content | None:
        return self._contents.get(path)

    def found(self, path: str, size: int, is_log: bool) -> None:
        """Note a file that was there before the attempt."""
        if is_log:
            self.logs.add(path)
        else:
            self._members[self._series_of(path)].add(path)
            self._contents[path] = self._contents[self._series_of(path)] = Content(size, None, b"", False)

    def modified(self, path: str, now: float) -> None:
        if path in self.logs:
            self.log_changes += 1
        elif path not in self.open:
            self.changes += 1
            self.open[path], self._began[path] = _Open(now, None), now
            self._counts.setdefault(self._series_of(path), 0)

    def closed(self, path: str, now: float) -> None:
        """Count a finished write. `examine` must follow, though one call will do for several writes."""
        if self.open.pop(path, None) is None:
            return
        series = self._series_of(path)
        self.changes += 1
        self._suspects.pop(_ALL, None)
        self._members[series].add(path)
        self._finished_at[path] = now
        times = self._times_written[path] = self._times_written.get(path, 0) + 1
        # Several files of one series that are all overwritten, such as w0.pt and w1.pt, are one more save.
        if times == 1 or times > self._most_written.get(series, 1):
            self._counts[series] = self._counts.get(series, 0) + 1
            self._most_written[series] = max(times, self._most_written.get(series, 1))

    def examine(
        self, path: str, content: Content, has_grown: bool, is_trusted: bool, by_death: bool, now: float
    ) -> None:
        """Judge a closed file. `is_trusted` if it was renamed into place, which a script does only when it is whole."""
        series, own = self._series_of(path), self._contents.get(path)
        if path in self.logs:
            # A file that was rewritten, or was only slow to be written, is no log after all.
            is_rewritten = own and own.size and not has_grown and content != own
            if not (is_rewritten or content.is_whole) or (names.is_log(path) and not is_rewritten):
                self._contents[path] = content
                return
            self.logs.remove(path)
            self.modified(path, now)
            self.closed(path, now)
        elif has_grown and own and (own.is_text or names.is_log(path)) and not is_trusted:
            self._make_log(path)
            self._contents[path] = content
            return
        earlier, sizes = own or self._contents.get(series), self._sizes.get(series, [])
        self._contents[path] = self._contents[series] = content
        self._sizes[series] = [*sizes[-15:], content.size]
        # The series' last file is no longer suspect, unless the same death may have closed both.
        suspect = self._suspects.pop(series, None)
        if suspect and suspect.path != path and by_death and not (earlier and earlier.size == content.size):
            self._suspects[series] = suspect
        if is_trusted:
            return
        seconds = _doubt(path, content, earlier, sizes)
        if by_death and not seconds and not _is_surely_whole(path, content, earlier, in_place=own is not None):
            is_answer_to_term = self._began.get(path, now) >= self.terminated_at
            self._suspects[series] = _Suspect(path, now + _UNTIL_FAILURE, unless_saving=is_answer_to_term)
        elif seconds:
            self._suspects[series] = _Suspect(path, now + max(seconds, _UNTIL_FAILURE if by_death else 0))

    def held_open(self, path: str, content: Content, is_appending: bool, idle: float, now: float) -> None:
        """Decide whether a file that stays open is a log, or a save that is still being written."""
        since, counts = self.open[path]
        self.open[path] = _Open(since, counts := dict(self._counts) if counts is None else counts)
        series = self._series_of(path)
        if content.is_whole is not None or (series in self._contents and not is_appending):
            return
        # Only a save that is at least as large counts, since a small status file may be rewritten all the time.
        saves_since = [
            count - counts.get(name, 0)
            for name, count in self._counts.items()
            if name in self._contents and self._contents[name].size >= content.size
        ]
        is_passed = max(saves_since, default=0) >= (1 if idle >= _IDLE else 2)
        is_named = names.is_log(path) or is_appending
        if is_named or (now - since >= _HELD_OPEN and (content.is_text or is_passed)):
            self._make_log(path)

    def removed(self, path: str, now: float) -> None:
        series = self._series_of(path)
        if path in self.logs:
            self.log_changes += 1
        else:
            self.changes += 1
        members = self._members[series]
        was_last = members == {path}
        is_recent = path in self.open or now - self._finished_at.get(path, -_RENAMED_WITHIN) < _RENAMED_WITHIN
        self.forget(path)
        if not members and is_recent and self._counts.get(series, 0) <= 1:
            self._forget_series(series)
        elif was_last:  # the script may delete its only save before it writes the next
            self._suspects[series] = _Suspect(path, now + _BRIEFLY)
        if was_last and not is_recent and not any(self._members.values()):
            self._suspects[_ALL] = _Suspect(path, now + _LONG)

    def forget(self, path: str) -> None:
        series = self._series_of(path)
        self._members[series].discard(path)
        self.logs.discard(path)
        for by_path in (self.open, self._times_written, self._began, self._finished_at, self._contents):
            by_path.pop(path, None)
        if series in self._suspects and self._suspects[series].path == path:
            del self._suspects[series]

    def pass_time(self, now: float, has_died: bool = False) -> None:
        for series, suspect in list(self._suspects.items()):
            if has_died:  # the exception that cut the file short may have ended its writer
                until = self._finished_at.get(suspect.path, 0.0) + _UNTIL_FAILURE
                self._suspects[series] = suspect._replace(until=max(suspect.until, until))
            elif suspect.until <= now:
                del self._suspects[series]
                self.changes += 1

    def end(self, succeeded: bool, was_killed: bool, now: float) -> None:
        """Note that no process is left. `was_killed` if some outlasted their grace period."""
        has_saved = any(began >= self.terminated_at for began in self._began.values())
        self.ending = "well" if succeeded else "saving" if has_saved and not was_killed else "badly"
        if self.ending != "badly":
            self._suspects = {name: one for name, one in self._suspects.items() if not (succeeded or one.unless_saving)}

    def _make_log(self, path: str) -> None:
        self.forget(path)
        self.logs.add(path)
        self.changes += 1
        if not self._members[self._series_of(path)]:
            self._forget_series(self._series_of(path))

    def _forget_series(self, series: str) -> None:
        for by_series in (self._counts, self._most_written, self._members, self._sizes, self._contents):
            by_series.pop(series, None)


def _doubt(path: str, content: Content, earlier: Content | None, sizes: list[int]) -> float:
    """For how long a file is suspect because it looks torn."""
    if content.is_whole is False and (earlier is None or earlier.is_whole is not False):
        return _LONG
    # A zip file can be torn and still valid: torch.save ends it properly when an exception passes through.
    if earlier is None or _is_whole_json(path, content):
        return 0.0
    if content.size >= 0.9 * earlier.size:
        has_shrunk = content.size < earlier.size - _JITTER and content.size not in sizes
        return _BRIEFLY if has_shrunk and earlier.size >= _LARGE and not content.is_whole else 0.0
    is_usual = any(0.99 * size <= content.size <= 1.01 * size for size in sizes)
    return 0.0 if is_usual else _UNTIL_FAILURE if earlier.size >= _LARGE else _BRIEFLY


def _is_surely_whole(path: str, content: Content, earlier: Content | None, in_place: bool) -> bool:
    if names.is_log(path) or _is_whole_json(path, content):
        return True
    if earlier is None or content.size < 0.99 * earlier.size:
        return earlier is None and bool(content.is_whole)
    # A file that is overwritten without being truncated has its full size all along, but gets its new end last.
    has_old_end = in_place and content.size > _BLOCK and content.tail == earlier.tail
    return bool(content.is_whole) or (abs(content.size - earlier.size) <= _JITTER and not has_old_end)


def _is_whole_json(path: str, content: Content) -> bool:
    return bool(content.is_whole) and path.endswith(".json")
