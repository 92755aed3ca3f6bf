"""What the coordinator does once the attempt is over on its own node: wait, give the verdict, or start another."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

from spin_agent.jobs.supervise import losses, quorum, restarts
from spin_agent.jobs.supervise.election import Election
from spin_agent.jobs.supervise.status import Lack, PackedPlan, Plan, pack_plan
from spin_agent.jobs.supervise.view import View
from spin_agent.jobs.supervise.waits import waiting
from spin_agent.shared import verdict
from spin_agent.shared.jobs import Cause, HaltReason, Verdict, WaitingFor


class Decision(NamedTuple):
    """At most one is set."""

    verdict: Verdict | None = None
    plan: PackedPlan | None = None
    waiting_for: WaitingFor | None = None


class Coordinator:
    def __init__(self, view: View, first_ranks: Sequence[str], incarnation: int) -> None:
        self.election = Election(view.presence.position, incarnation)
        self._view, self._first_ranks = view, first_ranks

    def decide(self, stop: HaltReason | None, now: float) -> Decision:
        view, absent = self._view, self._view.presence.absent
        for member in view.plan["ranks"]:
            # Once the attempt has failed anyway, there is no point in being patient with a silent rank.
            if not view.has_ended(member) and not (
                member in absent and (view.halt or stop or view.is_lost(member, now))
            ):
                return Decision()
        reached = losses.judge(view, now)
        if view.offers:
            return Decision(verdict=verdict.best([*view.offers.values(), reached]))
        if view.me not in view.ranks and not (stop or self._has_the_last_word(now)):
            # A spare that hears no rank cannot tell their end from its own outage.
            return Decision(waiting_for=waiting("nodes", view.plan["ranks"], None))
        if reached["cause"] is None or not view.rules["restarts"]:
            return Decision(verdict=reached)
        so_far = restarts.streak(view.plan, reached["cause"], self._lasted(now))
        if stop == "stopped" and self._is_suspended(so_far):
            return Decision({**reached, "state": "stopped", "exit_code": verdict.STOPPED_EXIT_CODE, "cause": None})
        if objection := restarts.objection(view.rules, view.plan, stop, so_far):
            return Decision(verdict={**reached, "not_restarted": objection})
        return self._restart(reached, reached["cause"], so_far, now)

    def deadline(self) -> float:
        """Until when the job waits for nodes."""
        view = self._view
        since = view.ended_at if view.me in view.ranks else view.presence.absent.get(view.order[0], view.ended_at)
        return max(since, view.halted_at or since) + view.rules["rejoin_within"]

    def wait_for(self, what: Lack, nodes: Iterable[str], now: float) -> WaitingFor:
        """A member that may not give up waits on past the deadline, and then names none."""
        return waiting(what, nodes, self.deadline() if now < self.deadline() else None)

    def may_run_on_end(self, decider: str, now: float) -> bool:
        """Whether no other side of a split will run it, as far as this one can know.

        The members that share the verdict must be a quorum, or of two equal halves the one with the first rank. Any
        other side waits, in case it learns that on_end has run, unless the rest are known to be down.
        """
        view, presence = self._view, self._view.presence
        informed = {name for name in presence.present if (one := view.status_of(name)) and one["decider"] == decider}
        if len(informed) < len(presence.present):
            return False
        informed.add(view.me)
        is_first_half = not view.plan["spares"] and 2 * len(informed) == len(view.order) and view.order[0] in informed
        if (is_first_half and not view.seems_cut_off()) or quorum.is_quorum(informed, view.plan, view.roll):
            return not (len(view.ranks) == 1 and view.seems_cut_off())
        unexplained = presence.absent.keys() - (presence.refused if view.me in view.ranks else set())
        if not unexplained or view.controller.misses(unexplained, view.plan["attempt"], now):
            return True
        return now >= self.deadline() and self._may_give_up(now)

    def _restart(self, reached: Verdict, cause: Cause, so_far: restarts.Streak, now: float) -> Decision:
        view, presence = self._view, self._view.presence
        here = {member: one.status for member, one in view.reports.items() if member not in presence.absent}
        spares = [member for member in view.plan["spares"] if member in here and view.may_replace]
        ready = [member for member in spares if not here[member]["lacks"]]
        vacant = [member for member in view.plan["ranks"] if member not in here]
        lacking = [member for member in view.plan["ranks"] if member in here and here[member]["lacks"]]
        if len(ready) < len(vacant):
            lacking += [member for member in spares if here[member]["lacks"]]
        elif len(ready) >= len(vacant + lacking) and all(here[one]["age"] > view.limit for one in lacking):
            vacant, lacking = vacant + lacking, []  # they are back, but have had their time to get ready
        voters = {member for member, status in here.items() if not status["abstains"]}
        is_short = len(spares) < len(vacant) or view.is_in_doubt(now) or not view.may_authorise(voters, now)

        if presence.unheard and (is_short or len(view.ranks) == 1):
            return Decision()  # a sole rank needs no vote, but a spare may know of a later attempt
        if is_short and not presence.absent:
            abstainers = _listed(sorted(here.keys() - voters))
            return Decision(verdict={**reached, "not_restarted": f"{abstainers} could not store a vote for a restart"})
        if is_short:
            missing = vacant if len(spares) < len(vacant) else sorted(presence.absent, key=view.positions.__getitem__)
            return self._suspend(reached, self.wait_for("nodes", missing, now), now)
        if lacking:
            return self._suspend(reached, self.wait_for(here[lacking[0]]["lacks"] or "secrets", lacking, now), now)
        if now < (fenced := max((view.fenced_at(one) for one in vacant if not view.has_ended(one)), default=now)):
            return Decision(waiting_for=waiting("takeover", vacant, fenced))

        def own_plan(promised: set[str]) -> PackedPlan | None:
            # Only an answer to this ballot shows that a member has not just died too.
            answered = promised | (here.keys() - voters)
            ranks = restarts.fill(
                view.plan["ranks"], vacant, [one for one in ready if one in answered], self._first_ranks
            )
            return self._plan(ranks, cause, so_far) if ranks and answered.issuperset(ranks) else None

        votes = {member: one.status["vote"] for member, one in view.reports.items() if one.status["vote"]}
        return Decision(plan=self.election.advance(votes, lambda some: view.may_authorise(some, now), own_plan))

    def _plan(self, ranks: list[str], cause: Cause, so_far: restarts.Streak) -> PackedPlan:
        view, chosen = self._view, set(ranks)
        spares = [member for member in view.plan["spares"] + view.plan["ranks"] if member not in chosen]
        plan = Plan(
            attempt=view.plan["attempt"] + 1,
            ranks=ranks,
            spares=spares,
            port=view.reports[ranks[0]].status["port"],
            delay=so_far.backoff,
            after=cause,
            roll=quorum.first_roll(len(ranks), spares, view.presence.absent, view.forgetful()),
            failures=so_far.failures,
            repeats=so_far.repeats,
        )
        return pack_plan(plan, self._first_ranks)

    def _suspend(self, reached: Verdict, wait: WaitingFor, now: float) -> Decision:
        if now < self.deadline() or not self._may_give_up(now):
            return Decision(waiting_for=wait)
        failure = "did not return" if wait["what"] == "nodes" else f"did not get the job's {wait['what']}"
        reason = f"{_listed(wait['nodes'])} {failure} within {self._view.rules['rejoin_within']:g} s (rejoin_within)"
        return Decision(verdict={**reached, "not_restarted": reason})

    def _may_give_up(self, now: float) -> bool:
        """A member that may have been replaced waits on: it can become a spare, and its verdict would be false."""
        view = self._view
        if view.controller.is_attached(now):
            return self._has_the_last_word(now)
        return not view.may_have_been_replaced()

    def _has_the_last_word(self, now: float) -> bool:
        """Whether the controller reaches no member that comes before this one."""
        view = self._view
        return view.controller.misses(view.order[: view.presence.position], view.plan["attempt"], now)

    def _is_suspended(self, so_far: restarts.Streak) -> bool:
        """Whether the attempt had failed before it was stopped, and the job was to go on."""
        view = self._view
        return view.halt is not None and restarts.objection(view.rules, view.plan, None, so_far) is None

    def _lasted(self, now: float) -> float | None:
        view = self._view
        return None if view.started_at is None else (view.halted_at or now) - view.started_at


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (" and others" if len(names) > 3 else "")
