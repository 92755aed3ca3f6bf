"""What has become of a sweep's trials. Every member builds it from the same decrees, in the same order.

A decree is a list of events, which are stored as they are written here:

    ["run", trial, nodes, time]            the trial's next run is placed on these nodes
    ["end", trial, run, node, ending]      no process of that run is left on that node
    ["rung", trial, rung, value]           the trial's metric, at a point where trials are compared
    ["cut", trial]                         it is behind, and is to be stopped
    ["away", node], ["back", node]         while a node is away, its lease is not renewed
    ["lengthen"]                           trials take long, so from now on leases are long too
    ["exclude", node, error, trials]       the node gets no more trials, and these that failed there wait again
    ["readmit", node]                      its error has turned out to be the trials' own
    ["pause", error], ["stop"]
    ["retry", round, snapshot]             the failed and stopped trials wait again, and any pause or stop is over
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, Iterator, List, Sequence

from spin_agent.jobs.sweeps.halving import Rung
from spin_agent.shared.sweeps import Ending, TrialRecord

Event = List[Any]
MOST_LOSSES = 5  # after so many, the trial itself is probably what brings its nodes down
SEVERAL = 5  # failures in a row that are worth a look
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
        self.excluded: dict[str, str] = {}
        self.has_long_leases = False
        self.away: set[str] = set()
        self.live: dict[int, Run] = {}
        self.finished: dict[int, Run] = {}
        self.counts: collections.Counter[str] = collections.Counter()  # of the finished, by state
        self.failed: dict[int, Run] = {}
        self.rungs: list[Rung] = []
        self.last_ending: float | None = None
        # Since the last retry. The key None stands for the whole sweep, and the others are nodes.
        self.first_runs: dict[str | None, dict[int, Run]] = collections.defaultdict(dict)  # several, as placed
        self.unstarted: dict[str | None, dict[int, Run]] = collections.defaultdict(dict)  # the latest, in a row
        self.last_failures: dict[str, Ending] = {}  # since the last exclusion
        self.readmitted: set[str] = set()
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

    def has_rung(self, trial: int, rung: int) -> bool:
        return rung < len(self.rungs) and trial in self.rungs[rung].values

    def understands(self, decree: Sequence[Event]) -> bool:
        """A member of a later release may know more kinds of event."""
        return all(hasattr(self, f"_on_{event[0]}") for event in decree)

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
        for key in (None, *nodes):
            if len(self.first_runs[key]) < SEVERAL:
                self.first_runs[key][trial] = self.live[trial]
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
                self._forget(trial)
                return
        run.ending = {**ending, "metrics": run.ends[run.nodes[0]]["metrics"]}
        self.finished[trial] = run
        self.counts[run.state] += 1
        if run.state == "failed":
            self.failed[trial], node = run, ending["node"] or run.nodes[0]
            self.last_failures[node] = ending
            self.unstarted[node] = {} if ending["began"] else {**self.unstarted[node], trial: run}
        elif run.state != "stopped":
            self.paused = self.paused if None in self.has_succeeded else None  # it was too soon to tell
            self.has_succeeded.update([None, *run.nodes])
            for node in run.nodes:
                self.unstarted.pop(node, None)

    def _reopen(self, trial: int) -> Run:
        run = self.finished.pop(trial)
        self.counts[run.state] -= 1
        self.failed.pop(trial, None)
        self._forget(trial)
        return run

    def _forget(self, trial: int) -> None:
        """The trial is to run again, so its last run says nothing."""
        for rung in self.rungs:
            rung.remove(trial)
        for runs in (*self.first_runs.values(), *self.unstarted.values()):
            runs.pop(trial, None)

    def _on_rung(self, trial: int, rung: int, value: float) -> None:
        self.rungs += (Rung() for _ in range(len(self.rungs), rung + 1))
        self.rungs[rung].add(trial, value)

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

    def _on_exclude(self, node: str, error: str, trials: list[int]) -> None:
        self.excluded[node] = error
        self.last_failures.clear()
        self._lost.update((trial, self._reopen(trial)) for trial in trials)

    def _on_readmit(self, node: str) -> None:
        del self.excluded[node]
        self.readmitted.add(node)

    def _on_pause(self, error: str) -> None:
        self.paused = error

    def _on_stop(self) -> list[str]:
        self.stopped = True
        return [node for run in self.live.values() for node in run.nodes]

    def _on_retry(self, round: int, snapshot: str | None) -> None:
        for record in (
            self.excluded,
            self.readmitted,
            self.first_runs,
            self.unstarted,
            self.last_failures,
            self.has_succeeded,
        ):
            record.clear()
        again = sorted(trial for trial, run in self.finished.items() if run.state in ("failed", "stopped"))
        self._retried.update((trial, self._reopen(trial)) for trial in again)
        self.round, self.snapshot, self.stopped, self.paused = round, snapshot, False, None
