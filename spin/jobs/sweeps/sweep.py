"""A handle on a sweep. The sweep itself lives on its nodes, and outlives this."""

from __future__ import annotations

import itertools
import queue
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from spin.config import fold_names
from spin.config.arguments import Duration, seconds
from spin.errors import StillRunning, UsageError
from spin.jobs.catalog import Catalog
from spin.jobs.info import JobInfo
from spin.jobs.job import Job
from spin.jobs.logs import LogBlock
from spin.jobs.sweeps import watching
from spin.jobs.sweeps.trials import SweepTrials, trials_of
from spin_agent.shared.rpc import in_background


class Sweep(Job):
    """It stands where a job can, for `wait`, `stop` and `logs`. Each trial is a job of its own."""

    def __repr__(self) -> str:
        return f"<Sweep {self.id} on {self._context.config.name}>"

    @property
    def node_names(self) -> list[str]:
        """The nodes that its trials can go to."""
        return self._spec["members"]

    def trials(self) -> SweepTrials:
        catalog = Catalog(self._context, self.id)
        return trials_of(catalog, catalog.find(self.id).id)

    def progress(self, timeout: Duration | None = None) -> Iterator[JobInfo]:
        """Yield its description about once a second, until it is over or has paused."""
        limit = seconds(timeout)
        for catalog in watching.catalogs(
            self._context, self._spec, None if limit is None else time.monotonic() + limit
        ):
            yield (info := catalog.find(self.id))
            if info.is_over:
                return
        raise StillRunning(f"sweep {self.id} is still running", "Wait longer, or stop it.")

    def wait(self, timeout: Duration | None = None) -> JobInfo:
        """Block until no trial runs and none will start. Only a timeout raises."""
        return next(info for info in self.progress(timeout) if info.is_over)

    def stop(self, grace: Duration | None = None) -> JobInfo:
        """Stop the trials that run, and start no more. Returns when none is left on any node that answers."""
        if silent := watching.order_stop(self._context, self._spec, seconds(grace)).errors:
            self._context.reporter.warn(
                f"{fold_names(silent)} will end its trials when it hears of this, or is cut off"
            )
        return self.wait()

    def log_blocks(self, *, follow: bool = False, raw: bool = False, **query: Any) -> Iterator[LogBlock]:
        """The trials' output, each line behind its trial's name: first of those that have ended, then as it comes."""
        if raw:
            self._needs_a_trial()
        arrivals: queue.Queue[LogBlock | Exception | None] = queue.Queue(16)
        shown: set[str] = set()

        def read(job: Job) -> None:
            try:
                for block in _labelled(job, job.log_blocks(follow=True, **query)):
                    arrivals.put(block)
            except Exception as error:
                arrivals.put(error)

        def discover() -> None:
            try:
                readers = []
                for _ in itertools.groupby(self.progress(), lambda info: info.sweep):  # whenever the counts change
                    readers += [in_background(read, job) for job in self._new_jobs(shown, query, only_ended=False)]
                for reader in readers:
                    reader.join()
                arrivals.put(None)
            except Exception as error:
                arrivals.put(error)

        for job in self._new_jobs(shown, query, only_ended=follow):
            yield from _labelled(job, job.log_blocks(**query))
        if follow:
            in_background(discover)
            while item := arrivals.get():
                if isinstance(item, Exception):
                    raise item
                yield item

    def _new_jobs(self, shown: set[str], query: dict[str, Any], only_ended: bool) -> list[Job]:
        trials = [trial for trial in self.trials().trials if trial.ended or not only_ended]
        if query.get("nodes") is not None:
            chosen = {node.name for node in self._choose(query["nodes"])}
            trials = [trial for trial in trials if not chosen.isdisjoint(trial.nodes)]
        wanted = [trial.job for trial in trials if trial.job and trial.job not in shown]
        catalog = Catalog(self._context, only=wanted)
        if catalog.errors and not shown:
            self._context.reporter.warn(f"{fold_names(catalog.errors)} did not answer, so its trials are left out")
        shown.update(catalog.specs)
        return [Job(self._context, catalog.specs[job]) for job in wanted if job in catalog.specs]

    def _needs_a_trial(self, *_: object, **__: object) -> NoReturn:
        name = self.name or self.id
        raise UsageError(f"{name} is a sweep, and this is for one job", f"Name one of its trials, such as {name}.0.")

    terminal = ranks = stacks = breakpoints = attach = pull = _needs_a_trial


def _labelled(job: Job, blocks: Iterable[LogBlock]) -> Iterator[LogBlock]:
    label = f"[{job.name or job.id}] ".encode()
    for block in blocks:
        if not block.preview:
            yield block._replace(data=label + block.data[:-1].replace(b"\n", b"\n" + label) + b"\n")
