"""Who is sent a member's status, and with what attached.

A member sends on every beat to those that it watches, unless it is the coordinator, which only answers. News goes to
them at once. Absent members are probed, so that their return is noticed.
"""

from __future__ import annotations

from typing import Sequence

from spin_agent.jobs.supervise.presence import CANDIDATES
from spin_agent.jobs.supervise.status import PackedPlan, PackedVerdict, Status, gist, pack_plan, pack_verdict
from spin_agent.jobs.supervise.view import View, beat
from spin_agent.shared.jobs import Verdict

_OVERDUE = 3  # beats of silence after which a call may find that a member's supervisor is gone


class Outbox:
    def __init__(self, first_ranks: Sequence[str]) -> None:
        self.finished: set[str] = set()  # members for which the job is over
        self._first_ranks = first_ranks
        self._behind: set[str] = set()
        self._owed: set[str] = set()  # members that await an answer
        self._announced: Status | None = None
        self._sequence = 0

    def heard(self, status: Status, is_later: bool) -> None:
        if status["over"]:
            self.finished.add(status["sender"])
        if is_later and (status["probe"] or not status["over"]):
            self._owed.add(status["sender"])

    def heard_behind(self, status: Status) -> None:
        """It has written from an earlier attempt."""
        self._behind.add(status["sender"])
        if status["over"] and not status["decider"]:  # it has no verdict that could make it stay
            self.finished.add(status["sender"])

    def address(
        self, status: Status, view: View, verdict: Verdict | None, now: float, on_beat: bool
    ) -> list[tuple[str, Status]]:
        presence, is_coordinator = view.presence, view.presence.coordinator == view.me
        before, self._announced = self._announced, status
        behind, self._behind = self._behind, set()
        recipients, self._owed = self._owed | behind, set()
        is_news = before is None or gist(before) != gist(status)
        if is_news or (on_beat and not is_coordinator):
            recipients.update(presence.present)
        if is_news and status["over"]:  # members that lost the coordinator rely on this one
            recipients.update(one for one in view.reports if view.positions[one] > presence.position)
            recipients -= presence.absent.keys() - behind
        probed = self._probed(view, now) - recipients if on_beat else set()
        if not (recipients or probed):
            return []
        self._sequence += 1
        status = {**status, "sequence": self._sequence}
        plan: PackedPlan | None = None
        packed: PackedVerdict | None = None
        messages = []
        for member in sorted(recipients | probed):
            message, theirs = status, None if member in behind else view.status_of(member)
            if member in probed:
                message = {**message, "probe": True}
            if status["attempt"] and theirs is None:
                plan = plan or pack_plan(view.plan, self._first_ranks)
                message = {**message, "plan": plan}
            if verdict and not (theirs and (theirs["over"] or theirs["decider"] == verdict["decider"])):
                packed = packed or pack_verdict(verdict)
                message = {**message, "verdict": packed}
            messages.append((member, message))
        return messages

    def _probed(self, view: View, now: float) -> set[str]:
        """Of the members that it has never heard, only those that might be waiting to be called."""
        presence = view.presence
        overdue = {one for one in presence.silent_since(now - _OVERDUE * beat(view.rules)) if one in view.reports}
        absent = {
            member
            for member in presence.absent
            if member in view.reports or view.positions[member] < CANDIDATES or member not in view.ranks
        }
        return (overdue | absent) - self.finished
