"""Finding a slow rank: the one that the others wait for at every step, and that waits for nobody itself.

A rank waits from when it enters a collective until the last member does. A rank that is late only because it waited in
another group has that wait, so it is not blamed.

A step's waits overlap if its collectives do not block, as with NCCL and with DDP's buckets. So the longest one counts.
Their sum would also multiply any error of the clocks, and is believed only if a profile shows the ranks blocked.
"""

from __future__ import annotations

from typing import Literal, Mapping, NamedTuple, Sequence

from spin_agent.shared.ranks.evidence import Clock, Finding, Profile, RankEvidence, Timeline
from spin_agent.shared.ranks.wording import name_ranks, name_time

_FEWEST_STEPS = 4
_LEAST_LAG, _LEAST_SHARE = 0.003, 0.1  # in seconds, and of a step
_MOST_STEPS = 0.75  # the share of steps in which a slow rank must be late; one long evaluation is not slowness
_NEVER = float("-inf")


class Stragglers(NamedTuple):
    waits: dict[int, float]  # the seconds of a typical step that each rank waits for others
    finding: Finding | None = None
    is_suspected: bool = False  # some rank seems slow, which a profile would confirm and explain


class _Lag(NamedTuple):
    slow: list[RankEvidence]
    others: list[RankEvidence]
    seconds: float
    step: float


def find(ranks: Mapping[int, RankEvidence], clocks: Mapping[str, Clock]) -> Stragglers:
    timelines = {rank: one["timeline"] for rank, one in ranks.items() if one["timeline"]}
    kinds = {timeline["is_timed"] for timeline in timelines.values()}
    if len(kinds) != 1:
        return Stragglers({})
    (is_timed,) = kinds
    offsets = {rank: 0.0 if is_timed else clocks.get(ranks[rank]["node"], Clock()).offset for rank in timelines}
    longest, summed = _waits(timelines, offsets)
    if is_timed:  # the GPU runs one collective after another, and times them by itself
        return _conclude(summed, _lag(ranks, summed), is_sure=True)

    lag = _lag(ranks, longest)
    if lag and (lag.seconds - _clock_error(lag, clocks) >= _least(lag.step) or _profiles_agree(lag, "pending")):
        return _conclude(longest, lag, is_sure=True)
    in_parts = _lag(ranks, summed)
    if in_parts and _profiles_agree(in_parts, "blocked"):
        return _conclude(summed, in_parts, is_sure=True)
    return _conclude(longest, lag or in_parts, is_sure=False)


def _waits(
    timelines: Mapping[int, Timeline], offsets: Mapping[int, float]
) -> tuple[dict[int, list[float]], dict[int, list[float]]]:
    """For each rank, the longest wait and the sum of the waits in each step that all have recorded. Both are sorted."""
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

    longest, summed = {}, {}
    for rank, timeline in timelines.items():
        latest, offset = [arrivals[group] for group, _, _ in timeline["groups"]], offsets[rank]
        spans = [covered[group] for group, _, _ in timeline["groups"]]
        steps = [
            [latest[index][number] - (time - offset) for index, number, time in step]
            for step in timeline["steps"]
            if step[0][1] >= spans[step[0][0]][0] and step[-1][1] <= spans[step[-1][0]][1]
        ]
        if len(steps) >= _FEWEST_STEPS:
            longest[rank], summed[rank] = sorted(map(max, steps)), sorted(map(sum, steps))
    return longest, summed


def _lag(ranks: Mapping[int, RankEvidence], waits: Mapping[int, Sequence[float]]) -> _Lag | None:
    if len(waits) < 2:
        return None
    typical = _typical(waits)
    usual = _upper_median(list(typical.values()))
    step = _upper_median([ranks[rank]["step"] or 0.0 for rank in waits])
    lags = {
        rank: usual - typical[rank]
        for rank, steps in waits.items()
        if usual - typical[rank] >= _least(step) and steps[int(_MOST_STEPS * len(steps))] <= usual / 4
    }
    if not (lags and step):
        return None
    most = max(lags.values())
    slow = [ranks[rank] for rank, lag in lags.items() if lag >= 0.75 * most]
    return _Lag(slow, [ranks[rank] for rank in waits if rank not in lags], most, step)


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
    return bool(own and usual) and _upper_median(usual) - _upper_median(own) >= lag.seconds / lag.step / 2


def _conclude(waits: Mapping[int, Sequence[float]], lag: _Lag | None, is_sure: bool) -> Stragglers:
    if not (lag and is_sure):
        return Stragglers(_typical(waits), None, lag is not None)
    slow = [one["rank"] for one in lag.slow]
    text = f"{name_ranks(slow)} arrive{'s' * (len(slow) == 1)} {name_time(lag.seconds)} after the others at every step"
    return Stragglers(_typical(waits), Finding("slow", slow, text + _source(lag)), True)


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


def _typical(waits: Mapping[int, Sequence[float]]) -> dict[int, float]:
    return {rank: steps[len(steps) // 2] for rank, steps in waits.items()}


def _upper_median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
