"""What has become of a sweep's trials. Every member builds it from the same decrees, in the same order.

A decree is a list of events, which are stored as they are written here:

    ["run", trial, nodes, time]            the trial's next run is placed on these nodes
    ["end", trial, run, node, ending]      no process of that run is left on that node
    ["rung", trial, rung, value]           the trial's metric, at a point where trials are compared
    ["cut", trial]                         it is behind, and is to be stopped
    ["away", node], ["back", node]         while a node is away, its lease is not renewed
    ["lengthen"]                           trials take long, so from now on leases are long too
    ["bench", node, error]                 the node gets no more trials
    ["pause", error], ["stop"]
    ["retry", round, snapshot]             the failed trials wait again, and any pause or stop is over
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, Iterator, List, Sequence

from spin_agent.shared.sweeps import Ending, TrialRecord

Event = List[Any]
MOST_LOSSES = 5  # after so many, the trial itself is probably what brings its nodes down
_REMEMBERED = 16  # failures, for each node and for the sweep
# The ending that stands for a run on several nodes is the first of these that any of them has.
_PRECEDENCE = ("succeeded", "failed", "lost", "returned", "stopped")


class Run:
    __slots__ = ("cut", "ending", "ends", "losses", "nodes", "number", "started")

    def __init__(self, nodes: list[str], started: float, earlier: Run | None) -> None:
        self.number: int = earlier.number + 1 if earlier else 0
        self.losses: int = earlier.losses if earlier and not earlier.ending else 0
        self.nodes, self.started = nodes, started
        self.ends: dict[str, Ending] = {}
        self.cut = False
        self.ending: Ending | None = None  # the trial's result

    @property
    def state(self) -> str:
        if self.ending is None:
            return "running"
        return "cut" if self.cut and self.ending["state"] == "stopped" else self.ending["state"]

    def record(self, index: int) -> TrialRecord:
        is_cut = self.state == "cut"
        return TrialRecord(
            index=index, run=self.number, nodes=self.nodes, started=self.started, cut=is_cut, ending=self.ending
        )


class Ledger:
    def __init__(self, total: int, snapshot: str | None) -> None:
        self.total, self.snapshot = total, snapshot
        self.length = 0  # in decrees
        self.round = 0
        self.stopped = False
        self.paused: str | None = None
        self.benched: dict[str, str] = {}
        self.has_long_leases = False
        self.away: set[str] = set()
        self.live: dict[int, Run] = {}
        self.finished: dict[int, Run] = {}
        self.rungs: dict[int, dict[int, float]] = {}  # by rung, then by trial
        self.last_ending: float | None = None
        # Since the last retry. The key None stands for the whole sweep, and the others are nodes.
        self.failures: dict[str | None, list[Ending]] = collections.defaultdict(list)  # since the last success
        self.has_succeeded: set[str | None] = set()
        self._lost: dict[int, Run] = {}  # these go first,
        self._untried = 0  # then the trials from this one on,
        self._retried: dict[int, Run] = {}  # and these last, since they may well fail again

    @property
    def waiting(self) -> int:
        return self.total - len(self.live) - len(self.finished)

    @property
    def is_placing(self) -> bool:
        return self.waiting > 0 and not self.stopped and self.paused is None

    @property
    def is_at_rest(self) -> bool:
        return not (self.live or self.is_placing)

    def in_turn(self) -> Iterator[int]:
        """The waiting trials, in the order in which they are placed."""
        return itertools.chain(self._lost, range(self._untried, self.total), self._retried)

    def on(self, node: str) -> dict[int, Run]:
        """The runs that may have processes on a node."""
        return {trial: run for trial, run in self.live.items() if node in run.nodes and node not in run.ends}

    def is_wanted(self, run: Run) -> bool:
        has_lost_a_node = any(end["state"] in ("lost", "returned") for end in run.ends.values())
        return not (self.stopped or run.cut or has_lost_a_node)

    def apply(self, decree: Sequence[Event]) -> set[str]:
        """Return the nodes that have something to start or to stop now."""
        concerned: set[str] = set()
        for kind, *details in decree:
            concerned.update(getattr(self, f"_on_{kind}")(*details) or ())
        self.length += 1
        return concerned

    def _on_nothing(self) -> None:
        """A vote that has begun must choose something."""

    def _on_run(self, trial: int, nodes: list[str], time: float) -> list[str]:
        self.live[trial] = Run(nodes, time, self._lost.pop(trial, None) or self._retried.pop(trial, None))
        self._untried = max(self._untried, trial + 1)
        return nodes

    def _on_end(self, trial: int, number: int, node: str, ending: Ending) -> list[str]:
        run = self.live[trial]
        assert run.number == number, "a decree is planned from the ledger that it is applied to"
        run.ends[node] = ending
        if len(run.ends) == len(run.nodes):
            self._conclude(trial, self.live.pop(trial))
        return [other for other in run.nodes if other not in run.ends]

    def _conclude(self, trial: int, run: Run) -> None:
        ending = min((run.ends[node] for node in run.nodes), key=lambda end: _PRECEDENCE.index(end["state"]))
        self.last_ending = ending["time"]
        run.losses += ending["state"] == "lost"
        if ending["state"] in ("lost", "returned"):
            if run.cut:
                ending = {**ending, "state": "stopped", "error": None}
            elif run.losses >= MOST_LOSSES:
                error = f"it lost its node {run.losses} times; last: {ending['error']}"
                ending = {**ending, "state": "failed", "exit_code": 125, "error": error}
            else:
                self._lost[trial] = run
                self._forget_rungs(trial)
                return
        run.ending = {**ending, "metrics": run.ends[run.nodes[0]]["metrics"]}
        self.finished[trial] = run
        if run.state == "failed":
            for key in (None, ending["node"] or run.nodes[0]):
                self.failures[key] = [*self.failures[key][-_REMEMBERED:], ending]
        elif run.state != "stopped":
            self.has_succeeded.update([None, *run.nodes])
            for key in (None, *run.nodes):
                self.failures.pop(key, None)

    def _forget_rungs(self, trial: int) -> None:
        for values in self.rungs.values():
            values.pop(trial, None)

    def _on_rung(self, trial: int, rung: int, value: float) -> None:
        self.rungs.setdefault(rung, {})[trial] = value

    def _on_cut(self, trial: int) -> list[str]:
        self.live[trial].cut = True
        return self.live[trial].nodes

    def _on_away(self, node: str) -> None:
        self.away.add(node)

    def _on_back(self, node: str) -> list[str]:
        self.away.discard(node)
        return [node]

    def _on_lengthen(self) -> None:
        self.has_long_leases = True

    def _on_bench(self, node: str, error: str) -> None:
        self.benched[node] = error

    def _on_pause(self, error: str) -> None:
        self.paused = error

    def _on_stop(self) -> list[str]:
        self.stopped = True
        return [node for run in self.live.values() for node in run.nodes]

    def _on_retry(self, round: int, snapshot: str | None) -> None:
        again = ("failed", "stopped") if self.stopped else ("failed",)
        for trial in sorted(trial for trial, run in self.finished.items() if run.state in again):
            self._retried[trial] = self.finished.pop(trial)
            self._forget_rungs(trial)
        self.round, self.snapshot, self.stopped, self.paused = round, snapshot, False, None
        for record in (self.benched, self.failures, self.has_succeeded):
            record.clear()
