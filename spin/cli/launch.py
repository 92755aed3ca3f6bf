"""What `spinctl run` does. Its options are in run.py, so that a run with only the usual ones need not import click."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spin.cli import terminal
from spin.cli.follow import follow
from spin.config import fold_names
from spin.jobs.launch import as_start_errors
from spin.syncset import SyncSet

if TYPE_CHECKING:
    from spin.jobs.job import Job
    from spin.jobs.options import RunSettings


def run_job(
    set_name: str, argv: Sequence[str], settings: RunSettings, detach: bool = False, show_ranks: bool = False
) -> int:
    job = open_to_start(set_name).run(argv, **settings)
    if not detach:
        return follow(set_name, [job], announce, "terminal" in settings, show_ranks)
    announce(job)
    print(job.id)
    return 0


def open_to_start(set_name: str) -> SyncSet:
    with as_start_errors():  # a scheduler may have no nodes to offer
        return SyncSet.load(set_name, reporter=terminal.TerminalReporter())


def announce(job: Job) -> None:
    label = f"job {job.id} ({job.task})" if job.task else f"job {job.id}"
    where = f"on {fold_names(job.node_names)}" if job.node_names else "until nodes are free"
    terminal.say(f"{'queued' if job.was_queued else 'started'} {where}", label, "green")
