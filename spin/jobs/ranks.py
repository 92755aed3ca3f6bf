"""Why a job is stuck or slow: asking its nodes about their ranks, and judging the answers."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from spin.config import Node
from spin.core.parallel import each
from spin.errors import combine
from spin.jobs.conditions import Finding
from spin.jobs.info import JobInfo
from spin.transport.context import Context
from spin_agent.shared.operations.ranks import Depth, NodeSurvey, read_clock, survey_ranks
from spin_agent.shared.ranks.evidence import STANDSTILL, Clock, Condition, RankEvidence
from spin_agent.shared.ranks.findings import Judgement, judge
from spin_agent.shared.ranks.wording import name_place

_CLOCK_READINGS = 4
_GOOD_CLOCK = 0.001  # seconds of error that need no further reading
_NONE_YET = "no rank has started, or its Python runs without Spin's hook"
_NONE_KEPT = "the job is not running, and its ranks are kept only if they stood still when it ended"


@dataclass(frozen=True)
class Rank:
    rank: int
    node: str
    pid: int
    gpu: int | None
    state: Condition
    collective: str | None  # the one that it waits in, or else its last
    number: int | None  # that collective's, within its process group
    is_waiting: bool
    still: float  # seconds since it last entered or finished a collective
    step: float | None  # seconds that a step takes
    wait: float | None  # seconds of each step that it waits for the others
    where: str | None  # its Python's innermost line in the user's code


@dataclass(frozen=True)
class Ranks:
    job: str
    ranks: list[Rank]
    finding: Finding | None
    notes: list[str]  # what could not be seen, and waits that are not yet a hang
    quiet: float | None  # seconds since any node's last output; None if the job is not running
    unreachable: list[str]


def examine(context: Context, job: JobInfo, depth: Depth = "entries") -> Ranks:
    """If a rank seems slow, look again for a second. That finds the line, and rules out a passing delay."""
    names = {node.name for node in job.nodes}
    nodes = [node for node in context.members if node.name in names]
    has_failed = job.cause is not None and job.cause.kind in ("hang", "stall")
    return examine_nodes(context, job.id, nodes, depth, has_failed)


def examine_nodes(context: Context, job: str, nodes: Sequence[Node], depth: Depth, has_failed: bool = False) -> Ranks:
    survey = _Survey(context, job, nodes, depth)
    judgement = judge(survey.evidence, survey.clocks, has_failed)
    if judgement.wants_profile:
        survey = _Survey(context, job, nodes, "profile")
        judgement = judge(survey.evidence, survey.clocks, has_failed)
    absence = [] if survey.evidence or survey.problems else [_NONE_KEPT if survey.quiet is None else _NONE_YET]
    return Ranks(
        job=job,
        ranks=[_rank(one, judgement) for one in sorted(survey.evidence, key=lambda one: one["rank"])],
        finding=judgement.finding and Finding(*judgement.finding),
        notes=[*survey.problems, *absence, *judgement.notes],
        quiet=survey.quiet,
        unreachable=survey.unreachable,
    )


class _Survey:
    def __init__(self, context: Context, job: str, nodes: Sequence[Node], depth: Depth) -> None:
        def ask(node: Node) -> tuple[NodeSurvey, Clock]:
            # The clock comes first, while the nodes are not yet busy with the survey.
            clock = _read_clock(context, node) if depth != "known" and len(nodes) > 1 else Clock()
            return context.connections.call(node, survey_ranks(job=job, depth=depth)), clock

        answers = each(nodes, ask)
        if answers.errors and not answers.values:
            raise combine(answers.errors.values())
        attempt = max((survey["attempt"] for survey, _ in answers.values.values()), default=0)
        surveys = [survey for survey, _ in answers.values.values() if survey["attempt"] == attempt]
        self.evidence = [one for survey in surveys for one in survey["ranks"]]
        self.clocks = {node.name: clock for node, (_, clock) in answers.values.items()}
        self.quiet = min((survey["quiet"] for survey in surveys if survey["quiet"] is not None), default=None)
        self.problems = list(dict.fromkeys(survey["problem"] for survey in surveys if survey["problem"]))
        self.unreachable = [node.name for node in answers.errors]


def _read_clock(context: Context, node: Node) -> Clock:
    """As NTP does it: the node read its clock somewhere within the round trip, so the shortest trip is the best."""
    readings: list[Clock] = []
    while len(readings) < _CLOCK_READINGS and not any(clock.error < _GOOD_CLOCK for clock in readings):
        before = time.monotonic()
        theirs = context.connections.call(node, read_clock())["time"]
        error = (time.monotonic() - before) / 2
        readings.append(Clock(theirs - (before + error), error))
    return min(readings, key=lambda clock: clock.error)


def _rank(one: RankEvidence, judgement: Judgement) -> Rank:
    waiting = one["waiting"] if one["still"] >= STANDSTILL else None
    collective = waiting or one["last"]
    return Rank(
        rank=one["rank"],
        node=one["node"],
        pid=one["pid"],
        gpu=one["gpu"],
        state=one["condition"],
        collective=collective["op"] if collective else None,
        number=collective["number"] if collective else None,
        is_waiting=waiting is not None,
        still=round(one["still"], 1),
        step=_rounded(one["step"]),
        wait=_rounded(judgement.waits.get(one["rank"])),
        where=name_place(one["place"]) if one["place"] else None,
    )


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 5)
