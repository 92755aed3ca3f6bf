"""Watching training: top, plot and forward."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from spin.cli import completers, terminal
from spin.cli.options import command, job_argument, json_option, nodes_option, open_set, set_argument
from spin.cli.output import print_json
from spin.errors import name_some

if TYPE_CHECKING:
    from spin.monitor.overview import Overview

_TIMEOUT = 3.0  # how long the live view waits for the slower nodes before it opens


@command("top")
@set_argument
@job_argument
@nodes_option
@click.option("--interval", metavar="T", default="2s", show_default=True, help="Time between readings.")
@click.option("--once", is_flag=True, help="Print one frame, as when stdout is no terminal.")
@json_option
def top(set_name: str, job: str | None, nodes: str | None, interval: str, once: bool, as_json: bool) -> None:
    """Watch nodes, GPUs, jobs and their metrics. q quits.

    \b
      spinctl top myset
    """
    live = not (once or as_json) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    overviews = open_set(set_name).top(job, nodes=nodes, interval=interval, timeout=_TIMEOUT if live else None)
    first = next(overviews)
    if as_json:
        print_json(first)
        return
    from rich.console import Console

    from spin.cli.dashboard import frame

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    if live:
        _show_live(set_name, first, overviews)
    else:
        console = Console()
        console.print(frame(set_name, first, console.width, None))


def _show_live(title: str, first: Overview, later: Iterator[Overview]) -> None:
    from rich.console import Console
    from rich.live import Live

    from spin.cli.dashboard import frame

    console, shown = Console(), first
    with (
        contextlib.suppress(KeyboardInterrupt),
        _quitting_on_q(),
        Live(
            console=console,
            screen=True,
            refresh_per_second=2,  # so that it follows the window's size
            get_renderable=lambda: frame(title, shown, *console.size),
        ),
    ):
        for overview in later:
            shown = overview


@contextlib.contextmanager
def _quitting_on_q() -> Iterator[None]:
    """Make q, and TERM, act as Ctrl-C does, so that the terminal is put back as it was."""
    import termios
    import tty

    def listen() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1) not in (b"q", b"Q", b""):
                pass
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        threading.Thread(target=listen, daemon=True).start()
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


@command("plot")
@set_argument
@click.argument("jobs", metavar="[JOB|SWEEP]...", nargs=-1, shell_complete=completers.jobs)
@click.option("-k", "--key", "keys", metavar="KEY", multiple=True, help="Draw this key.  [default: up to nine]")
@click.option("--x", type=click.Choice(["step", "time"]), default="step", show_default=True, help="The x axis.")
@click.option("--log", is_flag=True, help="Use a logarithmic y axis.")
@click.option("--to", type=click.Path(), metavar="FILE", help="A .png, .svg or .pdf.  [default: spin-out/plot.png]")
@json_option
def plot(set_name: str, jobs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Draw the metrics of jobs, or of a sweep's trials; by default, your latest one's.

    \b
      spinctl plot myset baseline high-lr --key loss --key val_loss
    """
    result = open_set(set_name).plot(*jobs, **options)
    if silent := [job.id for job in result.jobs if job.series.keys().isdisjoint(result.keys)]:
        terminal.warn(f"job {name_some(silent)} has logged none of these numbers")
    if as_json:
        print_json(result)
    terminal.say(f"drew {', '.join(result.keys)} in {result.path}")


@command("forward")
@set_argument
@click.argument("ports", metavar="[LOCAL:]PORT")
@nodes_option
@json_option
def forward(set_name: str, ports: str, nodes: str | None, as_json: bool) -> None:
    """Bring a node's port to this machine's loopback, until Ctrl-C.

    The node is the first, unless --nodes says otherwise; several get consecutive local ports. LOCAL 0 is any free one.

    \b
      spinctl forward myset 6006
    """
    from spin.nodes.forward import parse_ports

    local_port, port = parse_ports(ports)
    with (
        open_set(set_name).forward(port, local_port=local_port, nodes=nodes) as forwarding,
        contextlib.suppress(KeyboardInterrupt),
    ):
        if as_json:
            print_json({"ports": forwarding.ports})
            sys.stdout.flush()
        for one in forwarding.ports:
            terminal.say(f"{one.url} is port {one.port} of {one.node}")
        forwarding.wait()
