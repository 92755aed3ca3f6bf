"""Deciding when a save is whole on all ranks. This does no I/O and reads no clock, so it can be simulated.

A pause proves nothing: a node may be slow to start its shard for longer than the script trains between saves. But
ranks train in step, so the files of a save are written equally often. Each rank counts the writes of each series
(see names.py), and a moment is a *cut* if no file is being written and all series that belong together are level.

- Series belong together if they are of one family, or had been written equally often at the last cut.
- A series that falls two saves behind does not belong after all.
- An attempt's first save is compared with the counts of the earlier attempts, which each generation carries.
- The very first has nothing to be compared with. If it has a shard, every rank must have written one, and a known
  framework's needs its last file. It is also *tentative* for some seconds, and is dropped if another new file turns up.
"""

from __future__ import annotations

import collections
import math
from typing import AbstractSet, Dict, Iterator, Literal, Mapping, Tuple, TypedDict

from spin_agent.jobs.checkpoints import names

PROBATION = 5.0
_FOR_A_FIRST_SAVE = 120.0  # a script may name its only file after rank 0, or differ from the last job's
_FOR_A_LIKELY_PARTNER = 30.0  # two files that have each been written once may have nothing to do with each other
_OUT_OF_STEP, _ONE_BEHIND = 10.0, 60.0  # seconds after which counts that are never level are taken to be offset
_SEVERAL = 3

# How a rank's processes ended: by succeeding, by saving when told to stop, or in any other way.
Ending = Literal["well", "saving", "badly"]
Series = Tuple[int, str]  # with the rank that writes it
Counts = Dict[Series, int]


class Activity(TypedDict):
    """What the script has done under the paths on one rank, in this attempt."""

    changes: int  # grows with every change to a file that is not a log
    log_changes: int
    unfinished: str | None  # a file that is being written, or may be torn
    writes: dict[str, int]  # finished writes by series, in the order in which they first began
    ending: Ending | None


def no_activity() -> Activity:
    return Activity(changes=0, log_changes=0, unfinished=None, writes={}, ending=None)


class Judge:
    def __init__(self, size: int, now: float, earlier: Counts, is_same_job: bool) -> None:
        """`earlier` are the counts of earlier attempts or jobs."""
        self.latest = {rank: no_activity() for rank in range(size)}
        self._cut = dict(self.latest)
        self._level: Counts = {}  # at the last cut
        self._earlier = earlier  # until their family has been part of a cut
        self._earlier_timeout = math.inf if is_same_job else _FOR_A_FIRST_SAVE
        self._irregular: set[Series] = set()
        self._fresh: set[Series] = set()  # those that make the last cut tentative
        self._fresh_at = self._confirmed_at = now
        self._uneven_since: float | None = None

    def hear(self, rank: int, activity: Activity) -> None:
        if _progress(activity) >= _progress(self.latest[rank]):
            self.latest[rank] = activity

    def has_changed(self, what: Literal["changes", "log_changes"] = "changes") -> bool:
        return any(activity[what] != self._cut[rank][what] for rank, activity in self.latest.items())

    def has_seen_a_save(self) -> bool:
        return bool(self._level)

    def counts(self) -> Counts:
        """What the next attempt is to know."""
        return {
            series: count for series, count in {**self._earlier, **self._level}.items() if series not in self._irregular
        }

    def obstacle(self, cut: Mapping[int, Activity], now: float) -> str | None:
        """Why these activities are not a whole save, or None if they are."""
        endings = {activity["ending"] for activity in cut.values()}
        if endings == {"well"}:
            return None
        since = now if self._uneven_since is None else self._uneven_since
        waited = now - since if endings == {None} else 0.0  # once a rank has ended, waiting proves nothing
        behind = next(self._behind(cut, waited), None)
        if behind or any(activity["unfinished"] for activity in cut.values()):
            self._uneven_since = since if behind else self._uneven_since
            unfinished = (f"{one['unfinished']} is unfinished" for one in cut.values() if one["unfinished"])
            return next(unfinished, behind)
        if not any(self._behind(cut, 0.0)):
            self._uneven_since = None
        return None

    def accept(self, cut: Mapping[int, Activity], now: float) -> None:
        counts = _counts(cut)
        new = {series for series, count in counts.items() if count == 1 and series not in self._level}
        for group in self._families(counts.keys()):
            if max(self._since_cut(counts, series) for series in group) >= 2:
                self._irregular.update(series for series in group if not self._since_cut(counts, series))
        if not self.is_tentative(now) or any(self._since_cut(counts, series) for series in self._fresh):
            self._fresh, self._confirmed_at = set(), now if not new or not self._fresh else self._confirmed_at
        if new and now - self._confirmed_at < _ONE_BEHIND:  # else every save has new names, such as hashes
            self._fresh, self._fresh_at = self._fresh | new, now
        self._level = {series: count for series, count in counts.items() if count}
        seen = {names.family(name) for _, name in self._level}
        self._earlier = {one: count for one, count in self._earlier.items() if names.family(one[1]) not in seen}
        self._cut, self._uneven_since = dict(cut), None

    def has_given_up(self, rank: int, name: str) -> bool:
        """Whether this rank has not written a series in this attempt, while another has again and again."""
        counts = [activity["writes"].get(name, 0) for activity in self._cut.values()]
        return max(counts) > 1 and not (rank < len(counts) and counts[rank]) and not names.is_occasional(name)

    def is_tentative(self, now: float) -> bool:
        return bool(self._fresh) and now < self._fresh_at + PROBATION

    def is_contradicted(self) -> bool:
        """Whether the last cut was tentative, and a rank has since begun a file that probably belongs to it."""
        return bool(self._fresh) and not _counts(self.latest).keys() <= self._level.keys()

    def confirm(self) -> None:
        self._fresh = set()

    def _since_cut(self, counts: Counts, series: Series) -> int:
        return counts.get(series, 0) - self._level.get(series, 0)

    def _behind(self, cut: Mapping[int, Activity], waited: float) -> Iterator[str]:
        counts, latest = _counts(cut), _counts(self.latest)
        if waited < _FOR_A_FIRST_SAVE:
            yield from self._lacking_in_a_first_save(counts, len(cut))
        earlier = self._earlier if waited < self._earlier_timeout else {}
        level = {series: count for series, count in self._level.items() if series in counts}
        for group in (
            *self._families(counts.keys() | earlier.keys()),
            *self._partners(level, cut, waited),
            *self._partners(earlier, cut, waited),
        ):
            written = {series: self._since_cut(counts, series) for series in group}
            most, values = max(written.values()), set(written.values())
            for series, count in written.items():
                if count + 1 in values:
                    is_behind = count < _SEVERAL or waited < _ONE_BEHIND
                else:  # if it is still being written, the ranks were merely looked at at different times
                    is_behind = count < most and bool(self._since_cut(latest, series)) and waited < _OUT_OF_STEP
                if is_behind:
                    yield f"the node of rank {series[0]} has not written its {names.shown(series[1])}"

    def _lacking_in_a_first_save(self, counts: Counts, size: int) -> Iterator[str]:
        shards = {series: count for series, count in counts.items() if names.is_shard(series[1])}
        if set(shards.values()) == {1} and self._level.keys().isdisjoint(shards):
            for rank in set(range(size)) - {rank for rank, _ in shards}:
                yield f"the node of rank {rank} has written no shard"
        written = {name for (_, name), count in counts.items() if count}
        for _, name in counts.keys() - self._level.keys() - self._earlier.keys():
            if (last := names.last_of_save(name)) and last not in written:
                yield f"no node has written {names.shown(last)}"

    def _families(self, among: AbstractSet[Series]) -> list[list[Series]]:
        """In a family that has been seen before, a new series has no count to be compared by."""
        known: dict[str, list[Series]] = collections.defaultdict(list)
        new: dict[str, list[Series]] = collections.defaultdict(list)
        for series in among - self._irregular:
            (known if series in self._level else new)[names.family(series[1])].append(series)
        return [*known.values(), *(group for family, group in new.items() if family not in known)]

    def _partners(self, level: Counts, cut: Mapping[int, Activity], waited: float) -> Iterator[list[Series]]:
        counts, by_count = _counts(cut), collections.defaultdict(list)
        for series, count in level.items():
            if not names.is_occasional(series[1]):
                by_count[count].append(series)
        if waited >= _FOR_A_LIKELY_PARTNER:
            by_count.pop(1, None)
        for count, group in by_count.items():
            written = {series for series in group if self._since_cut(counts, series)}
            writers = {rank for rank, _ in written}
            # What was written once, before the first save, is configuration. A save on TERM may be a smaller one.
            excused, begun = set(), set()
            for rank, name in group:
                if (rank, name) in written:
                    begun.add(rank)
                elif rank in writers and ((count == 1 and rank not in begun) or cut[rank]["ending"] == "saving"):
                    excused.add(name)
            yield [series for series in group if series in written or series[1] not in excused]


def _counts(activities: Mapping[int, Activity]) -> Counts:
    return {(rank, name): count for rank, one in activities.items() for name, count in one["writes"].items()}


def _progress(activity: Activity) -> tuple[bool, int, int]:
    return activity["ending"] is not None, activity["changes"], activity["log_changes"]
