"""The user's sets: create, list and delete."""

from __future__ import annotations

import click

from spin.cli import terminal
from spin.cli.options import command, json_option, set_argument
from spin.cli.output import print_json, print_table
from spin.config import SetConfig, fold_names
from spin.syncset import SyncSet


@command("create")
@set_argument
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@click.option("--identity", metavar="KEY", help="A private key file.")
@click.option("--jump", metavar="HOST", help="A bastion to go through.")
@click.option("--workdir", metavar="DIR", help="The project's folder on a node.  [default: ~/spin/{project}]")
@click.option("--transport", metavar="NAME", help="openssh (the default), asyncssh (for passwords) or local.")
@json_option
def create(set_name: str, hosts: tuple[str, ...], as_json: bool, **settings: str | None) -> None:
    """Name a list of hosts, in rank order.

    \b
      spinctl create myset 'gpu[0-3]' ubuntu@203.0.113.7:2222
    """
    created = SyncSet.create(set_name, hosts, **settings)
    terminal.say(f"created {set_name}: {fold_names(node.name for node in created.nodes)}")
    if as_json:
        print_json(_describe(created))


@command("list")
@json_option
def list_sets(as_json: bool) -> None:
    """List the project's sets and your own.

    \b
      spinctl list
    """
    sets = SyncSet.list()
    if as_json:
        print_json({"sets": [_describe(one) for one in sets]})
        return
    rows = [
        (one.name, fold_names(node.name for node in one.nodes), one.transport or "ssh", one.source or "built in")
        for one in sets
    ]
    print_table(["SET", "NODES", "TRANSPORT", "DEFINED IN"], rows)


@command("delete")
@set_argument
def delete(set_name: str) -> None:
    """Forget one of your sets. Nothing on its nodes changes.

    \b
      spinctl delete myset
    """
    SyncSet.delete(set_name, reporter=terminal.TerminalReporter())
    terminal.say(f"deleted {set_name}")


def _describe(config: SetConfig) -> dict[str, object]:
    return {name: getattr(config, name) for name in ("name", "nodes", "spares", "transport", "workdir", "source")}
