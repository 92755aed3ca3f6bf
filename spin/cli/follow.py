"""Following jobs that were just started: their output, Ctrl-C, and the exit code."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from spin.cli import terminal
from spin.cli.job_output import folded_on_a_terminal, print_lines
from spin.cli.report import announce_end
from spin.core.parallel import each
from spin.errors import SpinError
from spin_agent.shared.rpc import in_background

if TYPE_CHECKING:
    from spin.jobs.job import Job
    from spin.jobs.logs import LogBlock

_WORTH_ASKING = 600.0  # seconds; Ctrl-C on a job older than this may be an accident


class Detached(Exception):
    pass


def follow(
    set_name: str, jobs: Sequence[Job], announce: Callable[[Job], None], interactive: bool, show_ranks: bool = False
) -> int:
    interrupter = Interrupter(jobs)
    signal.signal(signal.SIGINT, interrupter)
    for job in jobs:
        announce(job)
    try:
        if interactive:
            from spin.cli.attach import attach

            attach(jobs[0].terminal(), on_escape=interrupter.escalate)
        else:
            outputs = {job: folded_on_a_terminal(set_name, job, job.log_blocks(follow=True)) for job in jobs}
            print_lines(outputs[jobs[0]] if len(jobs) == 1 else _interleaved(outputs), show_ranks)
    except (Detached, BrokenPipeError) as reason:
        for job in jobs:
            terminal.say(f"job {job.id} goes on; `spinctl logs {set_name} {job.id} --follow` returns to it")
        return 0 if isinstance(reason, Detached) else 128 + signal.SIGPIPE
    codes = [announce_end(job.wait()) for job in jobs]
    return next(filter(None, codes), 0)  # needs come first, so this is the cause and not an effect


def _interleaved(outputs: dict[Job, Iterable[LogBlock]]) -> Iterator[LogBlock]:
    """The output of several tasks as it comes, each line behind its task's name."""
    import queue

    arrivals: queue.Queue[LogBlock | Exception | None] = queue.Queue(16)

    def read(job: Job) -> None:
        label = f"[{job.task}] ".encode()
        try:
            for block in outputs[job]:
                arrivals.put(block._replace(data=label + block.data[:-1].replace(b"\n", b"\n" + label) + b"\n"))
        except Exception as error:
            arrivals.put(error)
        arrivals.put(None)

    for job in outputs:
        in_background(read, job)
    for _ in outputs:
        while item := arrivals.get():
            if isinstance(item, Exception):
                raise item
            yield item


class Interrupter:
    """The first Ctrl-C stops the jobs, and the second kills them. The output goes on meanwhile."""

    def __init__(self, jobs: Sequence[Job], kind: str = "job") -> None:
        self._jobs, self._kind = jobs, kind
        self._stops = 0

    def __call__(self, *_: object) -> None:
        if self._stops >= 2:
            os.write(2, b"leaving; check with `spinctl jobs` that the job has ended\n")
            raise KeyboardInterrupt
        if not self._stops and self._wants_to_detach():
            raise Detached
        self.escalate()

    def escalate(self) -> None:
        self._stops += 1
        in_background(self._stop, self._stops > 1)

    def _wants_to_detach(self) -> bool:
        if not (sys.stdin.isatty() and sys.stderr.isatty()) or time.time() - self._jobs[0].submitted < _WORTH_ASKING:
            return False
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            while True:
                os.write(2, b"\ndetach or stop? [D/s] ")  # the signal may have interrupted a write to sys.stderr
                answer = os.read(0, 1024).strip().lower()
                if b"detach".startswith(answer) or b"stop".startswith(answer):
                    return b"detach".startswith(answer)
        except KeyboardInterrupt:  # Ctrl-C again means stop
            return False
        finally:
            signal.signal(signal.SIGINT, previous)

    def _stop(self, now: bool) -> None:
        names = ", ".join(job.id for job in self._jobs)
        terminal.say(
            f"killing {self._kind} {names}" if now else f"stopping {self._kind} {names}; Ctrl-C again kills it"
        )
        errors: dict[Job, SpinError] = each(self._jobs, lambda job: job.stop(0 if now else None)).errors
        for job, error in errors.items():
            terminal.warn(f"{self._kind} {job.id} could not be stopped: {error}")
