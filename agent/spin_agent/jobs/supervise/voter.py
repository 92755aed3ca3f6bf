"""A member's promises to the others: its plan, its roll and its vote. Each is on disk before anyone is told."""

from __future__ import annotations

from typing import Any, Callable, cast

from spin_agent.jobs.supervise import election, quorum
from spin_agent.jobs.supervise.memory import Memory, Revival
from spin_agent.jobs.supervise.status import Plan, Proposal
from spin_agent.jobs.supervise.view import View
from spin_agent.shared.jobs import AttemptPlan


class Voter:
    def __init__(self, me: str, first: AttemptPlan, store: Callable[[Memory], bool], revival: Revival | None) -> None:
        roll = quorum.first_roll(len(first["ranks"]), first["spares"], (), {})
        plan = cast(Plan, {**first, "roll": roll, "failures": 0, "repeats": 0})
        forgot = revival.incarnation if revival and revival.lost_record else None
        blank = Memory(plan=plan, roll=roll, vote=None, forgot=forgot, verdict=None)
        self.memory = (revival and revival.memory) or blank
        self.abstains = False
        self._me, self._store = me, store
        self._is_unstored = forgot is not None  # the next supervisor must know that this one had no record

    def move_on(self, plan: Plan) -> None:
        self.memory = Memory(plan=plan, roll=plan["roll"], vote=None, forgot=self._forgot(plan["roll"]), verdict=None)
        self.abstains = False
        self._store(self.memory)  # if that fails, a later supervisor is told the plan again

    def vote(self, proposal: Proposal, view: View, now: float) -> None:
        view.halt_for("failure", now)  # which also ends all changes to the roll
        vote = election.answer(self.memory["vote"], proposal)
        self.abstains = vote != self.memory["vote"] and not self.remember(vote=vote)

    def keep_roll(self, view: View) -> None:
        """Store the latest roll. The first rank also takes it one step further, if all have stored it."""
        if self._me == view.order[0] and view.plan["spares"] and not view.halt and self._have_all_stored(view):
            roll = quorum.next_roll(view.roll, view.plan, view.presence.absent, view.forgetful())
            if roll and self.remember(roll=roll):
                view.roll = roll
        if self._is_unstored or view.roll != self.memory["roll"]:
            self._is_unstored = not self.remember(roll=view.roll, forgot=self._forgot(view.roll))

    def remember(self, **changes: Any) -> bool:
        memory = cast(Memory, {**self.memory, **changes})
        if is_stored := self._store(memory):
            self.memory = memory
        return is_stored

    def _forgot(self, roll: quorum.Roll) -> int | None:
        forgot = self.memory["forgot"]
        return None if forgot is None or quorum.is_admitted(roll, self._me, forgot) else forgot

    def _have_all_stored(self, view: View) -> bool:
        others = map(view.status_of, view.plan["ranks"][1:])
        is_stored_here = self.memory["roll"] == view.roll and self.memory["forgot"] is None
        return is_stored_here and all(one and (one["roll"] or view.plan["roll"]) == view.roll for one in others)
