"""Spin's own messages, on stderr. Text from users and nodes stays text: never markup, never terminal commands."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator

from spin.cli.prefixer import Prefixer
from spin.reporter import Reporter

_WORTH_A_BAR = 2_000_000  # bytes; importing rich takes longer than sending less
_printing = threading.RLock()
at_exit = contextlib.ExitStack()


def plain(text: str) -> str:
    """Show control characters, line separators, and bytes that are not text, as escapes."""
    if text.isprintable():
        return text
    return re.sub("[\0-\x08\n-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def has_colour(stream: object) -> bool:
    is_terminal = getattr(stream, "isatty", bool)()
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str, label: str = "", colour: str | None = None) -> None:
    if label and has_colour(sys.stderr):
        import click

        label = click.style(label, fg=colour, bold=True)
    with _printing, contextlib.suppress(OSError):  # a closed terminal must not change what happens
        sys.stderr.write(f"{label} {plain(text)}\n" if label else f"{plain(text)}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    for line in text.split("\n"):
        say(line, "warning:", "yellow")


def error(text: str) -> None:
    say(text, "error:", "red")


class TerminalReporter(Reporter):
    def note(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        warn(text)

    def output(self, node: str, lines: bytes) -> None:
        with _printing:
            sys.stderr.buffer.write(Prefixer(has_colour(sys.stderr))(node, lines))
            sys.stderr.buffer.flush()

    @contextlib.contextmanager
    def progress(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        if total_bytes < _WORTH_A_BAR or not sys.stderr.isatty():
            yield lambda _: None
            return
        from rich import progress
        from rich.console import Console

        columns = [progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()]
        with progress.Progress(
            label, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
        ) as bar:
            task = bar.add_task(label, total=total_bytes)
            yield lambda size: bar.advance(task, size)

    def at_exit(self, callback: Callable[[], None]) -> None:
        at_exit.callback(callback)  # spinctl leaves by os._exit, which skips atexit

    def ask_password(self, prompt: str) -> str | None:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            return None
        import getpass
        import termios

        with _printing:
            # This is not the main thread, so Ctrl-C would end the process with the echo still off.
            at_exit.callback(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))
            return getpass.getpass(f"{prompt}: ")
