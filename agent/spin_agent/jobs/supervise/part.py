"""One member's part in one attempt: when it starts its processes, when it must end them, and what came of them."""

from __future__ import annotations

import enum

from spin_agent.jobs.supervise.view import View
from spin_agent.shared.jobs import HaltReason, Outcome, outcome

_COLLATERAL_PAUSE = 0.5  # seconds; lets the node that caused a failure report it before it is signalled
_TORCHRUN_TIMEOUT = 35.0  # torchrun gives the other workers 30 s after one fails, and no setting changes that


class Phase(enum.Enum):
    STANDBY = "standby"  # a spare
    WAITING = "waiting"  # holds a rank in an attempt that has yet to start
    RUNNING = "running"
    ENDING = "ending"
    ENDED = "ended"  # no process is left; what follows is not yet decided, or waits for nodes
    OVER = "over"


_TRANSITIONS = {
    Phase.STANDBY: {Phase.OVER},
    Phase.WAITING: {Phase.RUNNING, Phase.ENDED},
    Phase.RUNNING: {Phase.ENDING},
    Phase.ENDING: {Phase.ENDED},
    Phase.ENDED: {Phase.OVER},
    Phase.OVER: set(),
}


class Part:
    def __init__(self, view: View, now: float) -> None:
        # The supervisor keeps these two up to date.
        self.last_output = now
        self.last_progress: float | None = None  # of the collectives, if it can tell

        self.phase = Phase.WAITING if view.me in view.ranks else Phase.STANDBY
        self.may_start = view.plan["attempt"] == 0  # whether all ranks have joined the attempt
        self.start_at = now + view.plan["delay"]
        self.halted_by: HaltReason | None = None  # why this member ended its processes, if it had to
        self.outcome: Outcome | None = None
        self.outcome_time = now
        self._view = view
        self._halt_at: float | None = None  # when its own failure is to end the attempt
        self._spared_until = now

    @property
    def is_idle(self) -> bool:
        """Whether it may go on to another attempt, or to the job's end."""
        return self.phase in (Phase.STANDBY, Phase.ENDED)

    @property
    def has_timer(self) -> bool:
        return self.phase is Phase.WAITING or (self._halt_at is not None and self._view.halt is None)

    # Events on this node.

    def restoring(self, when: float) -> None:
        """Note that its checkpoints were still being restored. That is no stall, and no part of the command's life."""
        self.last_output = max(self.last_output, when)
        self._view.started_at = max(self._view.started_at or when, when)

    def failing(self, now: float) -> None:
        """Note that torchrun is ending its workers. Other nodes can halt now; this one waits to learn the cause."""
        if self.phase is Phase.RUNNING and self._halt_at is None and not self._view.rules["keep_going"]:
            self._halt_at, self._spared_until = now + _COLLATERAL_PAUSE, now + _TORCHRUN_TIMEOUT

    def exited(self, result: Outcome, when: float, now: float) -> None:
        """Note that the command exited or was halted. Its other processes may still be running."""
        self.outcome, self.outcome_time, self.last_output = result, when, now
        if self.phase is Phase.RUNNING:
            self.enter(Phase.ENDING, now)
        if result["halted_by"] is None and result["fault"] and not self._view.rules["keep_going"]:
            self._halt_at = now + (_COLLATERAL_PAUSE if result["fault"]["collateral"] else 0)

    def cleared(self, now: float) -> None:
        """Note that none of the attempt's processes is left."""
        self.enter(Phase.ENDED, now)

    # What the consensus asks of it.

    def advance(self, stop: HaltReason | None, is_decided: bool, is_ready: bool, now: float) -> None:
        view = self._view
        if self._halt_at is not None and now >= self._halt_at:
            view.halt_for("failure", now)
        reason = stop or view.halt or ("failure" if is_decided else None)
        if self.phase is Phase.WAITING and reason:
            self.skip(outcome(halted_by=reason), now)
        elif self.phase is Phase.WAITING and self.may_start and now >= self.start_at and is_ready:
            self.last_output = view.started_at = now
            self.enter(Phase.RUNNING, now)
        elif self.phase is Phase.RUNNING and reason and (stop or now >= self._spared_until):
            self.halted_by = reason
            self.enter(Phase.ENDING, now)

    def skip(self, result: Outcome, now: float) -> None:
        """End without starting anything."""
        self.outcome, self.outcome_time = result, now
        self.enter(Phase.ENDED, now)

    def enter(self, phase: Phase, now: float) -> None:
        if phase not in _TRANSITIONS[self.phase]:
            raise RuntimeError(f"a member cannot go from {self.phase.value} to {phase.value}")
        self.phase, self._view.has_news = phase, True
        if phase is Phase.ENDED:
            self._view.ended_at = now
