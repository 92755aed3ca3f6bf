"""Running a job again whenever the project changes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator

from spin.errors import SpinError
from spin.jobs.job import Job
from spin.reporter import Reporter
from spin.sync.push import Pusher
from spin.sync.watch import ticks


def rerun_on_save(
    pusher: Pusher, start: Callable[[], Job], reporter: Reporter, stop: threading.Event | None
) -> Generator[Job, None, None]:
    """`start` pushes and runs. Only its first failure is raised. However this ends, the last job is stopped."""
    snapshot = pusher.current_snapshot()
    job: Job | None = start()
    try:
        assert job
        yield job
        for _ in _saves(pusher, snapshot, reporter, stop):
            try:
                _end(job)
                job = None
                job = start()
            except SpinError as error:
                reporter.warn(f"{error} (waiting for the next save)")
            else:
                yield job
    finally:
        _end(job)


def _end(job: Job | None) -> None:
    if job and not job.has_ended:
        try:
            job.stop()
        except KeyboardInterrupt:
            job.stop(grace=0)
            raise


def _saves(pusher: Pusher, snapshot: str | None, reporter: Reporter, stop: threading.Event | None) -> Iterator[None]:
    while not (stop and stop.is_set()):
        folders = set(pusher.tree.folders)
        for tick, changed in enumerate(ticks(pusher, folders, stop)):
            if not (changed or tick == 0):  # the first looks for what changed before these folders were watched
                continue
            try:
                before, snapshot = snapshot, pusher.current_snapshot()
            except SpinError as error:
                reporter.warn(f"{error} (waiting for the next save)")
                continue
            if snapshot != before:
                yield None
            if set(pusher.tree.folders) != folders:
                break
