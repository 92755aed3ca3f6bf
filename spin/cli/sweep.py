"""Many runs of one command: sweep."""

from __future__ import annotations

import functools
import shlex
import signal
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from spin.cli import terminal
from spin.cli.follow import Detached, Interrupter
from spin.cli.options import by_option, command, command_argument, json_option, max_option, open_set, set_argument
from spin.cli.output import print_json, print_table
from spin.cli.report import announce_end
from spin.cli.run import job_options, settings_of
from spin.config import fold_names
from spin.errors import UsageError
from spin.jobs.launch import as_start_errors

if TYPE_CHECKING:
    from spin.jobs.sweeps.sweep import Sweep
    from spin.syncset import SyncSet


@command("sweep")
@set_argument
@click.option("-p", "--param", "params", metavar="NAME=VALUES", multiple=True, help="A,B,C or 1..3 or 1e-5..1e-2:log.")
@click.option("--csv", "rows", metavar="FILE", help="One trial for each row. The first names the parameters.")
@click.option("--rest-of", metavar="SWEEP", help="The trials that an earlier sweep left undone or failed.")
@click.option("--trials", metavar="N", type=click.IntRange(1), help="Draw N trials at random, in place of the grid.")
@click.option("--seed", metavar="S", type=int, help="Of that draw.  [default: 0]")
@click.option("--per-node", metavar="N", type=click.IntRange(1), help="Trials at a time.  [default: 1, or by --gpus]")
@click.option("--among", metavar="X", help="Choose each trial's nodes only from these.")
@click.option("--stop-early", metavar="METRIC", help="End the trials that are clearly behind in this.")
@click.option("--first-rung", metavar="N", type=click.IntRange(1), help="First compare its Nth value.  [default: 2]")
@by_option
@max_option
@click.option("--dry-run", is_flag=True, help="List the trials, and start none.")
@click.option("--retry-failed", is_flag=True, help="Run the failed trials of the sweep --name again, and go on.")
@click.option("--all", "everywhere", is_flag=True, help="Each trial spans all nodes.")
@click.option("--nodes", metavar="X", help="The nodes that each trial spans, or any:N.  [default: any]")
@click.option("-d", "--detach", is_flag=True, help="Print the sweep's id and return.")
@click.option("--name", help="A name to find the sweep by.")
@job_options
@click.option("--queue", "--isolate", is_flag=True, hidden=True, expose_value=False)  # trials always do both
@json_option
@command_argument
def sweep(
    set_name: str,
    argv: tuple[str, ...],
    params: tuple[str, ...],
    rest_of: str | None,
    by: str | None,
    dry_run: bool,
    retry_failed: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Run a command once for each combination of parameters, on whichever node is free.

    {NAME} in the command stands for a parameter's value. Ctrl-C stops the sweep. A closed laptop does not.

    \b
      spinctl sweep myset --name lr -p lr=1e-4,3e-4,1e-3 --gpus 1 -- python train.py --lr {lr}
      spinctl sweep myset --name lr --retry-failed --push
    """
    space = {"params": _parameters(params), **{name: flags.pop(name) for name in ("rows", "trials", "seed")}}
    settings = settings_of(interactive=False, **flags)
    with as_start_errors():
        syncset = open_set(set_name)
    if rest_of is not None:
        if space["rows"] is not None or retry_failed:
            raise UsageError("--rest-of cannot go with --csv or --retry-failed", "Each of them says which trials run.")
        space["rows"] = syncset.rest_of(rest_of)
    if retry_failed:
        if dry_run:
            raise UsageError("--retry-failed and --dry-run exclude each other", "`spinctl results` lists the trials.")
        started = _retry(syncset, argv, flags["name"], flags["push"], is_restated=any(space.values()))
    elif dry_run:
        _list(syncset, argv, {**space, "stop_early": flags["stop_early"]}, settings["env"] or {}, as_json)
        return 0
    else:
        started = syncset.sweep(argv, **space, **settings)
        terminal.say(f"started on {fold_names(started.node_names)}", f"sweep {started.name or started.id}", "green")
    if not flags["detach"]:
        return _follow(syncset, started, by, flags["maximize"], as_json)
    print_json({"id": started.id, "name": started.name}) if as_json else print(started.id)
    return 0


def _parameters(given: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given:
        name, is_assigned, values = text.partition("=")
        if not is_assigned:
            raise UsageError(f"-p {text} has no values", f"Write -p {text}=A,B,C.")
        if name in found:
            raise UsageError(
                f"-p {name} is given twice", f"Give all its values at once: -p {name}={found[name]},{values}"
            )
        found[name] = values
    return found


def _retry(syncset: SyncSet, argv: tuple[str, ...], name: str | None, push: bool, is_restated: bool) -> Sweep:
    """People add the flag to the line that started the sweep, or name the sweep after it."""
    if len(argv) == 1 and not (name or is_restated):
        name, argv = argv[0], ()
    if argv and (earlier := syncset.job(name).info()).command != list(argv):
        cause = f"{earlier.name or earlier.id} runs another command: {shlex.join(earlier.command)}"
        raise UsageError(cause, "A retry keeps the command. For this one, leave out --retry-failed.")
    if is_restated:
        terminal.say("a retry keeps the sweep's own parameters and options")
    return syncset.retry_failed(name, push=push)


def _list(
    syncset: SyncSet, argv: tuple[str, ...], space: dict[str, Any], env: Mapping[str, str], as_json: bool
) -> None:
    trials = syncset.plan_sweep(argv, **space, env=env)
    if as_json:
        print_json({"trials": trials})
    else:
        rows = ((trial.index, *trial.params.values(), shlex.join(trial.command)) for trial in trials)
        print_table(["TRIAL", *trials[0].params, "COMMAND"], rows)


def _follow(syncset: SyncSet, started: Sweep, by: str | None, maximize: bool, as_json: bool) -> int:
    from spin.cli import results
    from spin.cli.sweep_progress import LEADERS, showing_progress

    set_name, leaders = syncset.config.name, functools.partial(syncset.leaders, started, by=by, maximize=maximize)
    name = shlex.quote(started.name or started.id)
    signal.signal(signal.SIGINT, Interrupter([started], "sweep"))
    try:
        with showing_progress(leaders) as update:
            for info in started.progress():
                update(info)
    except Detached:
        terminal.say(f"the sweep goes on; `spinctl wait {set_name} {name}` waits for it")
        return 0
    found = leaders()
    if as_json:
        results.print_json(found)
    else:
        results.print_table(found, LEADERS)
        sys.stdout.flush()
    if by and found.best is None:
        terminal.warn(f"no trial has printed a value of {by}")
    if len(found.trials) > LEADERS and not as_json:
        terminal.say(f"`spinctl results {set_name} {name}` lists all the trials")
    return announce_end(info, set_name)
