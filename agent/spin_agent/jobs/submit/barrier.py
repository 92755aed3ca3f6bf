"""How the agents of a job's members agree on each step of its start.

Each member posts notices, which others read with a long poll. At a barrier every member posts its report under the
step's name. The first member leads: it reads all the reports and posts its decision under that name, which the others
read. A member that gives up posts a verdict instead, and whoever reads that gives up too, unless it is a spare's.

Where the nodes cannot reach each other, the controller carries the notices between them.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence, TypeVar

from spin_agent.jobs.supervise import shapes
from spin_agent.links import peers
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Cause, Contact, Spec, Verdict, fault
from spin_agent.shared.rpc import in_background

Report = TypeVar("Report")
Decision = TypeVar("Decision")

_POLL = 2.0  # how long one request for a notice is held
_SUBMISSION_TIMEOUT = 60.0  # for a member's submission to arrive, or for a word from a controller that carries notices
_READERS = 32  # threads on the leader


class CalledOff(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Board:
    """One job's notices on this node. It is made by whichever comes first: the submission, or a peer that asks."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.is_submitted = False
        self.called_off: Verdict | None = None
        self.on_call_off: Callable[[], object] | None = None  # for a job that waits with no thread
        self.last_used = time.monotonic()
        self._notices: dict[str, Any] = {}
        self._relayed: dict[str, dict[str, Any]] = {}  # by member

    def post(self, key: str, value: object) -> None:
        with self.changed:
            self._notices[key] = value
            self.changed.notify_all()

    def read(self, key: str) -> dict[str, Any]:
        with self.changed:
            self.changed.wait_for(lambda: key in self._notices or "verdict" in self._notices, _POLL)
            found = {name: self._notices[name] for name in (key, "verdict") if name in self._notices}
            return {**found, "submitted": self.is_submitted}

    def read_new(self, known: Collection[str]) -> dict[str, Any]:
        with self.changed:
            self.last_used = time.monotonic()
            self.changed.wait_for(lambda: self._notices.keys() - known, _POLL)
            return {key: value for key, value in self._notices.items() if key not in known}

    def relay(self, member: str, notices: Mapping[str, Any]) -> None:
        with self.changed:
            self._relayed.setdefault(member, {}).update(notices)
            self.changed.notify_all()

    def read_relayed(self, member: str, key: str) -> dict[str, Any]:
        with self.changed:
            notices = self._relayed.setdefault(member, {})
            self.changed.wait_for(lambda: key in notices or "verdict" in notices or self.called_off, _POLL)
            return {**notices, "submitted": True}

    def call_off(self, verdict: Verdict) -> None:
        with self.changed:
            self.called_off = self.called_off or verdict
            self.changed.notify_all()
        if on_call_off := self.on_call_off:
            on_call_off()

    def check(self) -> None:
        """Raises CalledOff if the job is."""
        if self.called_off:
            raise CalledOff(self.called_off)


class Barrier:
    def __init__(self, board: Board, spec: Spec, me: str, pem: str | None, contacts: Mapping[str, Contact]) -> None:
        self.leader = spec["members"][0]
        self.ranks = spec["members"][: spec["size"]]
        self.timeout = spec["lost_after"]  # for a member that cannot be reached
        self._board, self._spec, self._me, self._pem, self._contacts = board, spec, me, pem, contacts
        self._spares = set(spec["members"][spec["size"] :])
        self._left_out: set[str] = set()  # spares that have failed
        self._heard: set[str] = set()

    def agree(
        self, step: str, report: Report, decide: Callable[[dict[str, Report]], Decision], threads: int = _READERS
    ) -> Decision:
        """Wait for every member's report, and return what the leader makes of them."""
        if self._me != self.leader:
            self._board.post(step, report)
            followed: Decision = self.read(self.leader, step)
            return followed
        decision = decide({self._me: report, **self.read_all(step, self._spec["members"][1:], threads)})
        self._board.check()
        self._board.post(step, decision)
        return decision

    def read_all(self, key: str, members: Sequence[str], threads: int = _READERS) -> dict[str, Any]:
        """The job can do without a spare, so one that fails is left out from then on."""
        unread = iter([member for member in members if member not in self._left_out])
        reports: dict[str, Any] = {}
        failures: list[Exception] = []

        def work(members: Iterator[str]) -> None:
            for member in members:
                try:
                    reports[member] = self.read(member, key)
                except Exception as error:
                    if member in self._spares and isinstance(error, CalledOff):
                        self._left_out.add(member)
                        continue
                    failures.append(error)
                    if isinstance(error, CalledOff):
                        self._board.call_off(error.verdict)  # which ends the other threads' reads
                    return

        helpers = []
        with contextlib.suppress(RuntimeError):  # no thread can be started, and this one does the rest
            for _ in range(min(threads, len(members)) - 1):
                helpers.append(in_background(work, unread))
        work(unread)
        for thread in helpers:
            if not failures:
                thread.join()
        if failures:
            raise failures[0]
        return reports

    def read(self, member: str, key: str, stoppable: bool = True) -> Any:
        deadline = time.monotonic() + _SUBMISSION_TIMEOUT
        while True:
            if stoppable or not self._spec["linked"]:
                self._board.check()
            if self._spec["linked"]:
                notices = self.ask(member, self._contacts.get(member), "notice", job=self._spec["id"], key=key)
            elif time.monotonic() - self._board.last_used < _SUBMISSION_TIMEOUT:
                notices = self._board.read_relayed(member, key)
            else:
                raise self._lost(member, "spinctl went away while the job was starting")
            # A member may give up after its report. The leader's decision stands, since others act on it.
            if key in notices and not (self._me == self.leader and "verdict" in notices):
                self._heard.add(member)
                return notices[key]
            if "verdict" in notices:
                shapes.check(notices["verdict"], shapes.VERDICT)
                raise CalledOff(notices["verdict"])
            if not notices.get("submitted") and member in self._heard:
                raise self._lost(member, "its agent no longer holds the job, or its secrets")
            if not notices.get("submitted") and time.monotonic() > deadline:
                raise self._lost(member, "the job never reached it")

    def ask(self, member: str, contact: Contact | None, op: str, **args: Any) -> dict[str, Any]:
        """Ask a peer, through outages shorter than the timeout."""
        deadline = time.monotonic() + self.timeout
        while contact:
            try:
                return self._call(contact, op, **args)
            except AgentError as error:
                raise self._lost(member, error.cause) from None
            except (OSError, RuntimeError):  # the second when no thread can be started
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.25)
        waited = f" for {self.timeout:g} s" if self.timeout else ""
        raise self._lost(member, f"it did not answer {self._me}{waited} before the job started")

    def give_up(self, verdict: Verdict, tell: bool) -> None:
        """With `tell`, call the others too: a member that is waiting for its GPUs reads no notices."""
        self._board.post("verdict", verdict)
        if tell and self._me in self.ranks and self._me in (self.leader, verdict["decider"]):
            for contact in self._contacts.values():
                try:
                    in_background(self._tell, contact, verdict)
                except RuntimeError:  # no thread can be started
                    self._tell(contact, verdict)

    def _tell(self, contact: Contact, verdict: Verdict) -> None:
        """A member that this misses finds the verdict among the notices, once it has its GPUs."""
        with contextlib.suppress(OSError, AgentError, RuntimeError):
            self._call(contact, "call_off", job=self._spec["id"], reason=verdict)

    def _call(self, contact: Contact, op: str, **args: Any) -> dict[str, Any]:
        return peers.call(peers.credentials(self._pem or ""), contact, _POLL + 3, op, **args)

    def _lost(self, member: str, message: str) -> CalledOff:
        cause: Cause = {"node": member, **fault("node-lost", "node-lost", message)}
        return CalledOff(unstarted(self._spec, self._me, 125, cause))


def unstarted(spec: Spec, decider: str, exit_code: int, cause: Cause | None, failed: bool = True) -> Verdict:
    """The verdict on a job that never ran. No other side can be running it, so every member counts as a witness."""
    ranks = spec["members"][: spec["size"]]
    verdict = Verdict(
        state="failed" if failed else "stopped",
        exit_code=exit_code,
        cause=cause,
        nodes=dict.fromkeys(ranks, ("stopped", None)),
        attempt=0,
        witnesses=len(spec["members"]),
        decider=decider,
    )
    if failed and cause and cause["node"] in ranks:
        verdict["nodes"][cause["node"]] = ("lost" if cause["kind"] == "node-lost" else "failed", None)
    return verdict
