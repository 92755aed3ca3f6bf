"""A handle on a job that is queued for any nodes. Once it has them, it is a job like any other."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from spin.config.arguments import Duration, seconds
from spin.errors import SpinError, StillRunning
from spin.jobs.catalog import Catalog
from spin.jobs.info import JobInfo
from spin.jobs.job import Job
from spin.jobs.logs import LogBlock
from spin.jobs.sweeps import watching


def _once_placed(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def checked(job: UnplacedJob, *arguments: object, **keywords: object) -> object:
        if not job._finds_its_nodes(Catalog(job._context, job.id)):
            raise SpinError(f"job {job.id} has not been given its nodes")
        return method(job, *arguments, **keywords)

    return checked


class UnplacedJob(Job):
    _is_placed = False

    @property
    def node_names(self) -> list[str]:
        """Empty until it has been placed."""
        return super().node_names if self._is_placed else []

    def wait(self, timeout: Duration | None = None) -> JobInfo:
        limit = seconds(timeout)
        deadline = None if limit is None else time.monotonic() + limit
        ended = self._await_nodes(deadline)
        return ended or super().wait(None if deadline is None else max(deadline - time.monotonic(), 0))

    def stop(self, grace: Duration | None = None) -> JobInfo:
        if not self._is_placed:
            watching.order_stop(self._context, self._spec, seconds(grace))
        return self._await_nodes(None, is_stopping=True) or super().stop(grace)

    def log_blocks(self, *, follow: bool = False, **query: Any) -> Iterator[LogBlock]:
        if self._await_nodes(None) is None if follow else self._finds_its_nodes(Catalog(self._context, self.id)):
            yield from super().log_blocks(follow=follow, **query)

    ranks, stacks, pull = _once_placed(Job.ranks), _once_placed(Job.stacks), _once_placed(Job.pull)
    breakpoints, attach = _once_placed(Job.breakpoints), _once_placed(Job.attach)

    def _await_nodes(self, deadline: float | None, is_stopping: bool = False) -> JobInfo | None:
        """Return None once it has them, or else how it ended without."""
        if self._is_placed:
            return None
        for catalog in watching.catalogs(self._context, self._spec, deadline):
            if self._finds_its_nodes(catalog):
                return None
            if (info := catalog.find(self.id)).is_over or (is_stopping and info.state == "unknown"):
                return info
        raise StillRunning(f"job {self.id} is still queued", "Wait longer, or stop it.")

    def _finds_its_nodes(self, catalog: Catalog) -> bool:
        if not self._is_placed and catalog.is_placed(catalog.find(self.id).id):
            self._is_placed, self._spec = True, catalog.specs[self.id]
            by_name = {node.name: node for node in self._nodes}
            self._nodes = [by_name[name] for name in self._spec["members"] if name in by_name]
        return self._is_placed
