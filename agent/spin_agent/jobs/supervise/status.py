"""The message that one supervisor sends another. It must stay small however many nodes the job has.

A plan or a verdict goes only to a member that lacks it, and omits the list of ranks, which the member can work out.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, Literal, Sequence, TypedDict

from spin_agent.jobs.supervise.quorum import Roll
from spin_agent.shared.jobs import (
    AttemptPlan,
    Cause,
    FinalNodeState,
    FinalState,
    HaltReason,
    Outcome,
    Verdict,
    WaitingFor,
)

Lack = Literal["secrets", "gpus", "nodes"]  # the last: anything else that the node needs


class Plan(AttemptPlan):
    roll: Roll  # at its start
    failures: int  # how many attempts have failed since the last that did not die at once
    repeats: int  # how many in a row have died at once of the error in `after`


class PackedPlan(TypedDict):
    replaced: dict[str, str]  # for each rank of the first attempt that was lost, the spare that now holds its place
    spares: list[str]
    port: int
    delay: float
    after: Cause | None
    roll: Roll
    failures: int
    repeats: int


class PackedVerdict(TypedDict):
    state: FinalState
    exit_code: int
    cause: Cause | None
    # Runs of consecutive ranks that ended alike: (number of ranks, state, exit code).
    runs: list[tuple[int, FinalNodeState, int | None]]
    witnesses: int
    decider: str
    not_restarted: str | None


class Proposal(TypedDict):
    ballot: list[int]  # the round, then the proposer's position and incarnation, so that no two are equal
    plan: PackedPlan | None  # None asks only for a promise


class Vote(TypedDict):
    promised: list[int]  # it accepts no lower ballot
    accepted: Proposal | None


class Status(TypedDict):
    sender: str
    incarnation: int
    sequence: int
    attempt: int
    head: int  # which of the job's members is the attempt's first rank
    probe: bool  # the sender does not hear the receiver, so this is no sign of life
    started: bool  # from the first rank: every rank has joined the attempt, so they may start it
    ended: bool
    halt: HaltReason | None  # why this attempt must end: failure, stall or hang
    stop: tuple[HaltReason, float] | None  # why the whole job must end (stopped or timeout), and with what grace
    missed: tuple[str, str] | None  # the member whose silence made the sender halt, and the words for that
    outcome: Outcome | None
    age: float  # seconds since the outcome
    quiet: float  # seconds since the last output
    still: float | None  # seconds since the last collective
    paused: bool  # in a debugger; from the coordinator, on any node
    port: int  # a free port, in case the sender is rank 0 of the next attempt
    lacks: Lack | None  # what it needs before it can run the command
    forgot: int | None  # the incarnation in which it lost its record, until it is admitted again
    roll: Roll | None  # the one that it has stored, if that is not the plan's
    proposal: Proposal | None
    vote: Vote | None
    abstains: bool  # it could not store its vote
    waiting_for: WaitingFor | None  # from the coordinator; `until` counts from now
    decider: str | None  # whose verdict it has
    over: bool  # that verdict is final, and on_end has been seen to
    plan: PackedPlan | None
    verdict: PackedVerdict | None


# Most fields have these values most of the time, and are then not sent.
USUAL: dict[str, Any] = {
    **dict.fromkeys(("incarnation", "head", "age"), 0),
    **dict.fromkeys(("probe", "started", "ended", "paused", "abstains", "over"), False),
    **dict.fromkeys(("halt", "stop", "missed", "outcome", "still", "lacks", "forgot", "roll", "proposal", "vote")),
    **dict.fromkeys(("waiting_for", "decider", "plan", "verdict")),
}

# The fields that decisions depend on. A change in any is news.
gist = operator.itemgetter(
    *("incarnation", "attempt", "head", "started", "ended", "halt", "stop", "outcome", "paused", "lacks", "forgot"),
    *("roll", "proposal", "vote", "abstains", "decider", "over"),
)


def abridged(status: Status) -> dict[str, Any]:
    return {name: value for name, value in status.items() if name not in USUAL or value != USUAL[name]}


def pack_plan(plan: Plan, first_ranks: Sequence[str]) -> PackedPlan:
    return PackedPlan(
        replaced={first: holder for first, holder in zip(first_ranks, plan["ranks"]) if first != holder},
        spares=plan["spares"],
        port=plan["port"],
        delay=plan["delay"],
        after=plan["after"],
        roll=plan["roll"],
        failures=plan["failures"],
        repeats=plan["repeats"],
    )


def unpack_plan(packed: PackedPlan, attempt: int, first_ranks: Sequence[str]) -> Plan:
    return Plan(
        attempt=attempt,
        ranks=[packed["replaced"].get(first, first) for first in first_ranks],
        spares=packed["spares"],
        port=packed["port"],
        delay=packed["delay"],
        after=packed["after"],
        roll=packed["roll"],
        failures=packed["failures"],
        repeats=packed["repeats"],
    )


def pack_verdict(verdict: Verdict) -> PackedVerdict:
    return PackedVerdict(
        state=verdict["state"],
        exit_code=verdict["exit_code"],
        cause=verdict["cause"],
        runs=[(len(list(run)), *ending) for ending, run in itertools.groupby(verdict["nodes"].values())],
        witnesses=verdict["witnesses"],
        decider=verdict["decider"],
        not_restarted=verdict.get("not_restarted"),
    )


def unpack_verdict(packed: PackedVerdict, plan: AttemptPlan) -> Verdict:
    endings = [(state, exit_code) for count, state, exit_code in packed["runs"] for _ in range(count)]
    return Verdict(
        state=packed["state"],
        exit_code=packed["exit_code"],
        cause=packed["cause"],
        nodes=dict(zip(plan["ranks"], endings)),
        attempt=plan["attempt"],
        witnesses=packed["witnesses"],
        decider=packed["decider"],
        not_restarted=packed["not_restarted"],
    )
