"""How a job's nodes agree to end or restart it. This does no I/O and reads no clock, so it can be simulated.

The job's nodes are its members. In each attempt a member is a rank, which runs the command, or a spare.

- Every message is the sender's whole status, so a lost, late or repeated one does no harm.
- Each member reports to the coordinator, which answers. That is the first member in the plan that it hears.
- A rank ends its processes if it hears that another failed, or loses one. A silent rank is lost after `silence_limit`,
  or after `lost_after` if a spare stands ready.
- When every rank has ended or is absent, the coordinator gives the verdict (the job's result), or waits for nodes, or
  has a quorum choose the next plan. A rank is replaced only once it must have ended its processes.
- A later attempt starts only when all of its ranks have joined it, so one that hears of it late starts nothing.
- The cost of a message does not grow with the job. Only a heartbeat or a change of state looks at every member.

This module takes in the news and acts on it. See part.py for a member's own processes, presence.py and losses.py for
who is heard, coordinator.py and restarts.py for what is decided, and quorum.py, election.py and voter.py for the vote.
"""

from __future__ import annotations

from typing import Callable, Collection

from spin_agent.jobs.supervise import losses, waits
from spin_agent.jobs.supervise.coordinator import Coordinator
from spin_agent.jobs.supervise.memory import Memory, Revival
from spin_agent.jobs.supervise.outbox import Outbox
from spin_agent.jobs.supervise.part import Part, Phase
from spin_agent.jobs.supervise.presence import CANDIDATES, Controller
from spin_agent.jobs.supervise.progress import ProgressWatch
from spin_agent.jobs.supervise.status import Lack, Plan, Status, gist, unpack_plan
from spin_agent.jobs.supervise.view import Received, View, beat
from spin_agent.jobs.supervise.voter import Voter
from spin_agent.shared import verdict
from spin_agent.shared.jobs import AttemptPlan, FinalState, HaltReason, Outcome, Rules, Verdict, WaitingFor

_CONNECTING_EACH, _CONNECTING_ALL = 0.5, 60.0  # seconds
_REVIEW_EACH = 0.0002  # seconds between looks at all members, for each of them; one look for each message would be N²


class Consensus:
    def __init__(
        self,
        rules: Rules,
        me: str,
        first_plan: AttemptPlan,
        now: float,
        store: Callable[[Memory], bool],
        revival: Revival | None = None,
    ) -> None:
        """`store` puts a memory on disk, and returns whether it could. Nothing that depends on it is sent before."""
        self.rules, self.me, self.beat = rules, me, beat(rules)
        # The supervisor keeps these up to date.
        self.port = 0
        self.paused = False  # in a debugger
        self.lacks: Lack | None = None

        self.stop: tuple[HaltReason, float] | None = None
        self.waiting_for: WaitingFor | None = None
        self.runs_on_end = False
        self._first_ranks = first_plan["ranks"]
        self._voter = Voter(me, first_plan, store, revival)
        self._incarnation = revival.incarnation if revival else 0
        self._controller = Controller()
        self._outbox = Outbox(self._first_ranks)
        # The coordinator has a TLS handshake to make with every member, which in a large job can outlast `lost_after`.
        beyond = max(len(rules["members"]) - CANDIDATES, 0)
        self._connected_by = now + min(_CONNECTING_EACH * beyond, _CONNECTING_ALL)
        self._review_interval = _REVIEW_EACH * beyond
        elapsed = revival.elapsed if revival else 0.0
        self._deadline = None if rules["timeout"] is None else now + rules["timeout"] - elapsed
        self._next_beat = self._next_review = self._last_advance = self._stay_until = now
        self._dismissed = False  # it ends without a verdict of its own
        self._begin(now)
        if revival:
            self._resume(revival.outcome, now)
            self.runs_on_end = self.verdict is not None and not revival.began_on_end

    def _begin(self, now: float) -> None:
        self.plan = plan = self._voter.memory["plan"]
        self.verdict: Verdict | None = None
        self._view = view = View(self.rules, self.me, plan, self._controller, self._connected_by, now)
        self.part = Part(view, now)
        self._coordinator = Coordinator(view, self._first_ranks, self._incarnation)
        self._progress = ProgressWatch(view, now)
        self._head = self.rules["members"].index(plan["ranks"][0])
        self._missed: tuple[str, str] | None = None

    def _resume(self, result: Outcome, now: float) -> None:
        """Take up an attempt in which an earlier supervisor may have run the command."""
        view = self._view
        view.roll, view.was_down = self._voter.memory["roll"], True
        if self.phase is Phase.WAITING:
            self.part.skip(result, now)
            if self._voter.memory["vote"] or not (self.rules["keep_going"] or verdict.succeeded(result)):
                view.halt_for("failure", now)
        self.verdict = self._voter.memory["verdict"]
        view.is_settled = self.verdict is not None

    @property
    def phase(self) -> Phase:
        return self.part.phase

    @property
    def halt(self) -> HaltReason | None:
        return self._view.halt

    @property
    def grace(self) -> float:
        return self.stop[1] if self.stop else self.rules["grace"]

    @property
    def is_calm(self) -> bool:
        """Whether no short timer is running, so that `advance` can wait for an event, or for half a beat."""
        return not (self.part.has_timer or (self._view.has_news and self.phase is not Phase.OVER))

    def may_leave(self) -> bool:
        """A coordinator stays until the members that it hears have the verdict."""
        if self.phase is not Phase.OVER or self._dismissed:
            return self.phase is Phase.OVER
        view, finished = self._view, self._outbox.finished
        if self._last_advance < self._stay_until:
            return len(finished) == len(view.order) - 1
        return view.presence.coordinator != self.me or view.presence.present.keys() <= finished

    # Events on this node.

    def request_stop(self, reason: HaltReason, grace: float) -> None:
        self._view.has_news |= self.stop is None
        self.stop = (self.stop[0], min(self.stop[1], grace)) if self.stop else (reason, grace)

    def refused(self, member: str) -> None:
        """Note that a member's machine answers, and its supervisor does not."""
        self._view.has_news |= member not in self._view.presence.refused
        self._view.presence.refused.add(member)

    # Word from a controller.

    def vouch(self, unreachable: Collection[str], attempt: int, now: float, following: bool = False) -> None:
        """Note which members a controller cannot reach, and the latest attempt that it has seen on the others."""
        self._controller.hear(unreachable, attempt, now, following)
        self._view.has_news = True

    def controller_left(self) -> None:
        self._controller.is_following = False

    def told(self, final: Verdict) -> None:
        """Note that another member has ended with this verdict."""
        view = self._view
        view.has_news = True
        if (final["attempt"], list(final["nodes"])) == (self.plan["attempt"], self.plan["ranks"]):
            view.offers[final["decider"]], view.is_settled = final, True
            # A rank's own side of a split may come to a better verdict.
            if self.phase is Phase.STANDBY or (self.phase is Phase.ENDED and final["state"] == "succeeded"):
                self.verdict = final
        elif final["attempt"] >= self.plan["attempt"]:
            self._dismissed |= not self._may_outdo(final["state"])
        elif final["state"] == "stopped":  # the request reached only a side that the job had left behind
            self.request_stop("stopped", self.grace)
        else:
            self._dismissed |= final["state"] == "succeeded" and len(view.ranks) == 1

    def _may_outdo(self, state: FinalState) -> bool:
        """A sole rank and its replacement can both be at work after a split. One's failure must not end the other."""
        return state == "failed" and len(self._view.ranks) == 1 and self.phase in (Phase.WAITING, Phase.RUNNING)

    # Messages from other members.

    def receive(self, status: Status, now: float) -> None:
        sender = status["sender"]
        if sender not in self._view.positions:
            return
        if status["stop"]:
            self.request_stop(*status["stop"])
        # Two plans have one number only if a spare has replaced a sole rank that was alive. The rank then gives way.
        theirs, ours = (status["attempt"], status["head"]), (self.plan["attempt"], self._head)
        if theirs < ours:
            self._outbox.heard_behind(status)
        elif (theirs == ours or self._adopt(status, now)) and self._view.record(status, now):
            self._outbox.heard(status, is_later=self._view.positions[sender] > self._view.presence.position)

    def _adopt(self, status: Status, now: float) -> bool:
        if self.phase is Phase.OVER:
            self._dismissed = True
        elif status["verdict"] and self._may_outdo(status["verdict"]["state"]):
            pass
        elif not self.part.is_idle:
            self._view.halt_for("failure", now)  # the job went on without this member
        elif status["plan"]:
            self._move_on(unpack_plan(status["plan"], status["attempt"], self._first_ranks), now)
            return True
        return False

    def _move_on(self, plan: Plan, now: float) -> None:
        self._voter.move_on(plan)
        self._begin(now)
        if self._voter.memory["forgot"]:
            self._resume(verdict.lost("it lost its record of the job"), now)

    # Decisions.

    def advance(self, now: float) -> list[tuple[str, Status]]:
        """Act on all that is known, and return the messages to send."""
        on_beat = now >= self._next_beat
        if on_beat:
            self._next_beat = now + self.beat
        lapse, self._last_advance = now - self._last_advance - self.beat, now
        if lapse > 0:
            self._view.presence.excuse(lapse, now)
        self._view.has_news |= self._view.presence.advance(now, on_beat)
        if self._deadline is not None and now >= self._deadline:
            self.request_stop("timeout", self.grace)
        self._follow_orders(now)
        if self.phase is not Phase.OVER and (on_beat or (self._view.has_news and now >= self._next_review)):
            self._next_review = now + self._review_interval
            self._review(now)
            self._follow_orders(now)
        return self._outbox.address(self._status(now), self._view, self.verdict, now, on_beat)

    def _follow_orders(self, now: float) -> None:
        was_waiting = self.phase is Phase.WAITING
        self.part.advance(self.stop and self.stop[0], bool(self.verdict or self._dismissed), not self.lacks, now)
        if was_waiting and self.phase is Phase.RUNNING:
            self.waiting_for = None

    def _review(self, now: float) -> None:
        """Look at all the members."""
        view = self._view
        view.has_news = False
        self._notice_losses(now)
        self._voter.keep_roll(view)
        wait = self._coordinate(now) if view.presence.coordinator == self.me else self._obey(now)
        if view is not self._view:
            wait = None  # the next attempt has begun
        if self.part.is_idle and (self._dismissed or (self.verdict and not self._awaits_on_end())):
            self.part.enter(Phase.OVER, now)
            if self.runs_on_end or self._voter.memory["verdict"]:  # or absent members would run on_end again
                self._stay_until = now + self.rules["silence_limit"] + self.rules["rejoin_within"]
        wait = None if self.phase is Phase.OVER else wait or self._own_wait(now)
        self.waiting_for = waits.steadied(wait, self.waiting_for)

    def _notice_losses(self, now: float) -> None:
        view = self._view
        runs_on_alone = self.rules["keep_going"] and self.part.may_start
        if self.me in view.ranks and not (view.halt or runs_on_alone):  # a spare's own outage must not end an attempt
            self._missed = losses.fatal(view, now)
            if self._missed:
                view.halt_for("failure", now)

    def _obey(self, now: float) -> WaitingFor | None:
        view, coordinator = self._view, self._view.presence.coordinator
        if coordinator is None and self.part.is_idle:  # no candidate is left to decide anything
            has_hope = self.plan["attempt"] < self.rules["restarts"] and now < self._coordinator.deadline()
            self._dismissed |= bool(self.stop or view.is_settled or (self.phase is Phase.ENDED and not has_hope))
        if coordinator not in view.reports:
            return None
        status, at = view.reports[coordinator]
        self.part.may_start |= status["started"]
        if status["decider"] in view.offers and self.verdict != view.offers[status["decider"]]:
            self.verdict = view.offers[status["decider"]]
        if status["proposal"] and self.part.is_idle and not self.verdict:
            self._voter.vote(status["proposal"], view, now)
        return waits.shifted(status["waiting_for"], at)

    def _coordinate(self, now: float) -> WaitingFor | None:
        view, presence, coordinator = self._view, self._view.presence, self._coordinator
        if not self.part.may_start and self.me == view.order[0] and not view.halt:
            self.part.may_start = view.ranks.isdisjoint(presence.unheard) and view.ranks.isdisjoint(presence.absent)
        view.reports[self.me] = Received({**self._status(now), "paused": self.paused}, now)
        if not view.halt and self.me in view.ranks and (reason := self._progress.check(now)):
            view.halt_for(reason, now)
        while self.part.is_idle and not (self.verdict or self._dismissed):
            before = view.reports[self.me].status
            decision = coordinator.decide(self.stop and self.stop[0], now)
            self.verdict = decision.verdict
            if decision.plan:
                self._move_on(unpack_plan(decision.plan, self.plan["attempt"] + 1, self._first_ranks), now)
                return None
            if coordinator.election.proposal and not self.verdict:
                self._voter.vote(coordinator.election.proposal, view, now)
            view.reports[self.me] = Received(self._status(now), now)
            if not self.verdict and gist(view.reports[self.me].status) == gist(before):
                return decision.waiting_for
        if self.verdict and self.part.is_idle and self._awaits_on_end():
            if not coordinator.may_run_on_end(self.verdict["decider"], now):
                return coordinator.wait_for("nodes", presence.absent, now) if presence.absent else None
            self._voter.remember(verdict=self.verdict)  # with a full disk, running it twice is better than never
            self.runs_on_end = view.is_settled = True
        return None

    def _awaits_on_end(self) -> bool:
        return bool(self.rules["on_end"]) and not self._view.is_settled

    def _own_wait(self, now: float) -> WaitingFor | None:
        if not (self.halt or self.stop) and (wait := waits.for_silent_ranks(self._view, now)):
            return wait
        if self.lacks:
            return waits.waiting(self.lacks, [self.me], None)
        if self.phase is Phase.WAITING and now < self.part.start_at:
            return waits.waiting("back-off", [], self.part.start_at)
        return None

    def _status(self, now: float) -> Status:
        part, memory, is_coordinator = self.part, self._voter.memory, self._view.presence.coordinator == self.me
        last_progress = part.last_progress if part.phase is Phase.RUNNING else None
        return Status(
            sender=self.me,
            incarnation=self._incarnation,
            sequence=0,
            attempt=self.plan["attempt"],
            head=self._head,
            probe=False,
            started=part.may_start and self.plan["attempt"] > 0 and self.me == self._view.order[0],
            ended=part.is_idle or part.phase is Phase.OVER,
            halt=self.halt,
            stop=self.stop,
            missed=self._missed,
            outcome=part.outcome,
            age=now - part.outcome_time if part.outcome else 0,
            quiet=0.0 if self.phase is Phase.WAITING else round(now - part.last_output, 3),
            still=None if last_progress is None else round(now - last_progress, 3),
            paused=self.paused or (is_coordinator and self._progress.is_paused),
            port=self.port,
            lacks=self.lacks,
            forgot=memory["forgot"],
            roll=memory["roll"] if memory["roll"]["epoch"] else None,
            proposal=self._coordinator.election.proposal if is_coordinator else None,
            vote=memory["vote"],
            abstains=self._voter.abstains,
            waiting_for=waits.shifted(self.waiting_for, -now) if is_coordinator else None,
            decider=self.verdict["decider"] if self.verdict else None,
            over=self.phase is Phase.OVER,
            plan=None,
            verdict=None,
        )
