"""Saying what a job waits for."""

from __future__ import annotations

import itertools
from typing import Iterable, Literal

from spin_agent.jobs.supervise.view import View
from spin_agent.shared.jobs import WaitingFor

_MOST_NAMED = 16  # every member is told, so the list must not grow with the job
_JITTER = 2.0  # seconds by which a deadline may move without being news


def waiting(
    what: Literal["nodes", "secrets", "gpus", "takeover", "back-off"], nodes: Iterable[str], until: float | None
) -> WaitingFor:
    return WaitingFor(what=what, nodes=list(itertools.islice(nodes, _MOST_NAMED)), until=until)


def for_silent_ranks(view: View, now: float) -> WaitingFor | None:
    """While the attempt goes on, in the hope that they are only cut off."""
    absent = view.presence.absent
    silent = [member for member in absent if view.is_needed(member) and not view.is_lost(member, now)]
    return waiting("nodes", silent, min(absent[member] for member in silent) + view.limit) if silent else None


def shifted(wait: WaitingFor | None, seconds: float) -> WaitingFor | None:
    """The same wait by another clock."""
    return wait and {**wait, "until": None if wait["until"] is None else round(wait["until"] + seconds, 1)}


def steadied(wait: WaitingFor | None, before: WaitingFor | None) -> WaitingFor | None:
    """Keep the earlier deadline if it has barely moved, since each change is written to disk."""
    if wait and before and wait["until"] and before["until"] and abs(wait["until"] - before["until"]) < _JITTER:
        return {**wait, "until": before["until"]}
    return wait
