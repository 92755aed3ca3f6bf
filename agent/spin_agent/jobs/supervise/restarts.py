"""Restart policy: whether a failed attempt gets a successor, how soon, and on which nodes."""

from __future__ import annotations

import re
from typing import Collection, NamedTuple, Sequence

from spin_agent.jobs.supervise.status import Plan
from spin_agent.shared.jobs import Cause, HaltReason, Rules

_AT_ONCE = 60.0  # seconds; long enough to import a framework and load a model
_MOST_REPEATS = 3
_LONGEST_BACKOFF = 60.0


class Streak(NamedTuple):
    """The failures up to and including this attempt's."""

    failures: int
    repeats: int
    backoff: float


def streak(plan: Plan, cause: Cause, lasted: float | None) -> Streak:
    """`lasted` is None if the member that decides did not see the attempt run."""
    earlier = 0 if lasted is not None and lasted >= _AT_ONCE else plan["failures"]
    if cause["kind"] == "node-lost":  # not the script's fault, and the job has had its wait
        return Streak(earlier, 0, 0.0)
    repeats = 0
    # SIGKILL comes from outside, and the timeouts never strike at once.
    if lasted is not None and lasted < _AT_ONCE and cause["kind"] not in ("stall", "hang") and not _was_killed(cause):
        repeats = plan["repeats"] + 1 if plan["after"] and _error(plan["after"]) == _error(cause) else 1
    return Streak(earlier + 1, repeats, min(2.0 ** min(earlier, 10), _LONGEST_BACKOFF) if earlier else 0.0)


def objection(rules: Rules, plan: Plan, stop: HaltReason | None, so_far: Streak) -> str | None:
    """Why a failed job must not be restarted, whichever nodes are there."""
    if stop:
        return "its timeout has run out" if stop == "timeout" else "it was stopped"
    if plan["attempt"] >= rules["restarts"]:
        return (
            "its one restart is used up" if rules["restarts"] == 1 else f"its {rules['restarts']} restarts are used up"
        )
    if so_far.repeats >= _MOST_REPEATS:
        return f"{so_far.repeats} attempts in a row died of this error within {_AT_ONCE:g} s"
    return None


def fill(ranks: Sequence[str], vacant: Collection[str], spares: list[str], first: Sequence[str]) -> list[str] | None:
    """The next attempt's ranks, or None if the spares are too few.

    A node of the `first` attempt only ever takes its own rank back, from the spare that holds it. Unlike a spare, it
    has not been prepared to be rank 0.
    """
    vacancies = [at for at, member in enumerate(ranks) if member in vacant]
    if len(vacancies) > len(spares):
        return None
    holders = list(ranks)
    homes = {member: at for at, member in enumerate(first)}
    floating = []
    for spare in sorted(spares, key=lambda spare: homes.get(spare) not in vacancies)[: len(vacancies)]:
        if spare not in homes:
            floating.append(spare)
        elif homes[spare] not in vacancies:
            floating.append(holders[homes[spare]])
        if spare in homes:
            holders[homes[spare]] = spare
    return [floating.pop(0) if member in vacant else member for member in holders]


def _was_killed(cause: Cause) -> bool:
    return cause["kind"] == "signal" and "SIGKILL" in cause["message"]


def _error(cause: Cause) -> tuple[str, str]:
    return cause["detail"], re.sub(r"0x[0-9a-f]+", "", cause["message"])
