"""A job's output: logs."""

from __future__ import annotations

from typing import Any

import click

from spin.cli.options import command, job_argument, nodes_option, open_set, set_argument
from spin.cli.report import announce_end, print_blocks


@command("logs")
@set_argument
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends. Ctrl-C leaves it running.")
@nodes_option
@click.option("--tail", metavar="N", type=click.IntRange(0), help="Begin with each node's last N lines.")
@click.option("--since", metavar="T", help="Begin this long ago: 90s, 15m, 24h.")
@click.option("--grep", metavar="RE", help="Only lines that match this regular expression.")
@click.option("--raw", is_flag=True, help="One node's stored bytes; by default, the first's.")
def logs(set_name: str, job: str | None, follow: bool, raw: bool, **options: Any) -> None:
    """Show a job's output; by default, your latest job's.

    \b
      spinctl logs myset --follow --grep loss=
    """
    found = open_set(set_name).job(job)
    print_blocks(found.log_blocks(follow=follow, raw=raw, **options), raw)
    if follow:
        announce_end(found.wait())
