"""Asking a node about a job's ranks."""

from __future__ import annotations

from typing import Literal, TypedDict

from spin_agent.shared.operations import operation
from spin_agent.shared.ranks.evidence import RankEvidence

# "known" troubles no rank. "entries" has each dump its recorder, and "profile" also sample its stack for a second.
Depth = Literal["known", "entries", "profile"]


class Survey(TypedDict):
    ranks: list[RankEvidence]
    quiet: float | None  # seconds since the node's last output; None if nothing runs there


class NodeSurvey(Survey):
    attempt: int  # if it has ended on the node, the evidence is what was stored then
    problem: str | None


@operation(retry=True)
def survey_ranks(*, job: str, depth: Depth) -> NodeSurvey: ...


class Time(TypedDict):
    time: float


@operation(retry=True)
def read_clock() -> Time: ...
