"""Starting jobs: run and task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import click

from spin.cli import completers
from spin.cli.follow import follow
from spin.cli.launch import announce, open_to_start, run_job
from spin.cli.options import (
    command,
    command_argument,
    env_option,
    json_option,
    parse_assignments,
    set_argument,
)
from spin.cli.output import print_json, print_table
from spin.errors import UsageError

if TYPE_CHECKING:
    from spin.jobs.options import RunSettings

_FIRST_OPTIONS = [
    click.option("--all", "everywhere", is_flag=True, help="On every node.  [default: on the first alone]"),
    click.option(
        "--nodes",
        metavar="X",
        shell_complete=completers.nodes,
        help="Names or positions (0,2 or 'gpu[1-2]'), or any[:N]: the least busy, or with --queue the first free.",
    ),
    click.option("-d", "--detach", is_flag=True, help="Print the job's id and return."),
    click.option("--name", help="A name to find the job by."),
]
_JOB_OPTIONS = [  # a sweep has these too
    click.option("--push", is_flag=True, help="Push first."),
    click.option("--warm/--cold", default=None, help="Start Python from a process that has its imports done, or not."),
    env_option,
    click.option("--secret", "secrets", metavar="NAME", multiple=True, help="Pass a variable that must not be stored."),
    click.option("--timeout", metavar="T", help="Fail after this long: 90, 90s, 15m, 24h."),
    click.option("--grace", metavar="T", help="Time between TERM and KILL.  [default: 30s]"),
    click.option("--keep-going", is_flag=True, help="One node's failure does not stop the others."),
    click.option("--no-torch-env", is_flag=True, help="Leave out the variables that make a bare torchrun span nodes."),
    click.option("--literal", is_flag=True, help="Do not replace $SPIN_NNODES and its kin in the arguments."),
    click.option(
        "--from",
        "from_job",
        metavar="JOB",
        shell_complete=completers.jobs,
        help="Start on that job's nodes, isolated, with its outputs.",
    ),
    click.option("--restarts", metavar="N", type=click.IntRange(0), help="Start again after a failure; isolates."),
    click.option("--stall-timeout", metavar="T", help="Fail an attempt when no node has printed for this long."),
    click.option("--hang-timeout", metavar="T", help="Fail an attempt when its collectives stand still for this long."),
    click.option("--checkpoints", metavar="PATH", multiple=True, help="Keep this path safe and the same on all nodes."),
    click.option("--gpus", metavar="N", type=click.IntRange(0), help="Claim this many free GPUs on each node."),
    click.option("--force", is_flag=True, help="Run `setup` even while another job uses the workspace."),
]
_LAST_OPTIONS = [
    click.option("--isolate", is_flag=True, help="Run in a copy of the snapshot, which later pushes do not reach."),
    click.option("--queue", is_flag=True, help="Wait for the GPUs, or else until the node is free; isolates."),
    click.option("--show-ranks", is_flag=True, help="Label each line with its rank."),
    click.option("-it", "interactive", is_flag=True, help="Give the first node your terminal, for pdb. Ctrl-] stops."),
]


def _adding(options: Sequence[Callable[..., Any]]) -> Callable[[Callable[..., int]], Callable[..., int]]:
    def decorate(function: Callable[..., int]) -> Callable[..., int]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


job_options = _adding(_JOB_OPTIONS)
_run_options = _adding([*_FIRST_OPTIONS, *_JOB_OPTIONS, *_LAST_OPTIONS])


def settings_of(
    everywhere: bool, assignments: tuple[str, ...], no_torch_env: bool, interactive: bool, detach: bool, **rest: Any
) -> RunSettings:
    """Turn flags into the keywords of SyncSet.run."""
    if everywhere and rest["nodes"] is not None:
        raise UsageError("--all and --nodes exclude each other", "Give one or the other.")
    if interactive and detach:
        raise UsageError("-it and --detach exclude each other", "Give one or the other.")
    settings = {**rest, "env": parse_assignments(assignments), "torch_env": not no_torch_env}
    if everywhere:
        settings["nodes"] = "all"
    if interactive:
        from spin.cli.attach import terminal_size, terminal_type

        settings["terminal"] = terminal_size()
        settings["env"] = {"TERM": terminal_type(), **settings["env"]}
    return cast("RunSettings", settings)


@command("run")
@set_argument
@_run_options
@click.option("--watch", is_flag=True, help="On every save, stop the job, push, and run it again, warm.")
@command_argument
def run(set_name: str, argv: tuple[str, ...], show_ranks: bool, watch: bool, **flags: Any) -> int:
    """Start a job and stream its output.

    Ctrl-C stops the job everywhere. A closed terminal or a lost network does not.

    \b
      spinctl run myset --all -- torchrun train.py
      spinctl run myset --all --push -d --restarts 3 -- torchrun train.py
    """
    settings = settings_of(**flags)
    if watch and (flags["detach"] or flags["interactive"]):
        raise UsageError("--watch goes with neither --detach nor -it", "Leave one out.")
    if watch:
        from spin.cli.rerun import follow_each

        follow_each(set_name, open_to_start(set_name).run_on_save(argv, **settings), show_ranks)
        return 0
    return run_job(set_name, argv, settings, flags["detach"], show_ranks)


class _TaskCommand(click.Command):
    """Click drops the `--`, which is all that tells the tasks' names from their arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["arguments"] = args[end + 1 :]
        return rest


@command("task", _TaskCommand)
@set_argument
@click.argument("names", metavar="[NAME...] [-- ARGS...]", nargs=-1, shell_complete=completers.tasks)
@click.option("--rerun", is_flag=True, help="Run all needs, also those that have succeeded.")
@_run_options
@json_option
def task(
    set_name: str,
    names: tuple[str, ...],
    arguments: list[str],
    rerun: bool,
    as_json: bool,
    show_ranks: bool,
    **flags: Any,
) -> int:
    """Run tasks from spin.yaml after their needs; with no name, list them.

    \b
      spinctl task myset train -d -- --preset tiny
    """
    syncset = open_to_start(set_name)
    if not names:
        defined = syncset.config.tasks
        if as_json:
            print_json({"tasks": [{"name": name, **vars(one)} for name, one in defined.items()]})
        else:
            rows = [
                (name, one.nodes or "-", ",".join(one.needs) or "-", one.run.strip()) for name, one in defined.items()
            ]
            print_table(["TASK", "NODES", "NEEDS", "RUN"], rows)
        return 0
    if as_json and not flags["detach"]:
        raise UsageError("--json would be mixed with the tasks' output", "Add -d.")
    jobs = syncset.task(*names, args=arguments, rerun=rerun, **settings_of(**flags))
    if not flags["detach"]:
        return follow(set_name, jobs, announce, flags["interactive"], show_ranks)
    for job in jobs:
        announce(job)
    if as_json:
        print_json({"jobs": [{"id": job.id, "task": job.task} for job in jobs]})
    else:
        print("\n".join(job.id for job in jobs if job.task in names))
    return 0
