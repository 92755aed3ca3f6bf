"""Why ranks wait: one has not come, they have called different collectives, or all have come and nothing moves.

A rank waits in its oldest unfinished collective. With NCCL it may have entered later ones too, but those are queued
behind it. A rank that is missing from one collective because it waits in another is a victim, so the blame goes to the
missing ranks that wait for nobody. Only durations are compared, so the nodes' clocks do not matter.
"""

from __future__ import annotations

import collections
from typing import Iterable, Mapping, NamedTuple, Sequence

from spin_agent.shared.ranks.evidence import STANDSTILL, Collective, Finding, RankEvidence, unrecorded
from spin_agent.shared.ranks.wording import (
    has,
    name_collective,
    name_line,
    name_place,
    name_ranks,
    name_time,
    name_with_nodes,
)

# Seconds for which the others must have waited before it counts as a hang.
THRESHOLD = 10.0
_FOR_RANK_0 = 20.0  # it often has work of its own
_AT_START = 30.0
_FOR_A_LONG_TASK = _FOR_THE_NETWORK = 60.0
_WHILE_BUSY = 600.0

_POINT_TO_POINT = ("send", "recv", "coalesced")


class Wait(NamedTuple):
    """The ranks that wait at the same point."""

    collective: Collective
    ranks: list[RankEvidence]
    missing: list[int]

    @property
    def seconds(self) -> float:
        return max(one["still"] for one in self.ranks)


class Result(NamedTuple):
    finding: Finding | None = None
    note: str | None = None  # says who waits for whom, if that is no finding yet


def find(ranks: Mapping[int, RankEvidence], has_failed: bool) -> Result:
    """If the job `has_failed` from waiting, any wait was too long."""
    waiting = _waiting(ranks)
    waits = _waits(ranks, waiting)
    if not waits:
        return Result()
    if paused := [one for one in ranks.values() if one["condition"] == "paused"]:
        return Result(note=f"the others wait while {name_ranks([one['rank'] for one in paused])} is paused")
    for wait in waits:
        if wait.collective["group"] and (finding := _disagreement(wait)):
            return Result(finding)

    for wait in waits:
        if absent := _absent(wait, ranks, waiting):
            overdue = [one for one in absent if has_failed or wait.seconds >= _threshold(one, wait, len(absent))]
            message = _describe_absence(overdue or absent, wait, len(ranks) - len(absent), len(waiting))
            if overdue:
                return Result(Finding("hang", [one["rank"] for one in overdue], message))
            return Result(note=f"not yet a hang: {message}")

    finding, threshold = _without_absentee(waits, ranks)
    usual = max(one["usual_pause"] for wait in waits for one in wait.ranks)
    is_overdue = has_failed or max(wait.seconds for wait in waits) >= _at_least(threshold, usual)
    return Result(finding if is_overdue else None)


def _waiting(ranks: Mapping[int, RankEvidence]) -> dict[int, Collective]:
    still = [one for one in ranks.values() if one["still"] >= STANDSTILL]
    waiting = {one["rank"]: one["waiting"] for one in still if one["waiting"]}
    if waiting:
        return waiting
    # NCCL waits at the next use of a tensor, in anyone's code. Without the recorder, go by where most ranks are.
    places = [(name_line(one["place"]), one["rank"]) for one in still if one["place"] and one["is_recorded"] is False]
    for place, count in collections.Counter(place for place, _ in places).most_common(1):
        if len(ranks) / 2 < count < len(ranks):
            return {rank: unrecorded(place) for other, rank in places if other == place}
    return {}


def _waits(ranks: Mapping[int, RankEvidence], waiting: Mapping[int, Collective]) -> list[Wait]:
    """Those whose members are known come first, and of those the one with the most ranks."""
    points: dict[tuple[str, int | None], list[RankEvidence]] = {}
    for rank, collective in waiting.items():
        points.setdefault((collective["group"] or collective["op"], collective["number"]), []).append(ranks[rank])
    world = range(max((one["world"] or 0 for one in ranks.values()), default=0))
    waits = []
    for (group, number), there in points.items():
        collective, present = waiting[there[0]["rank"]], {one["rank"] for one in there}
        members = [rank for run in collective["members"] for rank in range(*run)] or world
        missing = [rank for rank in members if rank not in present]
        if number is not None:
            missing = [rank for rank in missing if not _has_passed(ranks.get(rank), group, number)]
        waits.append(Wait(collective, there, missing))
    return sorted(waits, key=lambda wait: (wait.collective["group"] is None, -len(wait.ranks)))


def _has_passed(rank: RankEvidence | None, group: str, number: int) -> bool:
    if rank is None or rank["entered"].get(group, 0) < number:
        return False
    own = rank["waiting"]
    return own is None or (own["group"] == group and (own["number"] or 0) > number)


def _absent(wait: Wait, ranks: Mapping[int, RankEvidence], waiting: Mapping[int, Collective]) -> list[RankEvidence]:
    """The missing ranks that wait for nobody, without those that may be innocent if there are others."""
    absent = [ranks[rank] for rank in wait.missing if rank in ranks and rank not in waiting]

    def may_be_innocent(one: RankEvidence) -> bool:
        if one["condition"] == "silent":  # it may have entered since it last answered
            return one["is_in_call"] or (one["place"] is not None and one["place"] == wait.ranks[0]["place"])
        return one["condition"] == "exited" and wait.collective["group"] is None  # it may have had no part in this

    return [one for one in absent if not may_be_innocent(one)] or absent


def _threshold(absent: RankEvidence, wait: Wait, count: int) -> float:
    if absent["activity"] == "busy" or absent["still"] < min(wait.seconds / 2, THRESHOLD):
        threshold = _WHILE_BUSY
    elif absent["activity"] == "long-task":
        threshold = _FOR_A_LONG_TASK
    elif _is_starting(wait.ranks[0]) or (absent["condition"] == "running" and _is_starting(absent)):
        threshold = _AT_START
    else:
        threshold = _FOR_RANK_0 if absent["rank"] == 0 and count == 1 else THRESHOLD
    return _at_least(threshold, wait.ranks[0]["usual_pause"])


def _is_starting(one: RankEvidence) -> bool:
    return one["condition"] == "starting" or bool(one["is_recorded"] and one["step"] is None)


def _at_least(threshold: float, usual_pause: float) -> float:
    return max(threshold, min(1.5 * usual_pause, _WHILE_BUSY))


def _describe_absence(absent: Sequence[RankEvidence], wait: Wait, others: int, waiting: int) -> str:
    count = len(wait.ranks)
    who = f"the other {count}" if count == others > 1 else name_ranks([one["rank"] for one in wait.ranks])
    text = (
        f"{name_with_nodes(absent)} {has(len(absent))} not entered {name_collective(wait.collective)}, "
        f"which {who} {has(count)} waited in for {name_time(wait.seconds)}"
    )
    if waiting > count:
        text += f" ({waiting - count} more wait{'s' * (waiting - count == 1)} elsewhere)"
    return f"{text}; {'it' if len(absent) == 1 else name_ranks([absent[0]['rank']])} {_whereabouts(absent[0])}"


def _whereabouts(one: RankEvidence) -> str:
    if one["condition"] == "exited":
        return "has exited"
    if one["condition"] == "raised":
        return f"raised an exception{' in ' + name_place(one['place']) if one['place'] else ''}, and has not exited"
    if one["place"] is None:
        return "does not answer: it holds the GIL, is stopped, or is stuck in the kernel"
    how = " at work" if one["activity"] == "busy" else ""
    return f"is{how} in {name_place(one['place'])}" + (", and holds the GIL" if one["condition"] == "silent" else "")


def _disagreement(wait: Wait) -> Finding | None:
    """The ranks have made different calls under one number."""
    calls: dict[tuple[str, int | None], list[RankEvidence]] = {}
    for one in wait.ranks:
        if own := one["waiting"]:
            calls.setdefault((own["op"], own["elements"]), []).append(one)
    if len(calls) < 2:
        return None
    *_, (usual, majority) = sorted(calls.items(), key=lambda item: (len(item[1]), not _is_new(item[1])))
    (op, elements), odd = min((item for item in calls.items() if item[1] is not majority), key=lambda i: len(i[1]))
    if op == usual[0]:
        return _mismatch(odd, f"{op} on {elements} elements", f"the others give it {usual[1]}")
    return _mismatch(odd, op, f"the others call {usual[0]}")


def _without_absentee(waits: Sequence[Wait], ranks: Mapping[int, RankEvidence]) -> tuple[Finding, float]:
    """Every rank that is missing somewhere waits elsewhere, or has given no evidence. Also return the threshold."""
    for wait in waits:
        if unknown := [rank for rank in wait.missing if rank not in ranks]:
            who = name_ranks([one["rank"] for one in wait.ranks])
            text = (
                f"{who} {has(len(wait.ranks))} waited in {name_collective(wait.collective)} for "
                f"{name_time(wait.seconds)}, and there is no word from {name_ranks(unknown)}"
            )
            return Finding("hang", unknown, text), _AT_START
    complete = next((wait for wait in waits if not wait.missing), None)
    if complete or all(op in _POINT_TO_POINT for op in _ops(waits)):
        return _stuck(complete or waits[0]), _FOR_THE_NETWORK

    # They wait for each other. The odd call is the one that the smallest share of its members has made.
    def share(wait: Wait) -> tuple[float, bool]:
        return len(wait.ranks) / (len(wait.ranks) + len(wait.missing)), not _is_new(wait.ranks)

    odd = min(waits, key=share)
    usual = max((wait for wait in waits if wait is not odd), key=share, default=None)
    if usual is None or (len(_ops(waits)) == 1 and not (odd.collective["group"] and usual.collective["group"])):
        return _stuck(waits[0]), _FOR_THE_NETWORK
    own, other = odd.collective["op"], usual.collective["op"]
    return _mismatch(odd.ranks, own, f"the others call {other}{' on another group' * (own == other)}"), THRESHOLD


def _stuck(wait: Wait) -> Finding:
    name, time = name_collective(wait.collective), name_time(wait.seconds)
    behind = [one for one in wait.ranks if not (one["waiting"] and one["waiting"]["has_started"])]
    if 0 < len(behind) < len(wait.ranks):
        place = f"; its Python is in {name_place(behind[0]['place'])}" if behind[0]["place"] else ""
        text = f"the GPU of {name_with_nodes(behind)} has not reached {name}, which the others began {time} ago{place}"
        return Finding("hang", [one["rank"] for one in behind], text)
    who = f"{name_ranks([one['rank'] for one in wait.ranks])} {has(len(wait.ranks))}"
    return Finding("hang", [], f"{who} been in {name} for {time}, and no rank is missing: suspect the network or a GPU")


def _mismatch(odd: Sequence[RankEvidence], call: str, others: str) -> Finding:
    ranks, place = [one["rank"] for one in odd], odd[0]["place"]
    if place is None or odd[0]["is_in_call"]:
        text = f"{name_ranks(ranks)} called {call}{f' at {name_line(place)}' if place else ''} where {others}"
    else:  # the call did not block, and its Python has gone on
        text = f"{name_ranks(ranks)} called {call} where {others}, and then came to {name_line(place)}"
    return Finding("mismatch", ranks, text)


def _is_new(ranks: Sequence[RankEvidence]) -> bool:
    own = ranks[0]["waiting"]
    return own is not None and own["is_new"]


def _ops(waits: Iterable[Wait]) -> set[str]:
    return {wait.collective["op"] for wait in waits}
