"""Waiting for a job's end on all of its nodes, through lost connections."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from spin.config import Node
from spin.errors import Gone, Refused, SpinError
from spin.jobs import unlinked
from spin.jobs.conditions import Waiting, waiting_of
from spin.jobs.info import JobInfo, describe, missing_report
from spin.jobs.outages import OutageHelp
from spin.jobs.troubles import warn_of_troubles
from spin.transport.connections import retry_pause
from spin.transport.context import Context
from spin_agent.shared.jobs import Report, Spec
from spin_agent.shared.operations import jobs
from spin_agent.shared.rpc import in_background

_POLL, _POLL_IN_OUTAGE = 5.0, 2.0
_TIMEOUT = 60.0  # seconds to wait for an unreachable node after all the others finish, unless they have lost it
_NEW_DEADLINE = 30.0  # seconds by which a job's wait must grow to be mentioned again
_LATE = 2.0  # seconds by which a lost node's answer may be overdue; its connection takes far longer to time out


class JobWaiter:
    def __init__(
        self, context: Context, spec: Spec, nodes: Sequence[Node], *, just_heard: bool = False, delay: float = 0.0
    ) -> None:
        """`just_heard` skips the first request, which only shows that a node is there.

        No node is asked for `delay` seconds, or until `wait` is called. By then `heard` may have told all.
        """
        context.connections.check_open()
        self._context = context
        self._spec = spec
        self._nodes = {node.name: node for node in nodes}
        self._interval = _POLL if spec["linked"] else unlinked.POLL
        self._changed = threading.Condition()
        self._finished: dict[str, Report | None] = {}  # None: it has no record of the job
        self._gone = set(spec["members"]) - self._nodes.keys()  # no longer in the set, or given back
        self._silent_since = dict.fromkeys(self._gone, float("-inf"))
        self._is_decided = False  # whether some node has the verdict that the members agreed on
        self._given_up: set[str] = set()
        self._result: JobInfo | None = None
        self._crash: Exception | None = None  # what ended a thread, for `wait` to raise
        self._closed, self._is_wanted = threading.Event(), threading.Event()
        self._help = OutageHelp(context, spec, self._nodes, following=True)
        self._waits = _WaitNotes(context, spec)
        self._failures = unlinked.FailureWatch(context.connections, spec, nodes)
        if unlinked.needs_watching(spec):
            self._start(self._failures.run, self._closed)
            delay = 0.0
        first_wait = max(self._interval - delay, 0.0) if just_heard else 0.0
        # When each node that is neither finished nor silent should have answered.
        self._due = dict.fromkeys(self._nodes, time.monotonic() + delay + first_wait + _LATE)
        self._start(self._poll_all, delay, first_wait)

    def wait(self, timeout: float | None = None) -> JobInfo | None:
        """Return how the job ended, or None if it is not over in time."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self._is_wanted.set()
        with self._changed:
            self._conclude()
            while self._result is None and (deadline is None or time.monotonic() < deadline):
                self._changed.wait(0.5 if deadline is None else min(deadline - time.monotonic(), 0.5))
                self._conclude()
        if self._result and self._given_up:
            self._break_tie()
        return self._result

    def given_up(self) -> set[str]:
        """The members that the result was reached without. Empty until there is a result."""
        with self._changed:
            self._conclude()
            return self._given_up

    def may_readmit(self) -> bool:
        """Whether a member that has no record of the job may yet be given it."""
        return bool(self._spec["restarts"]) and self._result is None and not self._is_decided

    def heard(self, node: Node, report: Report) -> None:
        warn_of_troubles(self._context.reporter, self._spec["id"], {node.name: report})
        self._failures.heard(node.name, report)
        self._help.heard(node.name, report)
        with self._changed:
            if self._silent_since.pop(node.name, None) is not None:
                self._context.reporter.note(f"{node.name}: connected again")
            if report["over"]:
                self._is_decided |= self._spec["linked"] and report["verdict"] is not None
                self._finish(node, report)
            elif node.name not in self._finished:
                self._due[node.name] = time.monotonic() + self._interval + _LATE
        self._waits.heard(node.name, report)

    def close(self) -> None:
        if self._result is None:
            self._help.unfollow()
        self._closed.set()
        self._is_wanted.set()

    def _conclude(self) -> None:
        if self._result:
            return
        if self._crash:
            raise self._crash
        now = time.monotonic()
        if not all(self._is_decided and now > due for due in self._due.values()):
            return
        reports = {name: report for name, report in self._finished.items() if report}
        if name := missing_report(self._spec, reports):
            del self._finished[name]
            self._due[name] = now + _LATE
            self._start(self._poll, self._nodes[name], 0.0, True)
            return
        silent = set(self._spec["members"]) - self._finished.keys()
        info = describe(self._spec, reports, silent, self._context.connections.clock_offsets())
        awaited = {node.name for node in info.nodes if node.name in silent and node.state != "lost"}
        timed_out = all(now - self._silent_since.get(name, now) >= _TIMEOUT for name in awaited)
        if (info.is_over and timed_out) or silent <= self._gone:
            self._result, self._given_up = info, silent

    def _break_tie(self) -> None:
        """Of an even split, the half that the user has been told about must still count once the other is back."""
        with self._changed:
            verdicts = {self._nodes[name]: report["verdict"] for name, report in self._finished.items() if report}
        half = len(self._spec["members"]) / 2
        tied = [node for node, verdict in verdicts.items() if verdict and verdict["witnesses"] == half]
        self._context.connections.call_each(tied, jobs.witness(job=self._spec["id"]))

    def _start(self, function: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                function(*arguments)
            except Exception as error:
                with self._changed:
                    self._crash = error
                    self._changed.notify_all()

        in_background(run)

    def _poll_all(self, delay: float, first_wait: float) -> None:
        self._is_wanted.wait(delay)
        for node in self._nodes.values():
            if self._should_ask(node):
                self._start(self._poll, node, first_wait, False)

    def _should_ask(self, node: Node) -> bool:
        return not (self._closed.is_set() or node.name in self._finished or node.name in self._gone)

    def _poll(self, node: Node, wait: float, full: bool) -> None:
        pause, last_heard = 0.25, time.monotonic()
        while self._should_ask(node):
            try:
                report = self._context.connections.call(
                    node, jobs.await_job(job=self._spec["id"], wait=wait, full=full)
                )
                self.heard(node, report)
                report = self._offer_help(node, report)
            except SpinError as error:
                if self._closed.is_set():
                    return
                self._missed(node, error, last_heard)
                pause = retry_pause(error, pause)
                self._closed.wait(pause if self._should_ask(node) else 0)
            else:
                wait = min(self._interval, _POLL_IN_OUTAGE) if self._help.is_wanted_by(report) else self._interval
                pause, last_heard = 0.25, time.monotonic()

    def _offer_help(self, node: Node, report: Report) -> Report:
        """Each node's own thread does this, so that one which has just been cut off holds up no other."""
        if self._closed.is_set() or report["over"]:
            return report
        for admitted in self._help.readmit(node, report):
            with self._changed:
                self._finished.pop(admitted.name, None)
                self._due[admitted.name] = time.monotonic() + _LATE
            self._start(self._poll, admitted, 0.0, False)
        if self._help.is_wanted_by(report) or (self._help.is_following and not report["queued"]):
            report = self._help.advise(node, report)
            self.heard(node, report)
        return report

    def _missed(self, node: Node, error: SpinError, last_heard: float) -> None:
        code = error.code if isinstance(error, Refused) else None
        self._waits.forget(node.name)
        with self._changed:
            self._help.missed(node.name, has_no_record=code == "unknown-job")
            if code in ("unknown-job", "damaged", "newer"):
                self._finish(node, None)
                return
            if isinstance(error, Gone):
                self._gone.add(node.name)
                self._context.reporter.warn(f"{node.name}: {error.explanation}")
            elif node.name not in self._silent_since:
                self._context.reporter.warn(f"{node.name}: {error.cause}; trying again")
            self._silent_since.setdefault(node.name, last_heard)
            self._failures.missed(node.name, last_heard)
            self._stop_expecting(node)

    def _finish(self, node: Node, report: Report | None) -> None:
        earlier = self._finished.get(node.name)
        if not (earlier and earlier["ranks"]):  # a log reader's brief report must not replace a full one
            self._finished[node.name] = report
        self._stop_expecting(node)

    def _stop_expecting(self, node: Node) -> None:
        # Once no answer is due, each wake-up goes through all nodes. So silent nodes that come back cause only one.
        if self._due.pop(node.name, None) is not None or not self._silent_since:
            self._changed.notify_all()


class _WaitNotes:
    """Says what the job waits for, each time that this changes."""

    def __init__(self, context: Context, spec: Spec) -> None:
        self._context, self._spec = context, spec
        self._reports: dict[str, Report] = {}
        self._said: Waiting | None = None
        self._lock = threading.Lock()

    def heard(self, name: str, report: Report) -> None:
        with self._lock:
            earlier = self._reports[name]["waiting_for"] if name in self._reports else None
            self._reports[name] = report
            if report["waiting_for"] == earlier:
                return
            in_order = {member: self._reports[member] for member in self._spec["members"] if member in self._reports}
            waiting = waiting_of(in_order, self._context.connections.clock_offsets())
            if waiting and not (self._said and (waiting.what, waiting.nodes) == (self._said.what, self._said.nodes)):
                self._context.reporter.note(f"job {self._spec['id']} is {waiting}")
            elif waiting and self._said and _is_much_later(waiting, self._said):
                self._context.reporter.note(f"job {self._spec['id']} is still {waiting}")
            self._said = waiting

    def forget(self, name: str) -> None:
        with self._lock:
            self._reports.pop(name, None)


def _is_much_later(new: Waiting, old: Waiting) -> bool:
    """Members' clocks and timers differ by a little, which is no news."""
    return new.until is not None and (old.until is None or (new.until - old.until).total_seconds() > _NEW_DEADLINE)
