"""The nodes themselves: status, exec, shell, clean and disconnect."""

from __future__ import annotations

import collections
import os
import sys
from typing import TYPE_CHECKING

import click

from spin.cli import completers, terminal
from spin.cli.options import (
    command,
    command_argument,
    env_option,
    json_option,
    nodes_option,
    open_set,
    parse_assignments,
    set_argument,
)
from spin.cli.output import print_json, print_table
from spin.cli.prefixer import Prefixer
from spin.config import fold_names
from spin.errors import name_some
from spin.reporter import human_size, human_time

if TYPE_CHECKING:
    from spin.nodes.status import NodeStatus
    from spin_agent.shared.operations.warm import WarmParent


@command("status")
@set_argument
@json_option
def status(set_name: str, as_json: bool) -> int:
    """Show each node: reachable, snapshot, GPUs, running jobs.

    \b
      spinctl status myset
    """
    result = open_set(set_name).status()
    if as_json:
        print_json(result)
    else:
        print_table(["NODE", "STATE", "SNAPSHOT", "GPUS", "JOBS"], map(_status_row, result.nodes))
        if warm := [_warm_row(node.name, parent) for node in result.nodes for parent in node.warm]:
            print()
            print_table(["NODE", "WARM FOR", "MEMORY", "IDLE", "PACKAGES"], warm)
    for defect in dict.fromkeys(filter(None, (node.defect for node in result.nodes))):
        names = fold_names(node.name for node in result.nodes if node.defect == defect)
        terminal.warn(f"{names} has {defect}; `spinctl push {set_name}` mends that")
    _report_errors({node.name: node.error for node in result.nodes})
    return 1 if any(node.error and not node.spare for node in result.nodes) else 0


def _status_row(node: NodeStatus) -> list[str]:
    name = f"{node.name} (spare)" if node.spare else node.name
    if node.error:
        return [name, "error" if node.reachable else "unreachable", "-", "-", "-"]
    snapshot = f"{node.snapshot[:8]} ({'current' if node.up_to_date else 'outdated'})" if node.snapshot else "none"
    snapshot = "damaged" if node.defect else snapshot
    models = collections.Counter(gpu["name"] for gpu in node.gpus)
    gpus = ", ".join([*(f"{count} x {model}" for model, count in models.items()), *filter(None, [node.gpu_problem])])
    jobs = [*node.jobs, *([f"({len(node.queued)} queued)"] if node.queued else [])]
    return [name, "up", snapshot, gpus or "none", " ".join(jobs) or "-"]


def _warm_row(node: str, parent: WarmParent) -> list[str]:
    program = f"{os.path.basename(parent['program'])} in {parent['project']}"
    packages = name_some(parent["packages"]) + (" (loading)" if parent["loading"] else "")
    return [
        node,
        program,
        human_size(parent["memory"]),
        human_time(parent["idle"]) if parent["idle"] else "-",
        packages,
    ]


def _report_errors(errors: dict[str, str | None]) -> None:
    for text in dict.fromkeys(filter(None, errors.values())):
        terminal.error(f"{fold_names(name for name, error in errors.items() if error == text)}: {text}")


@command("exec")
@set_argument
@nodes_option
@env_option
@json_option
@command_argument
def execute(
    set_name: str, argv: tuple[str, ...], nodes: str | None, assignments: tuple[str, ...], as_json: bool
) -> int:
    """Run a quick command on all nodes; identical output is folded.

    \b
      spinctl exec myset -- nvidia-smi -L
    """
    result = open_set(set_name).exec(argv, nodes=nodes, env=parse_assignments(assignments))
    if as_json:
        print_json({"exit_code": result.exit_code, "nodes": result.nodes})
        return result.exit_code
    groups: dict[tuple[bytes, bytes, int], list[str]] = collections.defaultdict(list)
    for node in result.nodes:
        if node.error is None:
            groups[node.stdout, node.stderr, node.exit_code].append(node.name)
    for (stdout, stderr, exit_code), names in groups.items():
        for stream, data in ((sys.stdout, stdout), (sys.stderr, stderr)):
            if data:
                stream.buffer.write(Prefixer(terminal.has_colour(stream))(fold_names(names), data))
                stream.buffer.flush()
        if exit_code:
            terminal.error(f"{fold_names(names)}: exited with code {exit_code}")
    _report_errors({node.name: node.error for node in result.nodes})
    return result.exit_code


@command("shell")
@set_argument
@click.argument("node", required=False, shell_complete=completers.nodes)
@click.option("--job", metavar="JOB", shell_complete=completers.jobs, help="Open it where this job ran.")
def shell(set_name: str, node: str | None, job: str | None) -> int:
    """Open a shell in a node's workspace, activated; by default, the first node's.

    \b
      spinctl shell myset gpu1
    """
    from spin.cli.attach import attach, terminal_size, terminal_type

    remote = open_set(set_name).shell(node, job=job, size=terminal_size(), term=terminal_type())
    attach(remote)
    return remote.exit_code or 0


@command("clean")
@set_argument
@click.option("--older-than", metavar="T", default="168h", show_default=True, help="Which job records are old.")
@click.option(
    "--job",
    "jobs",
    metavar="JOB",
    multiple=True,
    shell_complete=completers.jobs,
    help="Remove this job, with the outputs in its own folder. Repeatable.",
)
@json_option
def clean(set_name: str, older_than: str, jobs: tuple[str, ...], as_json: bool) -> int:
    """Remove old job records and agents, and what interrupted work left.

    \b
      spinctl clean myset --older-than 24h
      spinctl clean myset --job sweep-1 --job sweep-2
    """
    result = open_set(set_name).clean(older_than=older_than, job=jobs or None)
    if as_json:
        print_json(result)
    if result.unreachable:
        terminal.warn(f"{fold_names(result.unreachable)} did not answer, so the jobs that ran there are kept")
    if result.kept:
        terminal.say(f"keeping {name_some(result.kept)} for their outputs; `clean --job JOB` removes those too")
    terminal.say(f"removed {len(result.removed)} job records, and freed {human_size(result.bytes_freed)}")
    return 1 if result.unreachable else 0


@command("disconnect")
@set_argument
@click.option("--remove-boot-entry", is_flag=True, help="Also undo `start_at_boot` on the nodes.")
def disconnect(set_name: str, remove_boot_entry: bool) -> None:
    """End warm connections and idle agents. Jobs go on.

    \b
      spinctl disconnect myset
    """
    open_set(set_name).disconnect(remove_boot_entry=remove_boot_entry)
