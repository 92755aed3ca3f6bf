"""What a member must still know after its supervisor has died, and how it comes back."""

from __future__ import annotations

from typing import NamedTuple, TypedDict

from spin_agent.jobs.supervise.quorum import Roll
from spin_agent.jobs.supervise.status import Plan, Vote
from spin_agent.shared.jobs import Outcome, Verdict


class Memory(TypedDict):
    plan: Plan
    roll: Roll
    vote: Vote | None
    forgot: int | None  # the incarnation in which it lost its record, until it is admitted again
    verdict: Verdict | None  # once on_end is this member's to run


class Revival(NamedTuple):
    """A supervisor that takes the place of a dead one. None of the job's processes may be left on the node."""

    incarnation: int  # above every earlier one; the first supervisor's is 0
    memory: Memory | None  # None if nothing was ever stored
    outcome: Outcome  # of the last attempt that it knew
    elapsed: float  # seconds since the job started
    lost_record: bool
    began_on_end: bool
