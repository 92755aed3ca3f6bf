"""A job's output: logs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from spin.cli.job_output import folded_on_a_terminal, print_lines, print_raw
from spin.cli.options import command, job_argument, nodes_option, open_set, set_argument
from spin.cli.report import announce_end
from spin.errors import UsageError

if TYPE_CHECKING:
    from spin.jobs.logs import LogLine


@command("logs")
@set_argument
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends. Ctrl-C leaves it running.")
@nodes_option
@click.option("--rank", "ranks", metavar="R", multiple=True, help="Only these global ranks: 3, or 0,4-7.")
@click.option("--show-ranks", is_flag=True, help="Label each line with its rank.")
@click.option("--tail", metavar="N", type=click.IntRange(0), help="Begin with each node's, or --rank's, last N lines.")
@click.option("--since", metavar="T", help="Begin this long ago: 90s, 15m, 24h.")
@click.option("--grep", metavar="RE", help="Only lines that match this regular expression.")
@click.option("--no-fold", is_flag=True, help="On a terminal, show torchrun's tracebacks and repeated ones too.")
@click.option("--raw", is_flag=True, help="One rank's or node's stored bytes; by default, the first node's.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each line.")
def logs(
    set_name: str,
    job: str | None,
    ranks: tuple[str, ...],
    show_ranks: bool,
    no_fold: bool,
    raw: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Show a job's output; by default, your latest job's.

    \b
      spinctl logs myset --follow --grep loss=
      spinctl logs myset --rank 0,4-7 --show-ranks --tail 20
    """
    if raw and (as_json or show_ranks):
        raise UsageError("--raw gives the stored bytes and nothing else", "Leave out --json and --show-ranks.")
    found = open_set(set_name).job(job)
    options["ranks"] = ",".join(ranks) if ranks else None
    if as_json:
        _print_json_lines(found.logs(**options), flush=options["follow"])
    elif raw:
        print_raw(found.log_blocks(raw=True, **options))
    else:
        blocks = found.log_blocks(**options)
        print_lines(blocks if no_fold or options["grep"] else folded_on_a_terminal(set_name, found, blocks), show_ranks)
    if options["follow"]:
        announce_end(found.wait())


def _print_json_lines(lines: Iterable[LogLine], flush: bool) -> None:
    for line in lines:
        print(json.dumps({"node": line.node, "rank": line.rank, "time": line.time, "text": line.text}), flush=flush)
