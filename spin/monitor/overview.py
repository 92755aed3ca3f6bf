"""What `top` shows, kept fresh in the background.

Each node is asked on threads of its own, one of them for its GPUs alone, so neither a dead node nor a hung nvidia-smi
holds up anything else.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import Literal

from spin.config import Node
from spin.core.parallel import each, start_each
from spin.errors import SpinError, UsageError
from spin.jobs.catalog import Catalog
from spin.jobs.info import JobInfo
from spin.monitor.metrics import JobMetrics, MetricsFollower
from spin.monitor.progress import JobProgress, ProgressReader
from spin.reporter import Reporter
from spin.transport.connections import retry_pause
from spin.transport.context import Context
from spin_agent.shared.devices import Gpu, Health
from spin_agent.shared.operations import doctor
from spin_agent.shared.operations.jobs import running
from spin_agent.shared.rpc import in_background

_HISTORY = 2000  # points kept of each key
_SHORTEST_INTERVAL = 0.1
_LATE = 10.0  # after this, a node's GPUs are said to be overdue
_MOST_READ = 8  # jobs whose logs are read
_LISTING_LIFE = 10.0  # seconds; listing jobs is costly, so it is repeated sooner only if the running jobs change


@dataclass(frozen=True)
class GpuLoad:
    index: int
    name: str
    utilization: float | None  # per cent
    memory_used: float | None  # MiB
    memory_total: float | None
    temperature: float | None
    power: float | None  # W
    trouble: str | None


@dataclass(frozen=True)
class NodeLoad:
    name: str
    state: Literal["connecting", "up", "down"] = "connecting"
    error: str | None = None
    cpu: float | None = None  # per cent of all its cores
    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    gpus: list[GpuLoad] = field(default_factory=list)
    gpu_problem: str | None = None
    jobs: list[str] = field(default_factory=list)  # running there, of any project


@dataclass(frozen=True)
class Overview:
    nodes: list[NodeLoad]
    jobs: list[JobInfo]  # those that are not over, newest first; if there is none, the latest
    metrics: list[JobMetrics]
    progress: list[JobProgress] = field(default_factory=list)  # of the running jobs


def overviews(
    context: Context, nodes: Sequence[Node], job: str | None, interval: float, timeout: float | None
) -> Generator[Overview, None, None]:
    """The first comes when every node has answered or failed, or `timeout` seconds after the first has."""
    if not interval >= _SHORTEST_INTERVAL:
        raise UsageError(f"an interval of {interval:g} s is too short", f"Give {_SHORTEST_INTERVAL} s or more.")
    with contextlib.closing(_Monitor(context, nodes, job, interval)) as monitor:
        monitor.warm_up(timeout)
        while True:
            yield monitor.overview()
            time.sleep(interval)


class _Monitor:
    def __init__(self, context: Context, nodes: Sequence[Node], job: str | None, interval: float) -> None:
        self._context, self._job, self._interval = context, job, interval
        self._loads = {node: NodeLoad(node.name) for node in nodes}
        self._gpus: dict[Node, doctor.GpuUsage] = {}
        self._overdue: set[Node] = set()
        self._jobs: list[JobInfo] = []
        self._listed_for: object = None
        self._listed_at = 0.0
        self._readers: dict[str, MetricsFollower] = {}
        self._metrics: dict[str, JobMetrics] = {}
        self._watchers: dict[str, ProgressReader] = {}
        self._progress: list[JobProgress] = []
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._crash: BaseException | None = None
        for node in nodes:
            in_background(self._repeat, self._read_node, node)
            in_background(self._repeat, self._read_gpus, node)

    def warm_up(self, timeout: float | None) -> None:
        def heard() -> list[bool]:
            return [
                bool(self._crash) or load.state == "down" or (load.state == "up" and node in self._gpus)
                for node, load in self._loads.items()
            ]

        with self._changed:
            self._changed.wait_for(
                lambda: self._crash or any(one.state != "connecting" for one in self._loads.values())
            )
            self._changed.wait_for(lambda: all(heard()), timeout)
        if self._job is not None and self._reachable():
            self._job = Catalog.matching(self._reachable_context(), self._job).find(self._job).id
        self._read_jobs()
        in_background(self._repeat, self._read_jobs)

    def overview(self) -> Overview:
        if self._crash:
            raise self._crash
        jobs, metrics = self._jobs, self._metrics
        nodes = [self._with_gpus(node, load) if load.state == "up" else load for node, load in self._loads.items()]
        return Overview(nodes, jobs, [metrics[job.id] for job in jobs if job.id in metrics], self._progress)

    def close(self) -> None:
        self._closed.set()

    def _with_gpus(self, node: Node, load: NodeLoad) -> NodeLoad:
        if found := self._gpus.get(node):
            health = {one["index"]: one for one in found["health"]}
            gpus = [_gpu_load(gpu, health.get(gpu["index"])) for gpu in found["gpus"]]
            load = replace(load, gpus=gpus, gpu_problem=found["problem"])
        if node in self._overdue and not load.gpu_problem:
            return replace(load, gpu_problem=f"nvidia-smi did not answer in {_LATE:.0f} s, and is still waited for")
        return load

    def _repeat(self, read: Callable[..., float | None], *args: object) -> None:
        """`read` may return how long to wait, instead of the interval."""
        while not (self._closed.is_set() or self._crash):
            pause = None
            try:
                pause = read(*args)
            except Exception as error:
                self._crash = error
            with self._changed:
                self._changed.notify_all()
            self._closed.wait(pause or self._interval)

    def _read_node(self, node: Node) -> float | None:
        try:
            link = self._context.connections.link(node)
            pending = link.send(doctor.usage())
            jobs = [job["id"] for job in link.call(running())["jobs"] if not job["queued"]]
            usage = pending.result()
        except SpinError as error:
            self._loads[node] = NodeLoad(node.name, "down", error.cause)
            return max(retry_pause(error, self._interval), self._interval)
        used, total = usage["memory"] or (None, None)
        self._loads[node] = NodeLoad(node.name, "up", None, usage["cpu"], used, total, jobs=jobs)
        return None

    def _read_gpus(self, node: Node) -> float | None:
        if self._loads[node].state != "up":  # only one thread logs in
            return 0.05 if self._loads[node].state == "connecting" else None
        connections = self._context.connections
        try:
            pending = connections.link(node).send(doctor.gpu_usage(base_env=connections.transport.base_env(node)))
            if not futures.wait([pending], _LATE).done:
                self._overdue.add(node)
            self._gpus[node] = pending.result()
        except SpinError as error:
            self._gpus[node] = {"gpus": [], "health": [], "problem": error.cause}
        self._overdue.discard(node)
        return None

    def _read_jobs(self) -> None:
        context = self._reachable_context()
        signature = [(load.state, load.jobs) for load in self._loads.values()]
        if signature != self._listed_for or time.monotonic() - self._listed_at > _LISTING_LIFE:
            catalog = Catalog(context, self._job, trials="running")
            listed = catalog.jobs if self._job else catalog.of_interest
            self._jobs = (
                [job for job in (*listed, *self._on_lost_nodes(listed)) if not job.is_over] or listed[:1] or self._jobs
            )
            self._listed_for, self._listed_at = signature, time.monotonic()
        shown = {
            job.id: job for job in [job for job in self._jobs if job.state != "queued" and not job.sweep][:_MOST_READ]
        }
        self._readers = {job: self._readers.get(job) or MetricsFollower(_HISTORY) for job in shown}
        self._watchers = {job: self._watchers.get(job) or ProgressReader() for job in shown}
        running_jobs = [job for job in shown if shown[job].state == "running"]
        progress = start_each(running_jobs, lambda job: self._watchers[job].read(context, shown[job]))
        read = each(shown, lambda job: self._readers[job].read(context, shown[job])).values
        # What a node logged before it was lost stays on the screen.
        kept = {job: metrics for job, metrics in self._metrics.items() if job in shown}
        self._metrics = {**kept, **{job: metrics for job, metrics in read.items() if metrics.series}}
        self._progress = list(progress().values.values())

    def _on_lost_nodes(self, listed: Sequence[JobInfo]) -> list[JobInfo]:
        """The jobs whose nodes are all down. They stay on the screen, as `unknown`."""
        reachable = {node.name for node in self._reachable()}
        unheard = (job for job in self._jobs if job.nodes and reachable.isdisjoint(node.name for node in job.nodes))
        return [replace(job, state="unknown") for job in unheard if all(job.id != other.id for other in listed)]

    def _reachable(self) -> tuple[Node, ...]:
        return tuple(node for node, load in self._loads.items() if load.state == "up")

    def _reachable_context(self) -> Context:
        """Only the nodes that are up, so that no request waits for a dead one. Warnings would garble the screen."""
        config = replace(self._context.config, nodes=self._reachable(), spares=())
        return self._context._replace(config=config, reporter=_Silent())


class _Silent(Reporter):
    def warn(self, text: str) -> None:
        """`spinctl jobs` shows the warnings that are dropped here."""


def _gpu_load(gpu: Gpu, health: Health | None) -> GpuLoad:
    readings = gpu["index"], gpu["name"], gpu["utilization"], gpu["memory_used"], gpu["memory_total"]
    if health is None:
        return GpuLoad(*readings, None, None, None)
    slowed = f"slowed by {' and '.join(health['throttled_by'])}" if health["throttled_by"] else None
    return GpuLoad(*readings, health["temperature"], health["power"], health["fault"] or slowed)
