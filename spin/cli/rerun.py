"""`run --watch`: each job's output, with one line between jobs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator
from typing import TYPE_CHECKING

from spin.cli import terminal
from spin.cli.job_output import folded_on_a_terminal, print_lines
from spin.cli.report import announce_end
from spin.config import fold_names
from spin.errors import SpinError
from spin_agent.shared.rpc import in_background

if TYPE_CHECKING:
    from spin.jobs.job import Job

_LAST_WORDS = 2.0  # seconds for a job that has ended to finish printing


def follow_each(set_name: str, jobs: Generator[Job, None, None], show_ranks: bool) -> None:
    """Goes on until Ctrl-C."""
    follower: threading.Thread | None = None
    try:
        with contextlib.closing(jobs):
            for number, job in enumerate(jobs, start=1):
                if follower:
                    follower.join(_LAST_WORDS)
                terminal.say(f"job {job.id} on {fold_names(job.node_names)}", f"── run {number}", "green")
                follower = in_background(_follow, set_name, job, show_ranks)
    finally:
        if follower:
            follower.join(_LAST_WORDS)


def _follow(set_name: str, job: Job, show_ranks: bool) -> None:
    """What a job prints once it is told to stop, such as torchrun's traceback, stays in its log."""
    try:
        blocks = (block for block in job.log_blocks(follow=True) if not job.is_stopping)
        print_lines(folded_on_a_terminal(set_name, job, blocks), show_ranks)
        if not job.is_stopping:
            announce_end(job.wait())
            terminal.say("waiting for the next save")
    except SpinError as error:
        terminal.warn(str(error))
