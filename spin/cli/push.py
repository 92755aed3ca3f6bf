"""What `spinctl push` does. Its options are in files.py, so that a push with none need not import click."""

from __future__ import annotations

import collections
import sys
from typing import TYPE_CHECKING

from spin.cli import terminal
from spin.cli.output import print_json, print_line
from spin.config import fold_names
from spin.errors import UsageError
from spin.reporter import human_size
from spin.syncset import SyncSet

if TYPE_CHECKING:
    from spin.sync.results import PushResult


def run_push(
    set_name: str,
    nodes: str | None = None,
    dry_run: bool = False,
    watch: bool = False,
    force: bool = False,
    as_json: bool = False,
) -> int:
    if watch and dry_run:
        raise UsageError("--watch and --dry-run exclude each other", "Give one or the other.")
    syncset = SyncSet.load(set_name, reporter=terminal.TerminalReporter())
    pushes = (
        syncset.watch(nodes=nodes, force=force) if watch else [syncset.push(nodes=nodes, dry_run=dry_run, force=force)]
    )
    for number, result in enumerate(pushes):
        if as_json:
            print_json(result, one_line=watch)
            sys.stdout.flush()
        elif dry_run:
            _print_plan(result)
        terminal.say(summary("would push" if dry_run else "pushed", result))
        if watch and number == 0:
            terminal.say("watching for changes; Ctrl-C ends")
    return 1 if dry_run and not force and any(node.conflicts or node.other_owner for node in result.nodes) else 0


def summary(verb: str, result: PushResult) -> str:
    names = fold_names(node.name for node in result.nodes) or "no node"
    counts = f"{result.changed:,} changed, {result.deleted:,} deleted"
    sent = "" if result.dry_run else f", {human_size(result.bytes_sent)} sent"
    files = f"{result.files:,} file{'s' * (result.files != 1)}"
    return f"{verb} {files} to {names}: {counts}{sent} (snapshot {result.snapshot[:8]})"


def _print_plan(result: PushResult) -> None:
    where: dict[str, list[str]] = collections.defaultdict(list)
    for node in result.nodes:
        lines = [f"conflict  {path}: {why}" for path, why in node.conflicts.items()]
        lines += [f"conflict  the workspace belongs to {node.other_owner}"] if node.other_owner else []
        lines += [f"send      {path}" for path in node.would_write if path not in node.conflicts]
        lines += [f"delete    {path}" for path in node.would_delete]
        for line in lines:
            where[line].append(node.name)
    for line, names in where.items():
        print_line(line if len(names) == len(result.nodes) else f"{line}  ({fold_names(names)})")
    for path, rule in result.ignored.items():
        print_line(f"ignore    {path}  ({rule})")
