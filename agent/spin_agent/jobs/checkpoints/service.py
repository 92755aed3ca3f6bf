"""A supervisor's checkpoints, as the runner sees them. Methods block, unless they say otherwise."""

from __future__ import annotations

import socket
import threading
import time
from typing import Callable, Mapping

from spin_agent.jobs.checkpoints.calls import CANCELLED, Calls, Check, Reply, cancelled, in_parallel
from spin_agent.jobs.checkpoints.judge import Activity
from spin_agent.jobs.checkpoints.leader import Leader
from spin_agent.jobs.checkpoints.member import Member
from spin_agent.jobs.checkpoints.notices import Notices
from spin_agent.jobs.checkpoints.restore import Restore
from spin_agent.jobs.checkpoints.store import IN_USE
from spin_agent.jobs.checkpoints.watcher import Watcher
from spin_agent.jobs.troubles import Troubles, explain
from spin_agent.links.peers import Credentials
from spin_agent.shared.descriptors import allow_descriptors
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Frame
from spin_agent.shared.jobs import AttemptPlan, Contact, Spec, Verdict
from spin_agent.shared.rpc import in_background
from spin_agent.shared.saves import Saves

_TICK = 0.02
_PING = 1.0
_MISSED_PINGS = 2
_CONNECTIONS_EACH = 8  # that a leader may have with one member, with the heartbeats'
_SAME_STOP = 3.0  # a stop reaches a node from its peers and from the controller, up to this many seconds apart
_UNWATCHED = "its checkpoints could not be watched"


class Checkpoints:
    def __init__(self, spec: Spec, me: str, workspace: str, folder: str, troubles: Troubles) -> None:
        if len(spec["members"]) > 1 and not spec["linked"]:
            raise AgentError(
                "checkpoints are copied between the nodes, and these cannot reach each other",
                "Open some ports and name them in `peer_ports:` (`spinctl doctor` tests them), or drop --checkpoints.",
            )
        self.notices = Notices()
        self._spec, self._me, self._troubles = spec, me, troubles
        self._calls = Calls(me)
        self._member = Member(spec, workspace, folder, self._calls)
        self._leader: Leader | None = None
        self._finished: tuple[int | None, bool] = (None, False)  # the last attempt led, and whether it ended whole
        self._finishing = threading.Lock()
        self._watcher: Watcher | None = None  # while an attempt runs
        self._restored = -1  # the last turn whose restore is complete
        self._restoring_since: float | None = None
        self._is_interrupted = False
        self._calls.quick.update(report=self._hear, summary=self.notices.hear, restored=self._go_on, ping=self._ping)
        self._calls.slow["finish"] = self._finish

    # These do not block.

    @property
    def _is_kept_by_another(self) -> bool:
        return bool(self.notices.summary and self.notices.summary.get("kept_by_another"))

    def check_paths(self) -> None:
        self._member.resolve_paths().refuse_stray_links()

    def connect(self, credentials: Credentials, contacts: Callable[[], Mapping[str, Contact]]) -> None:
        self._calls.credentials, self._calls.contacts = credentials, contacts

    def answer(self, sock: socket.socket, request: Frame) -> None:
        try:
            in_background(self._calls.serve, sock, request)
        except RuntimeError:  # no thread can be started just now; the caller will try again
            sock.close()

    def interrupt(self) -> None:
        """The user has asked to stop. If the job has ended and is merging its last save, give that up."""
        if self._restoring_since and time.monotonic() > self._restoring_since + _SAME_STOP:
            self._is_interrupted = True

    # One attempt.

    def restore(self, plan: AttemptPlan, halted: Callable[[], str | None]) -> None:
        """Give this rank the last save, and begin to watch, unless the attempt is halted first."""
        turn = plan["attempt"]

        def check() -> None:
            if halted():
                raise cancelled()

        if self._me == plan["ranks"][0]:
            self._in_background(lambda: self._lead(plan, check), check)
        while self._restored < turn and not halted():
            time.sleep(_TICK)
        if reason := halted():
            self._is_interrupted = reason in ("stopped", "timeout") and self._restored < turn
        elif self._is_kept_by_another:
            self._member.leave()
        elif not (self.notices.summary and self.notices.summary["shared"]):
            self._watcher = self._member.watch()
            in_background(self._watch, self._watcher)
            in_background(self._report, self._watcher, plan)

    def terminating(self) -> None:
        """The attempt's processes are about to get TERM."""
        if self._watcher:
            with self._watcher.changed, self._troubles.noting(_UNWATCHED):
                self._watcher.look()
                self._watcher.writes.terminated_at = time.monotonic()

    def ended(self, succeeded: bool, was_killed: bool) -> None:
        """No process of the attempt is left."""
        if self._watcher:
            with self._troubles.noting(_UNWATCHED):
                self._watcher.end(succeeded, was_killed)
            self._watcher = None

    # The end of the job.

    def gather(self, plan: AttemptPlan, verdict: Verdict | None) -> list[str]:
        """Give every node that answers the last save. Return lines for the log."""
        if self._is_kept_by_another:
            return self.notices.take_unsaid()
        self._restoring_since = time.monotonic()
        if verdict and verdict["decider"] == self._me:
            self._lead_the_end(plan, verdict)
        elif verdict:
            self._await_the_end(verdict["decider"], plan["attempt"] + 1)
        if self._leader:
            self._leader.cancel()
        with self._troubles.noting("its checkpoints could not be tidied"):
            self._member.leave()
        return self.notices.take_unsaid()

    def _lead_the_end(self, plan: AttemptPlan, verdict: Verdict) -> None:
        turn = plan["attempt"] + 1
        allow_descriptors(_CONNECTIONS_EACH * len(self._spec["members"]))
        restore = Restore(self._spec, plan["ranks"], turn, self._calls, self.notices, self._check_for_interruption)
        try:
            self._in_background(
                lambda: restore.at_the_end(verdict["state"] == "succeeded"), self._check_for_interruption
            )
            self._check_for_interruption()
        except Exception as error:
            why = "the job was stopped." if self._is_interrupted else explain(error)
            self.notices.say(f"the nodes' checkpoints were not merged: {why}")
        self._tell_restored(restore.present, turn)

    def _await_the_end(self, decider: str, turn: int) -> None:
        missed, ping_at = 0, time.monotonic() + _PING
        while self._restored < turn and missed < _MISSED_PINGS and not self._is_interrupted:
            time.sleep(_TICK)
            if time.monotonic() >= ping_at:
                try:
                    self._restored, missed = max(self._calls.ask(decider, "ping")["restored"], self._restored), 0
                except AgentError:
                    missed += 1
                ping_at = time.monotonic() + _PING

    def _check_for_interruption(self) -> None:
        if self._is_interrupted:
            raise cancelled()

    # Leading.

    def _lead(self, plan: AttemptPlan, check: Check) -> None:
        ranks, turn = plan["ranks"], plan["attempt"]
        allow_descriptors(_CONNECTIONS_EACH * len(self._spec["members"]))
        try:
            if restored := Restore(self._spec, ranks, turn, self._calls, self.notices, check).before_attempt():
                check()
                self._leader = Leader(self._spec, plan, self._calls, self.notices, restored)
        except AgentError as error:
            if error.code != IN_USE or not self._spec["checkpoints_optional"]:
                raise
            problem = "another running job keeps the same checkpoint paths; if this one saves there, use --isolate"
            self.notices.problem(turn, problem, kept_by_another=True)
        while errors := self._tell_restored(ranks, turn):
            ranks = errors  # a rank that stays silent halts the attempt
            check()
            time.sleep(_PING)

    def _tell_restored(self, members: list[str], turn: int) -> list[str]:
        """Return those that could not be told."""
        untold = []

        def tell(member: str) -> None:
            try:
                self._calls.ask(member, "restored", turn=turn, summary=self.notices.summary)
            except AgentError:
                untold.append(member)

        in_parallel(members, tell, threads=len(members))
        self._restored = max(self._restored, turn)
        return untold

    def _in_background(self, work: Callable[[], object], check: Check) -> None:
        """Wait for the work, but return as soon as `check` raises, even if the work is waiting for a dead node."""
        errors: list[Exception] = []

        def run() -> None:
            try:
                work()
            except Exception as error:
                errors.append(error)

        thread = in_background(run)
        try:
            while thread.is_alive():
                check()
                thread.join(_TICK)
            check()
        except AgentError as error:
            if error.code != CANCELLED:
                raise
        else:
            if errors:
                raise errors[0]

    # Requests from other members.

    def _finish(self, check: Check, turn: int) -> Reply:
        with self._finishing:
            if (leader := self._leader) and leader.turn < turn:
                self._finished = (leader.turn, leader.finish(check))
                self._leader = None
        led, is_whole = self._finished
        return {"turn": led, "is_whole": is_whole, "summary": self.notices.summary, "lines": self.notices.take_unsaid()}

    def _hear(self, turn: int, rank: int, activity: Activity) -> None:
        if (leader := self._leader) and leader.turn == turn:
            leader.hear(rank, activity)

    def _go_on(self, turn: int, summary: Saves | None) -> None:
        self.notices.hear(summary)
        self._restored = max(self._restored, turn)

    def _ping(self) -> Reply:
        return {"restored": self._restored}

    # A rank's threads.

    def _watch(self, watcher: Watcher) -> None:
        while not watcher.activity["ending"]:
            with self._troubles.noting(_UNWATCHED):
                watcher.run()
            time.sleep(_PING)

    def _report(self, watcher: Watcher, plan: AttemptPlan) -> None:
        """Tell the leader of each change, on a thread of its own, since the watcher must never wait for the network."""
        rank, told, noted_at = plan["ranks"].index(self._me), watcher.activity, 0.0
        while not told["ending"]:
            activity = watcher.await_change(told, timeout=_PING)
            if (activity != told or activity["unfinished"]) and time.monotonic() >= noted_at + _PING:
                noted_at = time.monotonic()
                self._member.note_activity(list(watcher.files))
            try:
                if activity != told:
                    self._calls.ask(plan["ranks"][0], "report", turn=plan["attempt"], rank=rank, activity=activity)
                    told = activity
            except AgentError:
                if activity["ending"]:  # the leader will ask
                    return
                time.sleep(_PING)
