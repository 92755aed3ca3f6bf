"""What a sweep shows in the foreground: one view that is redrawn on a terminal, and otherwise a line now and then."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from spin.cli import terminal
from spin.cli.report import count_trials, duration, sweep_troubles
from spin.errors import SpinError
from spin.jobs.info import JobInfo
from spin.monitor.results import Results

LEADERS = 5
_LEADERS_EVERY = 3.0  # seconds, and far less often for a sweep whose results take long to read


@contextlib.contextmanager
def showing_progress(leaders: Callable[[], Results]) -> Iterator[Callable[[JobInfo], None]]:
    best: list[str] = []
    due = time.monotonic() + _LEADERS_EVERY

    with _redrawn() if terminal.has_colour(sys.stderr) else contextlib.nullcontext(_news_only()) as show:

        def update(info: JobInfo) -> None:
            nonlocal best, due
            if info.sweep and not info.is_over:
                if (began := time.monotonic()) >= due:
                    with contextlib.suppress(SpinError):  # a node has just gone, which the next description says
                        best = _lines(leaders())
                    due = time.monotonic() + max(_LEADERS_EVERY, 10 * (time.monotonic() - began))
                show(duration(info), [count_trials(info.sweep), *sweep_troubles(info.sweep)], best)

        yield update


def _lines(found: Results) -> list[str]:
    valued = [(trial, value) for trial in found.trials[:LEADERS] if (value := found.value(trial)) is not None]
    return [
        f"{found.by}={value:.6g}  {trial.name} ({' '.join(map('='.join, trial.params.items()))}), {trial.state}"
        for trial, value in valued
    ]


_Show = Callable[[str, list[str], list[str]], None]  # the time so far, the state, the leaders


@contextlib.contextmanager
def _redrawn() -> Iterator[_Show]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def show(elapsed: str, state: list[str], best: list[str]) -> None:
        lines = [f"{elapsed}  {state[0]}", *state[1:], *(f"  {line}" for line in best)]
        live.update(Text("\n".join(map(terminal.plain, lines)), no_wrap=True, overflow="ellipsis"), refresh=True)

    with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:
        yield show


def _news_only() -> _Show:
    shown: list[str] = []

    def show(elapsed: str, state: list[str], best: list[str]) -> None:
        if state != shown:
            shown[:] = state
            terminal.say("; ".join([*state, *(f"best: {line}" for line in best[:1])]), elapsed)

    return show
