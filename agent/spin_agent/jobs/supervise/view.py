"""What one member knows of the current attempt, and what follows from that."""

from __future__ import annotations

from typing import NamedTuple

from spin_agent.jobs.supervise import quorum
from spin_agent.jobs.supervise.presence import CONTROLLER_TIMEOUT, Controller, Presence
from spin_agent.jobs.supervise.status import Plan, Status, gist, unpack_verdict
from spin_agent.shared import verdict
from spin_agent.shared.jobs import HaltReason, Rules, Verdict


class Received(NamedTuple):
    status: Status
    time: float


def beat(rules: Rules) -> float:
    """Seconds between heartbeats."""
    return min(1.0, rules["lost_after"] / 6)


class View:
    def __init__(
        self, rules: Rules, me: str, plan: Plan, controller: Controller, connected_by: float, now: float
    ) -> None:
        self.rules, self.me, self.plan, self.controller = rules, me, plan, controller
        self.order = plan["ranks"] + plan["spares"]
        self.positions = {member: position for position, member in enumerate(self.order)}
        self.ranks = frozenset(plan["ranks"])
        self.roll = plan["roll"]  # the latest that it has heard of
        self.presence = Presence(self.order, me, rules["lost_after"], connected_by, now)
        self.reports: dict[str, Received] = {}  # a coordinator's include its own
        self.offers: dict[str, Verdict] = {}  # the verdicts that others hold, by decider
        self.is_settled = False  # some member's verdict is final, so on_end has been seen to
        self.was_down = False  # whether this member lost a supervisor during the attempt
        self.halt: HaltReason | None = None
        self.halted_at: float | None = None
        self.started_at: float | None = None  # when this member's processes did
        self.ended_at = now
        self.has_news = True  # since the consensus last looked at all members
        self._connected_by = connected_by

    def record(self, status: Status, now: float) -> bool:
        """Take in a status of this attempt. Return False if the sender's later one has overtaken it."""
        sender = status["sender"]
        earlier = self.status_of(sender)
        if earlier and (earlier["incarnation"], earlier["sequence"]) >= (status["incarnation"], status["sequence"]):
            return False
        self.reports[sender] = Received(status, now)
        is_new_presence = not status["probe"] and self.presence.hear(sender, now)
        self.has_news |= is_new_presence or earlier is None or gist(earlier) != gist(status)
        is_reborn = earlier and earlier["incarnation"] < status["incarnation"] and not status["ended"]
        if status["halt"] or is_reborn:  # a reborn rank knows nothing of what it ran in this attempt
            self.halt_for(status["halt"] or "failure", now)
        if status["roll"] and status["roll"]["epoch"] > self.roll["epoch"]:
            self.roll = status["roll"]
        if status["verdict"] and status["verdict"]["decider"] not in self.offers:
            self.offers[status["verdict"]["decider"]] = unpack_verdict(status["verdict"], self.plan)
        self.is_settled |= status["over"] and status["decider"] is not None
        return True

    def status_of(self, member: str | None) -> Status | None:
        return self.reports[member].status if member in self.reports else None

    def halt_for(self, reason: HaltReason, now: float) -> None:
        if self.halt is None:
            self.halt, self.halted_at = reason, now

    @property
    def may_replace(self) -> bool:
        """Whether a spare could ever take a rank after this attempt. Under --keep-going a lost rank may run on."""
        has_restarts = self.plan["attempt"] < self.rules["restarts"]
        return has_restarts and bool(self.plan["spares"]) and not self.rules["keep_going"]

    @property
    def limit(self) -> float:
        """Seconds of silence after which a rank is lost."""
        is_patient = not self.may_replace or self.roll["readiness"] == quorum.PATIENT
        return self.rules["silence_limit" if is_patient else "lost_after"]

    def is_lost(self, member: str, now: float) -> bool:
        return member in self.presence.refused or now - self.presence.absent.get(member, now) > self.limit

    def has_ended(self, member: str) -> bool:
        status = self.status_of(member)
        return status is not None and status["ended"]

    def has_succeeded(self, member: str) -> bool:
        status = self.status_of(member)
        return bool(status and status["outcome"] and verdict.succeeded(status["outcome"]))

    def is_needed(self, member: str) -> bool:
        """Whether the attempt fails without it. With restarts a finished rank is, since it may start the next one."""
        return member in self.ranks and bool(self.rules["restarts"] or not self.has_succeeded(member))

    def is_forgetful(self, member: str) -> bool:
        status = self.status_of(member)
        forgot = status["forgot"] if status else None
        return forgot is not None and not quorum.is_admitted(self.roll, member, forgot)

    def forgetful(self) -> dict[str, int]:
        return {member: one.status["forgot"] for member, one in self.reports.items() if one.status["forgot"]}

    def may_authorise(self, voters: set[str], now: float) -> bool:
        if quorum.is_quorum({member for member in voters if not self.is_forgetful(member)}, self.plan, self.roll):
            return True
        others = self.positions.keys() - voters
        # A sole rank is a quorum by itself, so only the controller's word can let a spare go on without it.
        return not others or (len(self.ranks) == 1 and self.controller.misses(others, self.plan["attempt"], now))

    def seems_cut_off(self) -> bool:
        """Whether this member has lost all the others and a following controller, at the same moment."""
        absent = self.presence.absent
        if not absent or self.presence.present:
            return False
        return self.controller.was_last_heard_with(max(absent.values()), slack=2 * beat(self.rules))

    def is_in_doubt(self, now: float) -> bool:
        """Whether a sole rank, which needs no vote, must not restart by itself since a spare may have taken over."""
        if len(self.ranks) > 1:
            return False
        missing = self.presence.absent.keys() - self.roll["uncounted"] if self.was_down and self.may_replace else ()
        return self.seems_cut_off() or bool(missing and not self.controller.misses(missing, self.plan["attempt"], now))

    def may_have_been_replaced(self) -> bool:
        """Whether the absent members are likely to have gone on with the job by themselves."""
        if self.me not in self.ranks:
            return True
        absent = set(self.presence.absent)
        if not self.may_replace or len(absent) < len(self.ranks):
            return False
        if len(self.ranks) == 1:
            return True
        return self.roll["readiness"] != quorum.PATIENT and quorum.is_quorum(absent, self.plan, self.roll)

    def fenced_at(self, member: str) -> float:
        """When an absent rank must have ended its processes.

        Once this member has halted, all that it sends says so. The first rank hears that or loses this member, and
        halts. Every other rank then hears that or loses the first.
        """
        rules = self.rules
        if len(self.ranks) == 1:
            noticed = self.presence.absent[member] + rules["lost_after"]
            return noticed + max(rules["lost_after"], CONTROLLER_TIMEOUT) + 2 * beat(rules) + rules["grace"]
        limit = rules["lost_after" if self.roll["readiness"] == quorum.READY else "silence_limit"]
        steps = 1 if self.order[0] in (self.me, member) else 2
        halted = float("inf") if self.halted_at is None else max(self.halted_at, self._connected_by)
        return halted + steps * (limit + 2 * beat(rules)) + rules["grace"]
