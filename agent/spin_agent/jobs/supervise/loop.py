"""Driving a member from the job's start to its verdict.

`Consensus` makes the decisions, `Runner` runs the command and `Recorder` saves the job's state. This module connects
them. One thread owns the consensus and the heartbeats, and a second the runner. Other threads pass the first their work
through a queue, so it never waits for them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
import time
from typing import Callable, NoReturn

from spin_agent.jobs import membership
from spin_agent.jobs.folder import first_plan
from spin_agent.jobs.lease import Lease
from spin_agent.jobs.run.attempt import Attempt
from spin_agent.jobs.supervise import claims, watchdog
from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.jobs.supervise.member import Member
from spin_agent.jobs.supervise.memory import Revival
from spin_agent.jobs.supervise.part import Part, Phase
from spin_agent.jobs.supervise.recorder import Recorder
from spin_agent.shared.jobs import AttemptPlan, HaltReason, Outcome, State, WaitingFor
from spin_agent.shared.operations.outages import Advice
from spin_agent.shared.rpc import in_background
from spin_agent.sync import job_code
from spin_agent.sync.workspace import Workspace
from spin_agent.system import network, processes


class Loop:
    def __init__(self, member: Member) -> None:
        self.attempt: Attempt | None = None  # while it has processes
        self._member, self._spec, self._runner = member, member.spec, member.runner
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._on_end_wait: WaitingFor | None = None
        self._concluding = False
        self._lease = Lease.of(member.spec, member.folder.path)
        in_background(self._do_work)  # start now, since the job may later use up the node's threads

    # For any thread.

    def stop(self, reason: HaltReason, grace: float | None, lost: list[str]) -> None:
        def stop() -> None:
            self._recorder.state["lost"] = sorted({*self._recorder.state["lost"], *lost})
            self._consensus.request_stop(reason, self._spec["grace"] if grace is None else grace)

        if self._runner.checkpoints:
            self._runner.checkpoints.interrupt()
        self._hand_over(stop)
        if self._member.readiness:
            self._member.readiness.close()

    def advise(self, advice: Advice) -> None:
        def hear() -> None:
            self._consensus.vouch(advice["unreachable"], advice["attempt"], time.monotonic(), advice["following"])
            if advice["verdict"]:
                self._consensus.told(advice["verdict"])

        self._hand_over(hear)

    def unfollow(self) -> None:
        self._hand_over(lambda: self._consensus.controller_left())

    def wake(self) -> None:
        self._hand_over(lambda: None)

    def _hand_over(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)
        if self._member.heartbeats:
            self._member.heartbeats.wake()

    # The thread that owns the consensus.

    def begin(self, state: State, revival: Revival | None = None) -> None:
        """From here on, the record names this supervisor."""
        member, plan = self._member, first_plan(self._spec)
        self._recorder = Recorder(self._spec, state, member.folder, self._runner, member.troubles)
        if not self._spec["linked"]:
            plan = {**plan, "ranks": [member.name], "spares": []}
        self._consensus = Consensus(self._spec, member.name, plan, time.monotonic(), self._recorder.store, revival)
        self._offer_port()

    def run(self, started: threading.Event) -> None:
        """Return when this member has nothing left to do. `started` is set after the first turn."""
        try:
            self._empty_inbox()  # a stop that is waiting must come before any decision on a restart
            self._turn()
            started.set()
            while not self._may_leave():
                self._await_news()
                self._empty_inbox()
                self._turn()
            if self._member.heartbeats:
                self._member.heartbeats.leave(1.0)
        except Exception as error:
            self._crash(error)

    def _may_leave(self) -> bool:
        if not self._recorder.state["over"]:
            return False
        if self._spec["on_end"] and not self._consensus.may_leave():
            # It may stay for long, to tell absent members that on_end has run. It holds nothing, and `clean` ends it.
            self._member.resources.dismiss_watchdog()
            return not os.path.isdir(self._member.folder.path)
        return self._consensus.may_leave()

    def _crash(self, error: Exception) -> NoReturn:
        """Save the error and exit. The watchdog then ends the job, which must not run unsupervised, and reports it."""
        try:
            self._member.troubles.add(watchdog.CRASHED, error)
            self._member.folder.try_to_save({**self._recorder.state, "troubles": self._member.troubles.all()})
        finally:
            os._exit(1)

    def _await_news(self) -> None:
        timeout = self._consensus.beat / 2 if self._consensus.is_calm else 0.05
        if heartbeats := self._member.heartbeats:
            for status in heartbeats.wait(timeout):
                self._consensus.receive(status, time.monotonic())
            for member in heartbeats.refusals():
                self._consensus.refused(member)
        else:
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=timeout)()

    def _empty_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _turn(self) -> None:
        consensus, readiness = self._consensus, self._member.readiness
        consensus.paused = bool(self.attempt and self.attempt.breakpoints.paused())
        if self.attempt:
            self._watch(self.attempt, consensus.part)
        if self._lease and not (consensus.stop or consensus.verdict) and self._lease.has_lapsed():
            consensus.request_stop("stopped", self._spec["grace"])
        lacks = readiness.lacks if readiness else None
        consensus.lacks = lacks if lacks in (None, "secrets", "gpus") else "nodes"
        was_halted = consensus.halt
        messages = consensus.advance(time.monotonic())
        if consensus.halt and not was_halted:
            self._offer_port()
        self._recorder.update(consensus, lacks, (lacks == "secrets" and self._on_end_wait) or consensus.waiting_for)
        if heartbeats := self._member.heartbeats:
            for member, status in messages:
                heartbeats.post(member, status)
        self._carry_out(consensus.part)

    def _watch(self, attempt: Attempt, part: Part) -> None:
        part.restoring(self._runner.restoring_at)
        part.last_output = max(part.last_output, attempt.last_output)
        attempt.watch_memory(at_most_every=self._consensus.beat / 4)
        if self._runner.ranks and self._spec["hang_timeout"]:
            part.last_progress = self._runner.ranks.last_progress()

    def _carry_out(self, part: Part) -> None:
        if part.phase is Phase.RUNNING and self.attempt is None:
            plan = self._consensus.plan
            self.attempt = self._runner.open(plan["attempt"])
            self._work.put(functools.partial(self._run_attempt, self.attempt, plan, part))
        elif part.phase is Phase.ENDING and part.halted_by and self.attempt:
            self.attempt.halt(part.halted_by)
        elif part.phase is Phase.OVER and not self._concluding:
            self._concluding = True
            self._work.put(self._conclude)

    def _cleared(self) -> None:
        self.attempt = None
        self._offer_port()
        self._consensus.part.cleared(time.monotonic())

    def _offer_port(self) -> None:
        if self._spec["restarts"]:
            with self._member.troubles.noting("it found no free port for a restart"):
                self._consensus.port = network.master_port(self._spec["peer_ports"], avoid=self._consensus.plan["port"])

    # The runner's thread.

    def _do_work(self) -> None:
        try:
            while True:
                self._work.get()()
        except Exception as error:
            self._hand_over(functools.partial(self._crash, error))

    def _run_attempt(self, attempt: Attempt, plan: AttemptPlan, part: Part) -> None:
        def report(result: Outcome, when: float) -> None:
            self._hand_over(lambda: part.exited(result, when, time.monotonic()))

        attempt.on_failing = lambda: self._hand_over(lambda: part.failing(time.monotonic()))
        self._runner.run(attempt, plan, lambda: self._consensus.grace, report)
        self._hand_over(self._cleared)

    def _conclude(self) -> None:
        member, verdict, script = self._member, self._consensus.verdict, self._spec["on_end"]
        self._runner.gather_saves(self._consensus.plan, verdict)
        # If the nodes are not linked, each decides for itself, so only the first runs on_end.
        is_its_turn = self._consensus.runs_on_end and (self._spec["linked"] or member.name == self._spec["members"][0])
        if script and verdict and is_its_turn:
            with member.troubles.noting("on_end did not run to its end"):
                self._await_readiness()
                membership.note_on_end(member.folder.path)
                self._runner.run_on_end(script, verdict)
        if member.readiness:
            member.readiness.close()
        if member.readiness or not self._runner.log_sizes:
            end_descendants()
        with member.troubles.noting("its GPUs could not be released early"):
            claims.release(member.resources.claim)
        with member.troubles.noting(job_code.STILL_THERE):
            job_code.leave(Workspace(self._recorder.state["workspace"]), self._spec, member.name)
        self._hand_over(lambda: self._recorder.close(self._consensus))

    def _await_readiness(self) -> None:
        """on_end often needs a secret, such as a webhook's address, so it waits for them as an attempt would."""
        if readiness := self._member.readiness:
            limit = self._spec["rejoin_within"]
            self._on_end_wait = WaitingFor(what="secrets", nodes=[self._member.name], until=time.monotonic() + limit)
            readiness.finish(limit)


def end_descendants() -> None:
    """End whatever `activate` left behind on a node that never ran the command."""
    processes.end("", time.monotonic, os.getpid())
