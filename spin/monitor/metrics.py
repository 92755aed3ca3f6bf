"""Asking the nodes for the numbers in jobs' output.

Most programs log on the first rank and some on the last, so those two nodes are asked. Where both have a metric, the
first counts.
"""

from __future__ import annotations

import collections
import itertools
import math
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spin.config import Node, fold_names
from spin.core.parallel import each, gather, start
from spin.errors import SpinError, combine, name_some
from spin.jobs.catalog import JobList
from spin.jobs.info import JobInfo
from spin.transport.context import Context
from spin_agent.shared.metrics import headline_first
from spin_agent.shared.operations import Request
from spin_agent.shared.operations.metrics import Metrics, read_metrics

Ranks = Mapping[str, Sequence[str]]  # by job, the names of its nodes in order
_Row = tuple[float, float, float, float]  # step, seconds, value, epoch

NO_NUMBERS = "Print lines like: step=10 loss=2.31, or give a pattern under `metrics:` in spin.yaml."
_IN_FULL, _POINTS_OF_MANY = 20, 500  # of more jobs than that, only so many points of each series are fetched
_SLOW = 5.0  # seconds
_LISTED = 20  # jobs that are over, and whose numbers a listing still has


class Point(NamedTuple):
    step: float | None  # if its line has one
    seconds: float  # since the job's first output
    value: float | None  # None for nan and inf


Series = dict[str, list[Point]]


@dataclass(frozen=True)
class JobMetrics:
    id: str
    name: str | None
    node: str | None  # whose output the numbers are from
    series: Series
    params: dict[str, str] = field(default_factory=dict)  # a trial's
    epochs: dict[str, list[float]] = field(default_factory=dict)  # of each point, for series that only epochs count


def has_steps(points: Iterable[Point]) -> bool:
    """Whether steps can be the x axis. Those that start again with each epoch cannot."""
    steps = [point.step for point in points]
    known = [step for step in steps if step is not None]
    return len(known) == len(steps) and all(before <= after for before, after in itertools.pairwise(known))


def last_values(
    context: Context, jobs: Ranks, hurry: bool = False
) -> tuple[dict[str, dict[str, float]], list[SpinError]]:
    """The last value of each metric, for the jobs that some node knows; and why any node could not say."""
    patterns = list(context.config.metrics)
    replies, errors = _ask(context, jobs, lambda ids: read_metrics(jobs=ids, patterns=patterns, names=[], hurry=hurry))
    found = {(job, node): last for node, reply in replies for job, last in reply["last"].items()}
    values: dict[str, dict[str, float]] = {}
    for job, ranks in jobs.items():
        for node in _ends(ranks):
            if (last := found.get((job, node))) is not None:
                values[job] = {**values[job], **last, **values[job]} if job in values else last
    return values, errors


def with_metrics(context: Context, listing: JobList) -> JobList:
    """For `jobs`, which says nothing of a log that cannot be read: `results` does."""
    started = [job for job in listing.jobs if job.state != "queued" and not job.sweep]
    wanted = {job.id: ranks_of(job) for place, job in enumerate(started) if place < _LISTED or not job.is_over}
    values, _ = last_values(_without(context, listing.unreachable), wanted, hurry=True)
    shown = {job: {name: finite(value) for name, value in last.items()} for job, last in values.items()}
    return replace(listing, jobs=[replace(job, metrics=shown.get(job.id, {})) for job in listing.jobs])


def read_series(context: Context, jobs: Ranks) -> dict[str, JobMetrics]:
    """A node that cannot answer is a warning if there are other numbers to show."""
    patterns, is_many = list(context.config.metrics), len(jobs) > _IN_FULL

    def request(ids: list[str]) -> Request[Metrics]:
        return read_metrics(jobs=ids, patterns=patterns, names=None, most=_POINTS_OF_MANY if is_many else None)

    replies, errors = _ask(context, jobs, request, at_a_time=50 if is_many else 1)
    rows: dict[tuple[str, str], dict[str, list[_Row]]] = collections.defaultdict(dict)
    for node, reply in replies:
        for job, name, _, _, found in _unpack(reply):
            rows[job, node][name] = found
    if errors and not rows:
        raise combine(errors)
    for error in errors:
        context.reporter.warn(f"some numbers may be missing: {error}")
    return {job: _merged(job, {node: rows[job, node] for node in _ends(ranks)}) for job, ranks in jobs.items()}


class MetricsFollower:
    """A job's latest points, for `top`. Each reading fetches only what is new."""

    def __init__(self, tail: int) -> None:
        self._tail = tail
        self._known: dict[str, dict[str, tuple[str, int]]] = collections.defaultdict(dict)  # by node, then by name
        self._rows: dict[str, dict[str, list[_Row]]] = collections.defaultdict(dict)

    def read(self, context: Context, job: JobInfo) -> JobMetrics:
        """What a node logged before it was lost is kept."""
        ends = _ends(ranks_of(job))
        each((node for node in context.members if node.name in ends), lambda node: self._update(context, node, job.id))
        return replace(_merged(job.id, {node: self._rows[node] for node in ends}), name=job.name)

    def _update(self, context: Context, node: Node, job: str) -> None:
        known, before, patterns = self._known[node.name], self._rows[node.name], list(context.config.metrics)
        request = read_metrics(jobs=[job], patterns=patterns, names=None, tail=self._tail, known=known, hurry=True)
        now_known, now = {}, {}
        for _, name, (edition, count), first, rows in _unpack(context.connections.call(node, request)):
            had_edition, had = known.get(name, ("", 0))
            kept = before[name][: max(len(before[name]) - had + first, 0)] if had_edition == edition else []
            now_known[name], now[name] = (edition, count), [*kept, *rows][-self._tail :]
        self._known[node.name], self._rows[node.name] = now_known, now


def ranks_of(job: JobInfo) -> list[str]:
    return [node.name for node in job.nodes]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _ends(ranks: Sequence[str]) -> list[str]:
    return [*ranks[:1], *ranks[1:][-1:]]


def _without(context: Context, names: Collection[str]) -> Context:
    nodes = tuple(node for node in context.members if node.name not in names)
    return context._replace(config=replace(context.config, nodes=nodes, spares=())) if names else context


def _ask(
    context: Context, jobs: Ranks, request: Callable[[list[str]], Request[Metrics]], at_a_time: int = 5000
) -> tuple[list[tuple[str, Metrics]], list[SpinError]]:
    theirs = collections.defaultdict(list)
    for job, ranks in jobs.items():
        for name in _ends(ranks):
            theirs[name].append(job)

    def ask(node: Node) -> list[Metrics]:
        batches = (theirs[node.name][at : at + at_a_time] for at in range(0, len(theirs[node.name]), at_a_time))
        return [context.connections.call(node, request(batch)) for batch in batches]

    pending = {node: start(ask, node) for node in context.members if node.name in theirs}
    if late := futures.wait(pending.values(), _SLOW).not_done:
        busy = fold_names(node.name for node, future in pending.items() if future in late)
        context.reporter.note(f"waiting for {busy} to read the logs; that is slow only the first time")
    answers = gather(pending)
    replies = [(node.name, reply) for node, found in answers.values.items() for reply in found]
    errors = list(answers.errors.values())
    if gone := theirs.keys() - {node.name for node in context.members}:
        errors.append(SpinError(f"the set no longer has {fold_names(sorted(gone))}, where some of the logs are"))
    for node, reply in replies:
        for problem in set(reply["problems"].values()):
            failed = name_some(job for job, own in reply["problems"].items() if own == problem)
            errors.append(SpinError(f"job {failed}: {problem}", nodes=[node]))
    return replies, errors


def _unpack(reply: Metrics) -> Iterator[tuple[str, str, tuple[str, int], int, list[_Row]]]:
    """Yield the job, the name, its edition and count, the index of the first point given, and the points."""
    at = 0
    for job, series in reply["series"].items():
        for name, (edition, count, first, size) in series.items():
            yield job, name, (edition, count), first, list(struct.iter_unpack("<4d", reply["payload"][at : at + size]))
            at += size


def _merged(job: str, by_node: Mapping[str, Mapping[str, list[_Row]]]) -> JobMetrics:
    source: dict[str, str] = {}
    for node, found in by_node.items():
        for name in found:
            source.setdefault(name, node)
    series, epochs = {}, {}
    for name in headline_first(source):
        rows = by_node[source[name]][name]
        series[name] = [Point(finite(step), seconds, finite(value)) for step, seconds, value, _ in rows]
        counted = [row[3] for row in rows]
        if not has_steps(series[name]) and all(a < b for a, b in itertools.pairwise([-math.inf, *counted])):
            epochs[name] = counted
    return JobMetrics(job, None, source[next(iter(series))] if series else None, series, epochs=epochs)
