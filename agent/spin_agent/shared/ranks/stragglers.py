"""Finding a slow rank: the one that the others wait for at every step, and that waits for nobody itself.

A rank waits from when it enters a collective until the last member does. Waits that overlap, as with DDP's buckets,
count once. A rank that is late only because it waited in another group has that wait, so it is not blamed.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from spin_agent.shared.ranks.evidence import Clock, Finding, Profile, RankEvidence, Timeline
from spin_agent.shared.ranks.wording import name_ranks, name_time

_FEWEST_STEPS = 4
_LEAST_LAG, _LEAST_SHARE = 0.003, 0.1  # in seconds, and of a step
_MOST_STEPS = 0.7  # the share of steps in which a slow rank must be late; one long evaluation is not slowness
_NEVER = float("-inf")


class Stragglers(NamedTuple):
    waits: dict[int, float]  # the seconds of a typical step that each rank waits for others
    finding: Finding | None = None
    is_suspected: bool = False  # some rank seems slow, which a profile would confirm and explain


def find(ranks: Mapping[int, RankEvidence], clocks: Mapping[str, Clock]) -> Stragglers:
    by_step = _waits_by_step(ranks, clocks)
    waits = {rank: steps[len(steps) // 2] for rank, steps in by_step.items()}
    if len(waits) < 2:
        return Stragglers(waits)
    usual = _upper_median(list(waits.values()))
    step = _upper_median([ranks[rank]["step"] or 0.0 for rank in waits])
    least = max(_LEAST_LAG, _LEAST_SHARE * step)
    lags = {
        rank: usual - waits[rank]
        for rank, steps in by_step.items()
        if usual - waits[rank] >= least and steps[int(_MOST_STEPS * len(steps))] <= usual / 2
    }
    if not lags:
        return Stragglers(waits)
    lag = max(lags.values())
    slow = [ranks[rank] for rank in sorted(lags) if lags[rank] >= 0.75 * lag]
    others = [ranks[rank] for rank in waits if rank not in lags]
    if lag - _clock_error(slow, others, clocks) < least and not _waits_less(slow, others, lag / step):
        return Stragglers(waits, None, True)
    numbers = [one["rank"] for one in slow]
    text = f"{name_ranks(numbers)} arrive{'s' * (len(slow) == 1)} {name_time(lag)} after the others at every step"
    return Stragglers(waits, Finding("slow", numbers, text + _source(slow, others, lag / step)), True)


def _waits_by_step(ranks: Mapping[int, RankEvidence], clocks: Mapping[str, Clock]) -> dict[int, list[float]]:
    """Each rank's waits, sorted, in the steps that all have recorded. These loops run for every collective."""
    timelines = {rank: one["timeline"] for rank, one in ranks.items() if one["timeline"]}
    if len({timeline["is_timed"] for timeline in timelines.values()}) != 1:
        return {}
    offsets = {
        rank: 0.0 if timeline["is_timed"] else clocks.get(ranks[rank]["node"], Clock()).offset
        for rank, timeline in timelines.items()
    }
    arrivals: dict[str, dict[int, float]] = {}  # of the last member, by group and number
    covered: dict[str, tuple[int, int]] = {}
    for rank, timeline in timelines.items():
        for group, first, last in timeline["groups"]:
            low, high = covered.get(group, (first, last))
            covered[group] = max(low, first), min(high, last)
        latest, offset = [arrivals.setdefault(group, {}) for group, _, _ in timeline["groups"]], offsets[rank]
        for step in timeline["steps"]:
            for index, number, time in step:
                if time - offset > latest[index].get(number, _NEVER):
                    latest[index][number] = time - offset
    waits = {rank: _own_waits(timeline, offsets[rank], arrivals, covered) for rank, timeline in timelines.items()}
    return {rank: sorted(steps) for rank, steps in waits.items() if len(steps) >= _FEWEST_STEPS}


def _own_waits(
    timeline: Timeline,
    offset: float,
    arrivals: Mapping[str, Mapping[int, float]],
    covered: Mapping[str, tuple[int, int]],
) -> list[float]:
    latest = [arrivals[group] for group, _, _ in timeline["groups"]]
    spans = [covered[group] for group, _, _ in timeline["groups"]]
    waits, counted_until = [], _NEVER
    for step in timeline["steps"]:
        if step[0][1] < spans[step[0][0]][0] or step[-1][1] > spans[step[-1][0]][1]:
            continue
        if timeline["is_timed"]:
            waits.append(sum(latest[index][number] - time for index, number, time in step))
            continue
        total = 0.0
        for index, number, time in step:
            end = latest[index][number] + offset
            if end > counted_until:
                total += end - (time if time > counted_until else counted_until)
                counted_until = end
        waits.append(max(total, 0.0))
    return waits


def _clock_error(slow: Sequence[RankEvidence], others: Sequence[RankEvidence], clocks: Mapping[str, Clock]) -> float:
    """How much of the lag the clocks could account for. Ranks on one node share a clock."""
    theirs, rest = {one["node"] for one in slow}, {one["node"] for one in others}
    if theirs <= rest or any(one["timeline"] and one["timeline"]["is_timed"] for one in slow):
        return 0.0
    return sum(max(clocks.get(node, Clock()).error for node in nodes) for nodes in (theirs, rest))


def _waits_less(slow: Sequence[RankEvidence], others: Sequence[RankEvidence], share: float) -> bool:
    """Whether the profiles, which need no common clock, show the lag too."""
    own, usual = ([profile["pending"] for profile in _profiles(ranks)] for ranks in (slow, others))
    return bool(own and usual) and _upper_median(usual) - _upper_median(own) >= share / 2


def _source(slow: Sequence[RankEvidence], others: Sequence[RankEvidence], share: float) -> str:
    """Name the line at which the slow ranks spend the most time beyond what the others do."""
    if not (_profiles(slow) and _profiles(others)):
        return ""
    excess: dict[str, float] = {}
    for profiles, sign in ((_profiles(slow), 1), (_profiles(others), -1)):
        for profile in profiles:
            for place, spent in profile["places"].items():
                excess[place] = excess.get(place, 0.0) + sign * spent / len(profiles)
    most, place = max(((spent, place) for place, spent in excess.items()), default=(0.0, ""))
    if most < share / 5:
        return ", and no line of Python stands out: suspect the hardware"
    return f", {'mostly' if most >= share / 2 else 'partly'} from {place}"


def _profiles(ranks: Sequence[RankEvidence]) -> list[Profile]:
    return [one["profile"] for one in ranks if one["profile"]]


def _upper_median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
