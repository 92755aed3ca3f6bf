"""What the supervisor remembers of one rank. It outlives the process, since waiting ranks die of their timeout."""

from __future__ import annotations

import contextlib
import functools
import socket
from typing import Any, Mapping, Sequence

from spin_agent.jobs.run.ranks import frames
from spin_agent.jobs.run.ranks.recorder import History
from spin_agent.jobs.run.stacks import Frame, without_hook
from spin_agent.jobs.run.workers import Worker
from spin_agent.shared.ranks.evidence import STANDSTILL, Activity, Condition, Profile, RankEvidence, unrecorded
from spin_agent.shared.ranks.wording import name_line
from spin_agent.worker.collectives import ASK_ENTRIES

_SILENT_AFTER = 2.5  # seconds; longer than a profile takes
_LATEST_LOOK = 8.0  # seconds of standstill after which the entries are read, however long the job's standstills are
_DYING = 5.0  # seconds between the end of a wait and the failure that it caused
_BUSY_BYTES = 500_000  # read or written between two reports


class _Answer:
    """A report that has the recorder's entries. They are parsed only if someone looks."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.stack = without_hook(fields["stack"])
        self.gpu: int | None = fields["gpu"]
        self.profile: list[tuple[list[Frame], bool, float]] | None = fields["profile"]
        self._entries = fields["entries"]

    @functools.cached_property
    def history(self) -> History | None:
        try:
            return History(**self._entries)
        except Exception:  # a private format, which any release of torch may change
            return None


class _Standstill:
    """A time in which the rank's counters have not moved."""

    def __init__(self, since: float, counters: object) -> None:
        self.since = self.until = since
        self.counters = counters
        self.stack: list[Frame] = []
        self.stack_in_call: list[Frame] = []
        self.answer: _Answer | None = None
        self.was_asked = False
        self.busy_at: float | None = None
        self.bytes_moved: int | None = None

    @property
    def length(self) -> float:
        return self.until - self.since


class Tracker:
    def __init__(self, worker: Worker, node: str, folder: str, now: float) -> None:
        self.worker = worker
        self.requests: socket.socket | None = None  # to its reporter, once it has a process group
        self.is_counted = False  # whether it has a process group whose collectives are all counted
        self.answered_at = float("-inf")
        self.raised_at: list[Frame] = []  # the frames of an exception that nothing caught
        self._node, self._folder = node, folder
        self._has_group = worker.has_group  # or is making one
        self._is_recorded: bool | None = None
        self._standstill = self._longest_lately = _Standstill(now, None)
        self._longest = [0.0, 0.0]  # of the standstills that have ended
        self._answer: _Answer | None = None

    def ask(self, request: bytes) -> None:
        if self.requests:
            with contextlib.suppress(OSError):
                self.requests.send(request, socket.MSG_DONTWAIT)

    def lose_reporter(self) -> None:
        self._is_recorded, self.is_counted = False, False
        self.close()

    def close(self) -> None:
        requests, self.requests = self.requests, None
        if requests:
            requests.close()

    def hear(self, fields: Mapping[str, Any], now: float) -> None:
        recorded, numbers, stack = fields["counters"], fields["numbers"], without_hook(fields["stack"] or [])
        self.is_counted = bool(numbers) and (None not in numbers or (bool(recorded) and set(numbers) == {None}))
        self._has_group = bool(numbers)
        # NCCL counts its first collective before it connects, and records it only after.
        self._is_recorded = recorded is not None and (bool(recorded) or all((number or 0) <= 1 for number in numbers))
        # If nothing counts the collectives, only the stack shows movement.
        counters = (recorded, numbers) if self.is_counted or not numbers else (recorded, numbers, stack)
        if counters != self._standstill.counters or frames.is_replaying(stack):
            self._end_standstill(now)
            self._standstill = _Standstill(now, counters)
        standstill = self._standstill
        standstill.until = now
        if stack:
            self._note_activity(standstill, stack)
        if fields["entries"]:
            standstill.answer = self._answer = _Answer(fields)
            self.answered_at = now
        # A dump holds the GIL for some 10 ms, so only an unusually long standstill gets one.
        is_unusual = standstill.length >= max(STANDSTILL, min(self._longest[0], _LATEST_LOOK))
        if is_unusual and not (standstill.answer or standstill.was_asked):
            standstill.was_asked = True
            self.ask(ASK_ENTRIES)

    def _end_standstill(self, now: float) -> None:
        self._longest = sorted([*self._longest, self._standstill.length])[1:]
        if self._standstill.length >= self._longest_lately.length or now - self._longest_lately.until > _DYING:
            self._longest_lately = self._standstill

    def _note_activity(self, standstill: _Standstill, stack: list[Frame]) -> None:
        moved = _bytes_moved(self.worker.pid)
        if frames.shows_work(standstill.stack, stack) or moved - (standstill.bytes_moved or moved) >= _BUSY_BYTES:
            standstill.busy_at = standstill.until
        standstill.stack, standstill.bytes_moved = stack, moved
        if frames.call(stack) or frames.is_in_backward(stack):
            standstill.stack_in_call = stack

    def silence(self, now: float) -> float:
        """Seconds since it last reported, or 0 if it reports as it should."""
        seconds = (self.worker.gone_at or now) - self._standstill.until
        return seconds if seconds >= _SILENT_AFTER or self._standstill.counters is None else 0.0

    def still(self, now: float) -> float:
        return self._standstill.length + self.silence(now)

    def time_without_progress(self, now: float) -> float | None:
        """For --hang-timeout. None if it has no process group, and 0 if its collectives are not counted."""
        if not self._has_group or self.worker.gone_at is not None:
            return None
        return self.still(now) if self.is_counted or self._is_recorded is None else 0.0

    def has_answered(self, request: bytes, since: float) -> bool:
        return self.answered_at >= since and (request == ASK_ENTRIES or bool(self._answer and self._answer.profile))

    def has_current_entries(self) -> bool:
        return self._standstill.answer is not None and self._standstill.length >= STANDSTILL

    def evidence(self, now: float, signalled: Sequence[Frame], *, has_failed: bool, is_paused: bool) -> RankEvidence:
        """`signalled` is the stack of a rank that does not report. If the job `has_failed`, describe it just before."""
        worker, standstill = self.worker, self._standstill
        ended_at = worker.gone_at or now
        if (
            has_failed
            and self._longest_lately.length > standstill.length
            and ended_at - self._longest_lately.until < _DYING
        ):
            standstill = self._longest_lately
        condition = "paused" if is_paused else self._condition(now, has_failed)
        is_current = condition in ("running", "paused") or (has_failed and condition == "exited")
        own = (has_failed and standstill.stack_in_call) or standstill.stack
        stack = self.raised_at if condition == "raised" else signalled or (own if is_current else [])
        history = self._answer.history if self._answer else None
        is_recorded = self._is_recorded and (history is not None or self._answer is None)
        current = standstill.answer.history if standstill.answer and is_recorded else None

        call = frames.call(stack) or ("backward" if frames.is_in_backward(stack) and not current else None)
        if condition == "starting" and worker.has_group:
            call = "init_process_group"
        waiting = (current.waiting() if current else None) if is_current else None
        waiting = waiting or (unrecorded(call) if call and condition != "silent" else None)
        return RankEvidence(
            rank=worker.rank,
            node=self._node,
            pid=worker.pid,
            gpu=self._answer.gpu if self._answer else None,
            world=worker.world_size,
            condition=condition,
            still=standstill.length + self.silence(now) + (now - ended_at if condition == "exited" else 0.0),
            usual_pause=self._longest[0],
            is_recorded=is_recorded,
            entered=current.entered() if current else {},
            last=history.last() if history else None,
            waiting=None if is_paused else waiting,
            step=history.step() if history else None,
            place=frames.place(stack or (self._answer.stack if self._answer and is_current else []), self._folder),
            is_in_call=call is not None or frames.is_in_backward(stack),
            frames=frames.describe(stack, self._folder),
            activity=_activity(standstill, stack, condition),
            timeline=None,
            profile=None,
        )

    def add_detail(self, evidence: RankEvidence) -> None:
        """Add what the last answer says about the rank's pace."""
        if self._answer and self._answer.history:
            evidence["timeline"] = self._answer.history.timeline(self.worker.world_size or 1)
            evidence["profile"] = _profile(self._answer.profile, self._folder) if self._answer.profile else None

    def _condition(self, now: float, has_failed: bool) -> Condition:
        gone_at = self.worker.gone_at
        if gone_at is not None and not (has_failed and now - gone_at < _DYING):
            return "exited"
        if self.raised_at and not has_failed:
            return "raised"
        if self._is_recorded is None:
            return "starting"
        return "silent" if self.silence(now) else "running"


def _activity(standstill: _Standstill, stack: Sequence[Frame], condition: Condition) -> Activity | None:
    if (
        condition == "running"
        and standstill.busy_at is not None
        and standstill.until - standstill.busy_at < max(standstill.length / 2, 3)
    ):
        return "busy"
    return "long-task" if frames.is_in_long_task(stack) else None


def _profile(samples: Sequence[tuple[list[Frame], bool, float]], folder: str) -> Profile:
    total = sum(seconds for _, _, seconds in samples)
    profile = Profile(places={}, pending=0.0, blocked=0.0)
    for stack, is_pending, seconds in samples:
        share = seconds / total
        profile["pending"] += share * is_pending
        profile["blocked"] += share * bool(frames.call(stack))
        if place := frames.place(without_hook(stack), folder):
            profile["places"][name_line(place)] = profile["places"].get(name_line(place), 0.0) + share
    return profile


def _bytes_moved(pid: int) -> int:
    """What the process has read and written, so that a long save or download is not taken for a hang."""
    with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{pid}/io") as file:
        words = file.read().split()
        return int(words[1]) + int(words[3])
    return 0
