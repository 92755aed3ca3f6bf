"""The records of a sweep, as they are stored and sent, and how its trials follow from them.

A job that is queued for any nodes is a sweep too, of the kind "job": it has one trial, which keeps the sweep's id.
"""

from __future__ import annotations

import math
from typing import Literal, Sequence, TypedDict

from spin_agent.shared.jobs import FinalState, Spec

_MOST_VOTERS = 5


class Factor(TypedDict):
    """Parameters that vary together. The trials are all combinations of a row from each factor, the last fastest."""

    names: list[str]
    rows: list[list[str]]


class Halving(TypedDict):
    metric: str
    maximize: bool
    first_rung: int  # how many values of the metric a trial prints before it is first compared


class Definition(TypedDict):
    """What was asked for. The same on every member, and never changed."""

    kind: Literal["sweep", "job"]
    spec: Spec  # of every trial, but for its parameters. Its `members` are all the nodes, of which a trial takes `size`
    workers: list[str]  # the members that have what a trial needs; the others only vote
    factors: list[Factor]
    halving: Halving | None
    patterns: list[str]  # for reading metrics


class Code(TypedDict):
    frozen: str  # the name under which the nodes hold it
    snapshot: str | None
    git: dict[str, object] | None


class Order(TypedDict):
    """The latest that a controller has told a member."""

    round: int  # how often the failed trials have been retried
    stop: bool
    grace: float | None
    code: Code


class Ending(TypedDict):
    """How one node's part of a run ended. After "lost" and "returned" the trial runs again."""

    state: FinalState | Literal["lost", "returned"]
    exit_code: int | None
    time: float
    node: str | None  # the one to blame
    error: str | None
    began: bool  # whether the command was started
    metrics: dict[str, float] | None


class TrialRecord(TypedDict):
    """The latest run of a trial."""

    index: int
    run: int
    nodes: list[str]
    started: float
    cut: bool  # it was stopped early
    ending: Ending | None


class Summary(TypedDict):
    """What one member knows of a sweep. The one with the greatest `length` knows most."""

    length: int
    kind: Literal["sweep", "job"]
    order: Order
    total: int
    counts: dict[str, int]  # of the trials that are not waiting, by state; "cut" are those that were stopped early
    running: list[TrialRecord]
    stopped: bool
    paused: str | None  # the error that the first trials had in common
    excluded: dict[str, str]  # nodes that get no more trials, and why
    first_failure: TrialRecord | None
    missing_metric: Halving | None  # trials have succeeded, and none has reached the first rung
    at_rest: bool  # nothing runs, and nothing will start unless it is retried
    ended: float | None
    only_trial: TrialRecord | None  # of the kind "job"
    runs_here: int
    lacks: Literal["secrets", "quorum"] | None
    problem: str | None  # why this member cannot store its votes


def voters_among(members: Sequence[str]) -> Sequence[str]:
    """The first one, three or five. An even number would outlast no more failures than one fewer."""
    return members[: min(_MOST_VOTERS, len(members) - 1 + len(members) % 2)]


def count_trials(factors: Sequence[Factor]) -> int:
    return math.prod(len(factor["rows"]) for factor in factors)


def parameters_of(factors: Sequence[Factor], index: int) -> dict[str, str]:
    pairs: list[tuple[str, str]] = []
    for factor in reversed(factors):
        index, row = divmod(index, len(factor["rows"]))
        pairs[:0] = zip(factor["names"], factor["rows"][row])
    return dict(pairs)
