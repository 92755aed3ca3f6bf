"""Finding a slow rank: the one that the others wait for at every step, and that waits for nobody itself.

A rank waits from when it enters a collective until the last member does. A rank that is late only because it waited in
another group has that wait, so it is not blamed.

A step's waits overlap if its collectives do not block, as with NCCL and with DDP's buckets. So the longest one counts.
Their sum would also multiply any error of the clocks, and is believed only if a profile shows the ranks blocked.
"""

from __future__ import annotations

import collections
from statistics import median_high, median_low
from typing import Callable, List, Literal, Mapping, NamedTuple, Sequence

from spin_agent.shared.ranks.evidence import Clock, Finding, Profile, RankEvidence, Timeline
from spin_agent.shared.ranks.wording import name_ranks, name_time

_FEWEST_STEPS = 4
_LEAST_LAG, _LEAST_SHARE = 0.003, 0.1  # in seconds, and of a step

_Combine = Callable[[List[float]], float]  # makes one figure of a step's: `max` or `sum`


class Stragglers(NamedTuple):
    waits: dict[int, float]  # the seconds of a typical step that each rank waits for others
    finding: Finding | None = None
    is_suspected: bool = False  # some rank seems slow, which a profile would confirm and explain


class _Lag(NamedTuple):
    slow: list[RankEvidence]
    others: list[RankEvidence]  # that wait for them
    seconds: float
    step: float


class _Arrivals:
    """When the members of each group entered each collective, by a common clock."""

    def __init__(self, timelines: Mapping[int, Timeline], offsets: Mapping[int, float]) -> None:
        times: dict[str, dict[int, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        covered: dict[str, tuple[int, int]] = {}
        for rank, timeline in timelines.items():
            for group, first, last in timeline["groups"]:
                low, high = covered.get(group, (first, last))
                covered[group] = max(low, first), min(high, last)
            tables, offset = [times[group] for group, _, _ in timeline["groups"]], offsets[rank]
            for step in timeline["steps"]:
                for index, number, time in step:
                    tables[index][number].append(time - offset)
        self._last = {group: {n: max(found) for n, found in table.items()} for group, table in times.items()}
        self._median = {group: {n: median_low(found) for n, found in table.items()} for group, table in times.items()}
        self._timelines, self._offsets = timelines, offsets
        self._steps = {rank: _steps_within(timeline, covered) for rank, timeline in timelines.items()}
        # For each rank, how long it waited for the last member in each step. Sorted.
        self.waits: dict[_Combine, dict[int, list[float]]] = {max: {}, sum: {}}
        for rank, steps in self._steps.items():
            lasts, offset = self._tables(self._last, rank), offsets[rank]
            if waited := [[lasts[index][number] + offset - time for index, number, time in step] for step in steps]:
                for combine, waits in self.waits.items():
                    waits[rank] = sorted(map(combine, waited))

    def lags(self, rank: int, combine: _Combine) -> list[float]:
        """How long after the median member a rank came in each step. Sorted."""
        tables, offset = self._tables(self._median, rank), self._offsets[rank]
        return sorted(
            combine([time - offset - tables[index][number] for index, number, time in step])
            for step in self._steps[rank]
        )

    def _tables(self, times: Mapping[str, dict[int, float]], rank: int) -> list[dict[int, float]]:
        return [times[group] for group, _, _ in self._timelines[rank]["groups"]]


def _steps_within(timeline: Timeline, covered: Mapping[str, tuple[int, int]]) -> list[list[tuple[int, int, float]]]:
    """The steps that all members have recorded, if they are enough to go by."""
    spans = [covered[group] for group, _, _ in timeline["groups"]]
    steps = [
        one for one in timeline["steps"] if spans[one[0][0]][0] <= one[0][1] and one[-1][1] <= spans[one[-1][0]][1]
    ]
    return steps if len(steps) >= _FEWEST_STEPS else []


def find(ranks: Mapping[int, RankEvidence], clocks: Mapping[str, Clock]) -> Stragglers:
    timelines = {rank: one["timeline"] for rank, one in ranks.items() if one["timeline"]}
    kinds = {timeline["is_timed"] for timeline in timelines.values()}
    if len(kinds) != 1:
        return Stragglers({})
    (is_timed,) = kinds
    offsets = {rank: 0.0 if is_timed else clocks.get(ranks[rank]["node"], Clock()).offset for rank in timelines}
    arrivals = _Arrivals(timelines, offsets)
    if is_timed:  # the GPU runs one collective after another, and times them by itself
        return _conclude(*_lag(ranks, arrivals, sum), is_sure=True)

    waits, lag = _lag(ranks, arrivals, max)
    if lag and (lag.seconds - _clock_error(lag, clocks) >= _least(lag.step) or _profiles_agree(lag, "pending")):
        return _conclude(waits, lag, is_sure=True)
    summed, in_parts = _lag(ranks, arrivals, sum)
    if in_parts and _profiles_agree(in_parts, "blocked"):
        return _conclude(summed, in_parts, is_sure=True)
    return _conclude(waits, lag or in_parts, is_sure=False)


def _lag(
    ranks: Mapping[int, RankEvidence], arrivals: _Arrivals, combine: _Combine
) -> tuple[dict[int, float], _Lag | None]:
    """Each rank's typical wait, and who lags.

    In three steps out of four that rank must be late, and wait for less than half of its lag. One that is late only
    because it waited in another group waits for all of it.
    """
    waits = arrivals.waits[combine]
    typical = {rank: steps[len(steps) // 2] for rank, steps in waits.items()}
    step = median_high([ranks[rank]["step"] or 0.0 for rank in waits] or [0.0])
    longest, lags = max(typical.values(), default=0.0), {}
    if not step or longest < _least(step):
        return typical, None
    for rank, steps in waits.items():
        if (wait := steps[3 * len(steps) // 4]) <= longest / 2:
            late = arrivals.lags(rank, combine)
            lag = late[len(late) // 2]
            if lag >= _least(step) and late[len(late) // 4] >= lag / 2 and wait <= lag / 2:
                lags[rank] = lag
    most = max(lags.values(), default=0.0)
    slow = [ranks[rank] for rank, lag in lags.items() if lag >= 0.75 * most]
    others = [ranks[rank] for rank, wait in typical.items() if wait >= most / 2]
    return typical, _Lag(slow, others, most, step) if slow and others else None


def _least(step: float) -> float:
    return max(_LEAST_LAG, _LEAST_SHARE * step)


def _clock_error(lag: _Lag, clocks: Mapping[str, Clock]) -> float:
    """How much of the lag the clocks could account for. Ranks on one node share a clock."""
    theirs, rest = {one["node"] for one in lag.slow}, {one["node"] for one in lag.others}
    if theirs <= rest:
        return 0.0
    return sum(max(clocks.get(node, Clock()).error for node in nodes) for nodes in (theirs, rest))


def _profiles_agree(lag: _Lag, measure: Literal["pending", "blocked"]) -> bool:
    """Whether the profiles, which need no common clock, show the lag too."""
    own, usual = ([profile[measure] for profile in _profiles(ranks)] for ranks in (lag.slow, lag.others))
    return bool(own and usual) and median_high(usual) - median_high(own) >= lag.seconds / lag.step / 2


def _conclude(waits: dict[int, float], lag: _Lag | None, is_sure: bool) -> Stragglers:
    if not (lag and is_sure):
        return Stragglers(waits, None, lag is not None)
    slow = [one["rank"] for one in lag.slow]
    text = f"{name_ranks(slow)} arrive{'s' * (len(slow) == 1)} {name_time(lag.seconds)} after the others at every step"
    return Stragglers(waits, Finding("slow", slow, text + _source(lag)), True)


def _source(lag: _Lag) -> str:
    """Name the line at which the slow ranks spend the most time beyond what the others do."""
    slow, others = _profiles(lag.slow), _profiles(lag.others)
    if not (slow and others):
        return ""
    excess: dict[str, float] = {}
    for profiles, sign in ((slow, 1), (others, -1)):
        for profile in profiles:
            for place, share in profile["places"].items():
                excess[place] = excess.get(place, 0.0) + sign * share * lag.step / len(profiles)
    seconds, place = max(((seconds, place) for place, seconds in excess.items()), default=(0.0, ""))
    if seconds < lag.seconds / 5:
        return ", and no line of Python stands out: suspect the hardware"
    return f", {'mostly' if seconds >= lag.seconds / 2 else 'partly'} from {place}"


def _profiles(ranks: Sequence[RankEvidence]) -> list[Profile]:
    return [one["profile"] for one in ranks if one["profile"]]
