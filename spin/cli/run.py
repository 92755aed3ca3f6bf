"""Starting a job, and staying with it: run."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any

import click

from spin.cli import terminal
from spin.cli.options import (
    command,
    command_argument,
    env_option,
    nodes_option,
    open_set,
    parse_assignments,
    set_argument,
)
from spin.cli.report import announce_end, print_blocks
from spin.config import fold_names
from spin.errors import SpinError, UsageError
from spin.jobs.job import Job
from spin_agent.channel import in_background

_WORTH_ASKING = 600.0  # seconds; Ctrl-C on a job older than this may be a slip


class _Detached(Exception):
    pass


@command("run")
@set_argument
@click.option("--all", "everywhere", is_flag=True, help="On every node.  [default: on the first alone]")
@nodes_option
@click.option("-d", "--detach", is_flag=True, help="Print the job's id and return.")
@click.option("--name", help="A name to find the job by.")
@click.option("--push", is_flag=True, help="Push first.")
@env_option
@click.option("--timeout", metavar="T", help="Fail after this long: 90, 90s, 15m, 24h.")
@click.option("--grace", metavar="T", default="30s", show_default=True, help="Time between TERM and KILL.")
@click.option("--keep-going", is_flag=True, help="One node's failure does not stop the others.")
@click.option("--no-torch-env", is_flag=True, help="Leave out the variables that make a bare torchrun span nodes.")
@click.option("--literal", is_flag=True, help="Do not replace $SPIN_NNODES and its kin in the arguments.")
@click.option("--isolate", is_flag=True, help="Run in a copy of the snapshot, which later pushes do not reach.")
@click.option("--from", "from_job", metavar="JOB", help="Start on that job's nodes, isolated, with its outputs.")
@click.option(
    "--restarts", metavar="N", type=click.IntRange(0), default=0, help="Start again after a failure; isolates."
)
@click.option("--stall-timeout", metavar="T", help="Fail an attempt when no node has printed for this long.")
@command_argument
def run(
    set_name: str,
    argv: tuple[str, ...],
    everywhere: bool,
    nodes: str | None,
    detach: bool,
    assignments: tuple[str, ...],
    no_torch_env: bool,
    **options: Any,
) -> int:
    """Start a job and stream its output.

    Ctrl-C stops the job everywhere. A closed terminal or a lost network does not.

    \b
      spinctl run myset --all -- torchrun train.py
      spinctl run myset --all --push -d --restarts 3 -- torchrun train.py
    """
    if everywhere and nodes is not None:
        raise UsageError("--all and --nodes exclude each other", "Give one or the other.")
    env = parse_assignments(assignments)
    job = open_set(set_name).run(
        argv, nodes="all" if everywhere else nodes, env=env, torch_env=not no_torch_env, **options
    )
    signal.signal(signal.SIGINT, _Interrupter(job))
    terminal.say(f"started on {fold_names(job.node_names)}", f"job {job.id}", "green")
    if detach:
        print(job.id)
        return 0
    try:
        print_blocks(job.log_blocks(follow=True))
    except (_Detached, BrokenPipeError) as reason:
        terminal.say(f"job {job.id} goes on; `spinctl logs {set_name} {job.id} --follow` returns to it")
        return 0 if isinstance(reason, _Detached) else 128 + signal.SIGPIPE
    return announce_end(job.wait())


class _Interrupter:
    """The first Ctrl-C stops the job, and the second kills it. The output goes on meanwhile."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._count = 0

    def __call__(self, *_: object) -> None:
        self._count += 1
        if self._count == 1 and self._wants_to_detach():
            raise _Detached
        if self._count > 2:
            os.write(2, b"leaving; check with `spinctl jobs` that the job has ended\n")
            raise KeyboardInterrupt
        in_background(self._stop, self._count == 2)

    def _wants_to_detach(self) -> bool:
        if not (sys.stdin.isatty() and sys.stderr.isatty()) or time.time() - self._job.submitted < _WORTH_ASKING:
            return False
        while self._count == 1:
            os.write(2, b"\ndetach or stop? [D/s] ")  # not through sys.stderr, which the signal may have interrupted
            answer = os.read(0, 1024).strip().lower()
            if b"detach".startswith(answer) or b"stop".startswith(answer):
                return self._count == 1 and b"detach".startswith(answer)
        return False

    def _stop(self, now: bool) -> None:
        terminal.say(f"killing job {self._job.id}" if now else f"stopping job {self._job.id}; Ctrl-C again kills it")
        try:
            self._job.stop(0 if now else None)
        except SpinError as error:
            terminal.warn(f"the job could not be stopped: {error}")
