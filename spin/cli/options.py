"""What many commands share: their common options, and opening the set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

from spin.cli import completers
from spin.cli.terminal import TerminalReporter
from spin.errors import UsageError
from spin.syncset import SyncSet

set_argument = click.argument("set_name", metavar="SET", shell_complete=completers.sets)
job_argument = click.argument("job", required=False, shell_complete=completers.jobs)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
nodes_option = click.option(
    "--nodes",
    metavar="X",
    shell_complete=completers.nodes,
    help="Names or positions in the set: 0,2 or 0-3 or 'gpu[1-2]'.",
)
by_option = click.option("--by", metavar="METRIC", help="Judge by its last value.  [default: val_loss, or the like]")
max_option = click.option("--max", "maximize", is_flag=True, help="Higher is better.")
env_option = click.option("-e", "--env", "assignments", metavar="KEY=VALUE", multiple=True, help="Set a variable.")
command_argument = click.argument("argv", metavar="-- CMD...", nargs=-1, type=click.UNPROCESSED)


def command(name: str, kind: type[click.Command] = click.Command) -> Callable[[Callable[..., Any]], click.Command]:
    debug = click.option("--debug", is_flag=True, hidden=True, expose_value=False)  # so that it may stand anywhere
    return lambda function: debug(click.command(name, kind)(function))


def open_set(name: str) -> SyncSet:
    return SyncSet.load(name, reporter=TerminalReporter())


def parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    for text in assignments:
        if "=" not in text:
            raise UsageError(f"-e {text} has no value", f"Write -e {text}=VALUE.")
    return dict(text.partition("=")[::2] for text in assignments)
