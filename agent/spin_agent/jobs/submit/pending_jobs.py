"""This node's jobs that have yet to start, and the requests about them from peers and from other versions' agents."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.keepalive import Keepalive
from spin_agent.jobs.submit import isolation
from spin_agent.jobs.submit.barrier import Board
from spin_agent.jobs.submit.gpu_queue import GpuQueue
from spin_agent.jobs.submit.pending_job import Dependencies, Ending, PendingJob
from spin_agent.jobs.submit.queue_records import Orphan
from spin_agent.jobs.supervise import control, shapes
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, Verdict
from spin_agent.shared.operations.start import CALLED_OFF, Accepted, Submission
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers, in_background, listen_privately, serve_all
from spin_agent.shared.verdict import STOPPED_EXIT_CODE
from spin_agent.sync.workspace import Workspace

_NEEDS_TICK = 0.25
_USUAL_START = 2.0  # seconds; after a slower start the controller asks for the output again
_KEPT = 600.0  # seconds for which a job's notices and reply stay, for slow members and for a repeated request


class _Slot:
    """What is known of one job id."""

    def __init__(self) -> None:
        self.board = Board()
        self.submitting = threading.Lock()
        self.job: PendingJob | None = None  # while it is pending
        self.reply: Accepted | AgentError | None = None
        self.answered = threading.Event()
        self.abandoned_in: str | None = None  # the workdir, if the controller has abandoned it


class PendingJobs:
    def __init__(self, node_paths: NodePaths) -> None:
        self.queue = GpuQueue()
        self.keepalive = Keepalive(node_paths)
        self._node_paths = node_paths
        self._needy: set[PendingJob] = set()  # parked until other jobs have succeeded
        self._is_checking_needs = False
        self._slots: dict[str, _Slot] = {}
        self._lock = threading.RLock()
        self._socket_path: str | None = None
        self._swept = time.monotonic()

    def for_peers(self) -> Handlers:
        return {"notice": self._notice, "ending": self._ending, "call_off": self._call_off}

    def is_empty(self) -> bool:
        return not any(slot.job for slot in list(self._slots.values()))

    def board(self, job: str) -> Board:
        return self._slot(job).board

    def submit(self, submission: Submission, own_contact: Contact | None, payload: bytes) -> Accepted:
        """A repeated request gets the first one's reply."""
        job = submission["spec"]["id"]
        slot = self._slot(job)
        with slot.submitting:
            if slot.reply is None and JobFolder.of(self._node_paths, job).state():  # an agent that has died took it
                slot.reply = Accepted(unseen=[], warnings=[], mismatch=None, pushed=None)
            if slot.reply is None:
                try:
                    slot.reply = self._accept(slot, submission, own_contact, payload)
                except Exception as error:
                    slot.reply = AgentError(**vars(AgentError.of(error)))  # a copy: its traceback holds the secrets
                    raise
                finally:
                    slot.answered.set()
        if isinstance(slot.reply, AgentError):
            raise AgentError(**vars(slot.reply))
        return slot.reply

    def refuse(self, job: str) -> None:
        """Tell the members that ask about a job that this node will not take it."""
        slot = self._slot(job)
        if not slot.board.is_submitted:
            slot.board.post("verdict", _abandoned(self._node_paths.node))
            slot.answered.set()

    def await_submission(self, job: str) -> None:
        """Wait a little for a job whose `submit` may still be on its way, or being worked on."""
        if JobFolder.of(self._node_paths, job).state() is None:
            self._slot(job).answered.wait(_USUAL_START)

    def abandon(self, job: str, workdir: str) -> None:
        slot = self._slot(job)
        with self._lock:
            slot.abandoned_in, pending = workdir, slot.job
            if pending:
                pending.stop(None)
            self.refuse(job)
        if not pending:
            self._undo(job, workdir)

    def adopt(self, orphan: Orphan) -> PendingJob:
        """The caller parks it."""
        job = self._hold(self._slot(orphan.submission["spec"]["id"]), orphan.submission)
        job.adopt(orphan.state)
        self.queue.advance_to(orphan.record["place"])
        return job

    def park(self, job: PendingJob) -> None:
        slot, once = self._slot(job.spec["id"]), threading.Lock()

        def start() -> None:
            try:
                job.start_in_turn()
            finally:
                self._release(slot, job)

        def wake() -> None:
            if once.acquire(blocking=False):
                try:
                    in_background(start)
                except RuntimeError as error:  # no thread can be started, and nothing else would close the record
                    job.give_up(job.failure(error))
                    self._release(slot, job)

        job.park(wake)
        with self._lock:
            if job.needs and not once.locked():
                self._needy.add(job)
            if self._needy and not self._is_checking_needs:
                try:
                    self._is_checking_needs = bool(in_background(self._check_needs))
                except RuntimeError as error:
                    job.fail(error)

    def _check_needs(self) -> None:
        while True:
            for job in list(self._needy):
                if not job.check_needs():
                    self._needy.discard(job)
            time.sleep(_NEEDS_TICK)
            with self._lock:
                self._is_checking_needs = bool(self._needy)
                if not self._needy:
                    return

    def _hold(self, slot: _Slot, submission: Submission) -> PendingJob:
        agent = Dependencies(self._node_paths, self.queue, self.keepalive, self._open_socket, self._ending)
        with self._lock:
            if slot.abandoned_in:
                raise AgentError("the job was stopped before it started", code=CALLED_OFF)
            job = slot.job = PendingJob(agent, slot.board, submission)
            slot.board.is_submitted = True
            return job

    def _accept(self, slot: _Slot, submission: Submission, own_contact: Contact | None, payload: bytes) -> Accepted:
        job, is_parked = self._hold(slot, submission), False
        try:
            accepted = job.accept(own_contact, payload)
            if is_parked := job.spec["waits"]:
                self.park(job)
            return accepted
        finally:
            if not is_parked:
                self._release(slot, job)

    def _release(self, slot: _Slot, job: PendingJob) -> None:
        with self._lock:
            slot.job, slot.board.last_used = None, time.monotonic()
        slot.board.on_call_off = None  # it holds the job, and so its secrets
        self.keepalive.release(job.spec["id"])
        job.pass_stop_on()
        if slot.abandoned_in:
            self._undo(job.spec["id"], slot.abandoned_in)

    def _undo(self, job: str, workdir: str) -> None:
        if state := JobFolder.of(self._node_paths, job).state():
            control.stop(job, state, "stopped", None, [])
        else:
            control.abandon(self._node_paths, job)  # an agent that has died may have prepared a supervisor
            isolation.discard(Workspace(self._node_paths.resolve(workdir)), job)

    def _slot(self, job: str) -> _Slot:
        with self._lock:
            if (now := time.monotonic()) - self._swept > _KEPT:
                self._swept = now
                self._slots = {key: s for key, s in self._slots.items() if s.job or now - s.board.last_used < _KEPT}
            if job not in self._slots:
                self._slots[job] = _Slot()
            return self._slots[job]

    def _open_socket(self) -> str:
        """A waiting job's record names this socket, so that an agent of any version can pass a stop on to it."""
        with self._lock:
            if self._socket_path is None:
                path = self._node_paths.socket(f"queue of {os.getpid()}")
                in_background(serve_all, listen_privately(path), {"dequeue": self._dequeue})
                self._socket_path = path
            return self._socket_path

    def _dequeue(self, job: str, grace: float | None) -> None:
        with self._lock:
            if pending := self._slot(job).job:
                pending.stop(grace)
        if not pending:  # it has started since the caller read its record
            control.ask(self._node_paths.socket(job), "stop", reason="stopped", grace=grace, lost=[])

    def _notice(self, job: str, key: str) -> dict[str, Any]:
        return self.board(job).read(key)

    def _call_off(self, job: str, reason: Verdict) -> None:
        shapes.check(reason, shapes.VERDICT)
        self.board(job).call_off(reason)

    def _ending(self, job: str) -> Ending:
        state = control.current_state(JobFolder.of(self._node_paths, job))
        if state is None or (state["over"] and state["verdict"] is None):
            raise AgentError(f"{self._node_paths.node} has lost job {job}, which this one needs")
        return {"verdict": state["verdict"] if state["over"] else None, "last_place": self.queue.last_place}


def _abandoned(node: str) -> Verdict:
    """For peers that ask about a job whose submission never came."""
    return Verdict(
        state="stopped", exit_code=STOPPED_EXIT_CODE, cause=None, nodes={}, attempt=0, witnesses=0, decider=node
    )
