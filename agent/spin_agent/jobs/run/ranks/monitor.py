"""Watching the ranks of one attempt on this node. It has no thread of its own: the ranks' messages drive it."""

from __future__ import annotations

import socket
import threading
import time

from spin_agent.jobs.run import stacks
from spin_agent.jobs.run.attempt import Attempt
from spin_agent.jobs.run.ranks import frames
from spin_agent.jobs.run.ranks.tracker import Tracker
from spin_agent.jobs.run.workers import Message, Worker
from spin_agent.shared.jobs import Outcome, Spec
from spin_agent.shared.operations.ranks import Depth, Survey
from spin_agent.shared.ranks.evidence import STANDSTILL, RankEvidence
from spin_agent.shared.ranks.hangs import THRESHOLD
from spin_agent.shared.rpc import in_background
from spin_agent.worker.collectives import ASK_ENTRIES, ASK_PROFILE

_TIMEOUTS = {ASK_ENTRIES: 1.5, ASK_PROFILE: 2.5}  # seconds for a rank to answer
_ENDING = 45.0  # seconds that a launcher may take to exit after a rank has failed
_UNCOUNTED = "--hang-timeout cannot watch rank {}: this torch does not count the collectives of its process groups"


class RankMonitor:
    def __init__(self, attempt: Attempt, spec: Spec, node: str, folder: str, stacks_file: str) -> None:
        """Make this before the attempt starts."""
        self._attempt, self._node, self._folder, self._stacks_file = attempt, node, folder, stacks_file
        self._must_warn = spec["hang_timeout"] is not None
        self._trackers: dict[Worker, Tracker] = {}
        self._changed = threading.Condition()
        self._at_failure: tuple[float, list[RankEvidence]] | None = None
        self._noting_failure = threading.Lock()
        attempt.failures.before_ending = self.note_failure
        workers = attempt.workers
        workers.on("register", self._registered)
        workers.on("reporter", self._connected)
        workers.on("reporter-failed", lambda worker, _: self._trackers[worker].lose_reporter())
        workers.on("report", self._reported)
        workers.on("gone", self._gone)
        workers.on("exception", self._raised)

    def last_progress(self) -> float | None:
        """When a collective last moved here. None if no rank has a process group, so that the other nodes decide."""
        now = time.monotonic()
        seconds = [one for tracker in self._ranks() if (one := tracker.time_without_progress(now)) is not None]
        return now - min(seconds) if seconds else None

    def survey(self, depth: Depth) -> Survey:
        asked_at = time.monotonic()
        if depth != "known":
            self._ask(ASK_PROFILE if depth == "profile" else ASK_ENTRIES)
        # A signal can cut a sleep in C short, so a rank that holds the GIL gets one only once it seems to hang.
        evidence = self._evidence(has_failed=False, signal_after=THRESHOLD if depth != "known" else None)
        for tracker, one in evidence.items():
            if depth != "known" and (tracker.answered_at >= asked_at or tracker.has_current_entries()):
                tracker.add_detail(one)
        return Survey(ranks=list(evidence.values()), quiet=time.monotonic() - self._attempt.last_output)

    def note_failure(self) -> list[RankEvidence]:
        """Keep the evidence as it is at the first sign of a failure, before the launcher ends the other ranks."""
        with self._noting_failure:
            if not self._is_distributed():
                return []
            if self._at_failure is None or time.monotonic() - self._at_failure[0] > _ENDING:
                evidence = self._evidence(has_failed=True, signal_after=STANDSTILL)
                self._at_failure = time.monotonic(), list(evidence.values())
            return self._at_failure[1]

    def add_evidence(self, result: Outcome) -> None:
        """Store the evidence with an outcome, if some rank stood still. Call this before ending any process."""
        if result["exit_code"] == 0 or not self._is_distributed():
            return
        if result["halted_by"] in ("stall", "hang"):
            self._ask(ASK_ENTRIES)
        if result["halted_by"] in (None, "failure"):
            evidence = self.note_failure()
        else:
            evidence = list(self._evidence(has_failed=False, signal_after=STANDSTILL).values())
        if any(one["still"] >= STANDSTILL for one in evidence):
            result["ranks"] = evidence

    def _is_distributed(self) -> bool:
        return any((tracker.worker.world_size or 1) > 1 for tracker in self._ranks())

    def _ranks(self) -> list[Tracker]:
        """For each rank its live process, or else the last that had it. A launcher's ranks hide Pythons without one."""
        chosen = {worker.rank: worker for worker in list(self._trackers) if not worker.is_launcher}
        chosen.update((worker.rank, worker) for worker in self._attempt.workers.ranks())
        ranked = [worker for worker in chosen.values() if worker.source != "alone"]
        workers = sorted(ranked or chosen.values(), key=lambda worker: worker.rank)
        return [tracker for tracker in map(self._trackers.get, workers) if tracker]

    def _ask(self, request: bytes) -> None:
        asked_at = time.monotonic()
        asked = [one for one in self._ranks() if one.requests and not one.silence(asked_at)]
        asked = [one for one in asked if request == ASK_PROFILE or not one.has_current_entries()]
        for tracker in asked:
            tracker.ask(request)
        with self._changed:
            self._changed.wait_for(
                lambda: all(one.has_answered(request, asked_at) or not one.requests for one in asked),
                _TIMEOUTS[request],
            )

    def _evidence(self, has_failed: bool, signal_after: float | None) -> dict[Tracker, RankEvidence]:
        """A rank that has not reported for `signal_after` seconds gives its stack by a signal."""
        signalled = {}
        for tracker in self._ranks():
            if signal_after is not None and tracker.worker.gone_at is None:
                limit = signal_after if tracker.requests or has_failed else 0.0
                if tracker.silence(time.monotonic()) > limit:
                    signalled[tracker] = stacks.read(tracker.worker.pid, self._stacks_file)
        paused = {pause["pid"] for pause in self._attempt.breakpoints.paused()}
        with self._changed:
            now = time.monotonic()
            return {
                one: one.evidence(
                    now, signalled.get(one, []), has_failed=has_failed, is_paused=one.worker.pid in paused
                )
                for one in self._ranks()
            }

    # Messages from the ranks.

    def _registered(self, worker: Worker, message: Message) -> None:
        if worker not in self._trackers or not self._trackers[worker].requests:
            replaced = [other for other in self._trackers if other.gone_at is not None and other.rank == worker.rank]
            trackers = {other: tracker for other, tracker in self._trackers.items() if other not in replaced}
            self._trackers = {**trackers, worker: Tracker(worker, self._node, self._folder, message.at)}

    def _connected(self, worker: Worker, message: Message) -> None:
        self._trackers[worker].requests = socket.socket(fileno=message.descriptors[0])

    def _reported(self, worker: Worker, message: Message) -> None:
        tracker = self._trackers[worker]
        with self._changed:
            tracker.hear(message.fields, message.at)
            self._changed.notify_all()
        if self._must_warn and message.fields["numbers"] and not tracker.is_counted:
            self._must_warn = False
            self._attempt.say_from_handler(_UNCOUNTED.format(worker.rank))

    def _raised(self, worker: Worker, message: Message) -> None:
        self._trackers[worker].raised_at = frames.of_traceback(message.fields["traceback"])
        if worker.has_group:
            in_background(self.note_failure)

    def _gone(self, worker: Worker, _: Message) -> None:
        with self._changed:
            if tracker := self._trackers.get(worker):
                tracker.close()
            self._changed.notify_all()
