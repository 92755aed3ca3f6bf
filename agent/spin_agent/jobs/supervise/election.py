"""Choosing one plan for the next attempt, though coordinators come and go meanwhile. This is single-decree Paxos.

A coordinator first collects promises to ignore lower ballots, and learns from them of any plan that may have been
chosen already. It proposes that plan, or else its own. A plan is chosen when a quorum has accepted it.
"""

from __future__ import annotations

from typing import Callable, Mapping

from spin_agent.jobs.supervise.status import PackedPlan, Proposal, Vote


def answer(vote: Vote | None, proposal: Proposal) -> Vote:
    """A member's vote once it has seen this proposal. It must be on disk before it is sent."""
    if vote and vote["promised"] > proposal["ballot"]:
        return vote
    earlier = vote["accepted"] if vote else None
    return Vote(promised=proposal["ballot"], accepted=proposal if proposal["plan"] else earlier)


class Election:
    """The proposer's side."""

    def __init__(self, position: int, incarnation: int) -> None:
        self.proposal: Proposal | None = None
        self._signature = [position, incarnation]

    def advance(
        self,
        votes: Mapping[str, Vote],
        is_quorum: Callable[[set[str]], bool],
        own_plan: Callable[[set[str]], PackedPlan | None],
    ) -> PackedPlan | None:
        """Return the plan once it is chosen. `own_plan` is given those that have promised, and may wait for more."""
        highest = max((vote["promised"] for vote in votes.values()), default=[0])
        if self.proposal is None or highest > self.proposal["ballot"]:
            self.proposal = Proposal(ballot=[highest[0] + 1, *self._signature], plan=None)
            return None
        ballot = self.proposal["ballot"]
        promised = {member for member, vote in votes.items() if vote["promised"] == ballot}
        accepted = {member: one for member in promised if (one := votes[member]["accepted"])}
        if self.proposal["plan"]:
            is_chosen = is_quorum({member for member, one in accepted.items() if one["ballot"] == ballot})
            return self.proposal["plan"] if is_chosen else None
        if is_quorum(promised):
            latest = max(accepted.values(), key=lambda one: one["ballot"], default=None)
            self.proposal = Proposal(ballot=ballot, plan=latest["plan"] if latest else own_plan(promised))
        return None
