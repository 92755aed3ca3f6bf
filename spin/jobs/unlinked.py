"""Jobs whose nodes cannot reach each other. Each supervisor stands alone, and the controller does their shared work."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from spin.config import Node
from spin.core.parallel import each
from spin.errors import SpinError
from spin.transport.connections import Connections
from spin_agent.shared.jobs import Report, Spec
from spin_agent.shared.operations import jobs, start
from spin_agent.shared.rpc import in_background
from spin_agent.shared.verdict import Evidence, succeeded

POLL = 1.0  # seconds between a node's reports, which stand in for its heartbeats
_WITNESSES = 3  # nodes that record all lost members; the others record one, or the bytes would grow quadratically


def needs_watching(spec: Spec) -> bool:
    return len(spec["members"]) > 1 and not spec["linked"] and not spec["keep_going"]


class FailureWatch:
    """Stops the job on the other nodes when one fails or is lost. Any thread may pass on what it hears."""

    def __init__(self, connections: Connections, spec: Spec, nodes: Sequence[Node]) -> None:
        self._connections, self._spec = connections, spec
        self._untold = {node.name: node for node in nodes}  # those that may still be running it
        self._silent_since: dict[str, float] = {}
        self._last_answer = self._last_return = time.monotonic()
        self._has_failed = False
        self._changed = threading.Condition()

    def heard(self, name: str, report: Report) -> None:
        with self._changed:
            self._last_answer = time.monotonic()
            if self._silent_since.pop(name, None) is not None:
                self._last_return = self._last_answer
            if report["over"]:
                self._untold.pop(name, None)
                if report["outcome"] and not succeeded(report["outcome"]) and not self._has_failed:
                    self._has_failed = True
                    self._changed.notify()

    def missed(self, name: str, last_heard: float) -> None:
        with self._changed:
            self._silent_since.setdefault(name, last_heard)

    def run(self, closed: threading.Event) -> None:
        while not closed.is_set():
            with self._changed:
                lost = self._lost()
                present = [node for name, node in self._untold.items() if name not in self._silent_since]
                if not (present and (lost or self._has_failed)):
                    self._changed.wait(POLL / 4)
                    continue
            told = each(present, functools.partial(self._stop, lost, present[:_WITNESSES]))
            with self._changed:
                for node in told.values:
                    self._untold.pop(node.name, None)
            closed.wait(POLL if told.errors else 0)

    def _stop(self, lost: list[str], witnesses: Sequence[Node], node: Node) -> None:
        named = lost if node in witnesses else lost[:1]
        self._connections.call(node, jobs.stop(job=self._spec["id"], reason="failure", grace=None, lost=named))

    def _lost(self) -> list[str]:
        """Silence counts only while some node answers. Otherwise it is this machine that is away."""
        return [
            name
            for name, since in self._silent_since.items()
            if self._last_answer - max(since, self._last_return) > self._spec["lost_after"]
        ]


def lost_members(reports: Mapping[str, Report]) -> set[str]:
    """The members for whose silence a controller stopped the rest."""
    return {name for report in reports.values() for name in report["lost"]}


def blaming_first(lost: Collection[str], evidence: Sequence[Evidence]) -> list[Evidence]:
    """A lost member is the earliest cause, whatever it did after it was lost."""
    return [item._replace(time=0.0) if item.node in lost else item for item in evidence]


@contextlib.contextmanager
def relaying_notices(connections: Connections, spec: Spec, nodes: Sequence[Node]) -> Iterator[None]:
    """While a job starts, carry what its agents have to tell each other: the leader's to all, the others' to it."""
    done = threading.Event()

    def relay(node: Node) -> None:
        known: list[str] = []
        with contextlib.suppress(SpinError):  # the node's own `submit` fails too, and says why
            while not done.is_set():
                if notices := connections.call(node, start.await_notices(job=spec["id"], known=known))["notices"]:
                    known += notices
                    request = start.relay_notices(job=spec["id"], member=node.name, notices=notices)
                    connections.call_each(nodes[1:] if node == nodes[0] else nodes[:1], request)

    if not spec["linked"] and len(nodes) > 1:
        for node in nodes:
            in_background(relay, node)
    try:
        yield
    finally:
        done.set()
