"""Debugging a rank that is paused at a breakpoint: attach."""

from __future__ import annotations

import contextlib
import os
import sys

import click

from spin.cli import terminal
from spin.cli.options import command, job_argument, open_set, set_argument
from spin.jobs.breakpoints import Debugger
from spin_agent.shared.rpc import in_background


@command("attach")
@set_argument
@job_argument
@click.option("--rank", metavar="R", type=click.IntRange(0), help="A global rank.  [default: the only paused one]")
def attach(set_name: str, job: str | None, rank: int | None) -> None:
    """Open the pdb of a rank that is paused at breakpoint().

    `continue` lets the rank go on. Ctrl-D or Ctrl-C leaves it paused.

    \b
      spinctl attach myset --rank 3
    """
    found = open_set(set_name).job(job)
    with found.attach(rank) as debugger:
        where = debugger.paused_at
        terminal.say(f"rank {where.rank} on {where.node}; `continue` lets it go on, and Ctrl-D leaves it paused")
        in_background(_forward_input, debugger)
        with contextlib.suppress(KeyboardInterrupt):
            for text in debugger.output():
                sys.stdout.write(text)
                sys.stdout.flush()
        print(flush=True)


def _forward_input(debugger: Debugger) -> None:
    """The terminal stays as it is, so it does the line editing."""
    with contextlib.suppress(OSError):
        while keys := os.read(0, 4096):
            debugger.type(keys)
    debugger.type(b"")
