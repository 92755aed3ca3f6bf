"""Moving files: push, pull, copy and ls."""

from __future__ import annotations

import collections
import os
import time
from typing import TYPE_CHECKING, Any

import click

from spin.cli import completers, terminal
from spin.cli.options import by_option, command, json_option, max_option, nodes_option, open_set, set_argument
from spin.cli.output import print_json, print_line, print_table
from spin.cli.push import run_push, summary
from spin.config import fold_names
from spin.errors import name_some
from spin.reporter import human_size

if TYPE_CHECKING:
    from spin.sync.pull import NodePull


@command("push")
@set_argument
@nodes_option
@click.option("--dry-run", is_flag=True, help="Show what would change, and the rule behind each ignored path.")
@click.option("--watch", is_flag=True, help="Push again after every change, until Ctrl-C.")
@click.option("--force", is_flag=True, help="Move conflicting files aside, and take over another's workspace.")
@json_option
def push(set_name: str, nodes: str | None, dry_run: bool, watch: bool, force: bool, as_json: bool) -> int:
    """Make the nodes' workspaces match the project.

    \b
      spinctl push myset --watch
    """
    return run_push(set_name, nodes, dry_run, watch, force, as_json)


@command("pull")
@set_argument
@click.argument("paths", metavar="[PATH...]", nargs=-1)
@click.option("--outputs", is_flag=True, help="All that jobs wrote, `shared` paths aside. The default with no PATH.")
@nodes_option
@click.option(
    "--job", metavar="JOB", shell_complete=completers.jobs, help="Fetch a job's or a sweep's files, into spin-out/JOB/."
)
@click.option("--best", is_flag=True, help="Only the sweep's best trial.")
@by_option
@max_option
@click.option("--to", metavar="DIR", help="Where the nodes' folders go.  [default: spin-out]")
@click.option("--merge", is_flag=True, help="Make one folder of all nodes' files: merged/, or the --to folder itself.")
@click.option("--dry-run", is_flag=True, help="Show what would be fetched.")
@click.option("--force", is_flag=True, help="Move differing local files aside.")
@click.option("--live", is_flag=True, help="Also take files that are open for writing, as they are now.")
@json_option
def pull(set_name: str, paths: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Fetch files from every node that has them, each node's apart.

    \b
      spinctl pull myset ckpt/ --nodes 0
      spinctl pull myset ckpt/ --job JOB --merge
      spinctl pull myset --job SWEEP --best --by val_loss
    """
    result = open_set(set_name).pull(*paths, **options)
    if as_json:
        print_json(result)
    for node in result.nodes:
        if result.dry_run and not as_json:
            for path in node.fetched:
                print_line(f"fetch  {node.name}/{path}")
        _report_pull(node, result.dry_run)
    return 0 if result.complete else 1


def _report_pull(node: NodePull, dry_run: bool) -> None:
    for path, aside in node.moved_aside.items():
        terminal.warn(f"moved your {path} aside, to {aside}")
    for why in dict.fromkeys(node.skipped.values()):
        paths = name_some(path for path, reason in node.skipped.items() if reason == why)
        remedy = (
            " --live takes it as it is."
            if "written" in why
            else " --force moves yours aside."
            if "local" in why
            else ""
        )
        terminal.error(f"{node.name}: {paths} was not fetched: {why}.{remedy}")
    if node.error:
        terminal.error(f"{node.name}: {node.error}")
    elif node.shared_with and not node.fetched:
        terminal.say(f"{node.name}: shares its files with {node.shared_with}")
    elif not dry_run:
        counts = f"{len(node.fetched):,} fetched ({human_size(node.bytes_received)}), {node.unchanged:,} unchanged"
        terminal.say(f"{node.name}: {counts}, in {os.path.relpath(node.folder)}")


@command("copy")
@set_argument
@click.argument("path")
@click.option("--from", "source", metavar="NODE|local", required=True, help="Who has it.")
@click.option(
    "--job", metavar="JOB", shell_complete=completers.jobs, help="Copy between the places where this job ran."
)
@nodes_option
@click.option("--force", is_flag=True, help="Move differing files on the nodes aside.")
@json_option
def copy(set_name: str, path: str, source: str, job: str | None, nodes: str | None, force: bool, as_json: bool) -> None:
    """Spread a data set or a checkpoint over the nodes' own network.

    \b
      spinctl copy myset data/ --from local
      spinctl copy myset ckpt/best.pt --from gpu0
    """
    result = open_set(set_name).copy(path, source=source, job=job, nodes=nodes, force=force)
    if as_json:
        print_json(result)
    terminal.say(summary("copied", result).partition(" (snapshot")[0])


@command("ls")
@set_argument
@click.argument("path", default=".", metavar="[PATH]")
@click.option("-R", "--recursive", is_flag=True, help="Go into folders.")
@click.option("--job", metavar="JOB", shell_complete=completers.jobs, help="Look where this job ran.")
@nodes_option
@json_option
def ls(set_name: str, path: str, recursive: bool, job: str | None, nodes: str | None, as_json: bool) -> int:
    """Show what the workspaces hold. Nodes share a row only if their content is alike.

    \b
      spinctl ls myset ckpt -R
    """
    listing = open_set(set_name).ls(path, recursive=recursive, job=job, nodes=nodes)
    holders: dict[tuple[str, int, str | None], list[str]] = collections.defaultdict(list)
    newest: dict[tuple[str, int, str | None], float] = collections.defaultdict(float)
    for node in listing.nodes:
        if node.error:
            terminal.error(f"{node.name}: {node.error}")
        for file in node.files:
            key = (
                file.path + {"folder": "/", "link": "@"}.get(file.kind, ""),
                file.size if file.kind == "file" else -1,
                file.fingerprint,
            )
            holders[key].append(node.name)
            newest[key] = max(newest[key], file.modified)
    if as_json:
        print_json(listing)
    else:
        rows = [
            (human_size(key[1]) if key[1] >= 0 else "", _minute(newest[key]), fold_names(holders[key]), key[0])
            for key in sorted(holders, key=lambda key: key[:2])
        ]
        print_table(["SIZE", "MODIFIED", "NODES", "PATH"], rows)
    return 1 if any(node.error for node in listing.nodes) else 0


def _minute(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
