"""Comparing runs: results."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from spin.cli import completers, output, terminal
from spin.cli.options import by_option, command, json_option, max_option, open_set, set_argument
from spin.errors import UsageError, name_some
from spin.reporter import human_time
from spin_agent.shared.metrics import headline_first

if TYPE_CHECKING:
    from spin.monitor.results import Results, TrialResult

_MOST_COLUMNS = 5  # of metrics, in the table
_LONGEST_CELL = 40
_FORMULA = re.compile(r"(?![-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\Z)(?:[\t\r\n]|\s*[-+=@\uff0b\uff0d\uff1d\uff20])")


@command("results")
@set_argument
@click.argument("jobs", metavar="[SWEEP|JOB]...", nargs=-1, shell_complete=completers.jobs)
@by_option
@max_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with every metric.")
@json_option
def results(set_name: str, jobs: tuple[str, ...], by: str | None, maximize: bool, as_csv: bool, as_json: bool) -> None:
    """List a sweep's trials, or any jobs, with their metrics, the best first.

    \b
      spinctl results myset lr --by val_loss
      spinctl results myset baseline wider deeper --by accuracy --max
    """
    if as_csv and as_json:
        raise UsageError("--csv and --json exclude each other", "Give one or the other.")
    found = open_set(set_name).results(*jobs, by=by, maximize=maximize)
    if as_json:
        print_json(found)
    elif as_csv:
        print_csv(found)
    else:
        print_table(found)


def print_json(found: Results) -> None:
    """JSON has no nan or inf, so they are null."""
    from spin.monitor.metrics import finite

    trials = [
        {**vars(trial), "metrics": {name: finite(value) for name, value in trial.metrics.items()}}
        for trial in found.trials
    ]
    output.print_json({**vars(found), "trials": trials})


def print_table(found: Results, limit: int | None = None) -> None:
    header, *rows = table(found, limit)
    output.print_table(header, rows)
    names = _metrics(found)
    if limit is None and found.by in names:
        more = f"; --csv also has {name_some(names[_MOST_COLUMNS:])}" if names[_MOST_COLUMNS:] else ""
        terminal.say(f"by the last {found.by}, the {'highest' if found.maximize else 'lowest'} first{more}")
    elif limit is None and found.by is None:
        from spin.monitor.metrics import NO_NUMBERS

        terminal.say("--by METRIC puts them in order" if names else f"they have printed no numbers. {NO_NUMBERS}")


def table(found: Results, limit: int | None = None) -> list[list[str]]:
    """The header, and then the rows."""
    params, names = _parameters(found), _metrics(found)[:_MOST_COLUMNS]
    rows = [
        [
            trial.name,
            *(_short(trial.params.get(name, "-")) for name in params),
            f"failed ({trial.exit_code})" if trial.state == "failed" and trial.exit_code else _state(trial),
            "-" if trial.seconds is None else human_time(trial.seconds),
            *(_number(trial.metrics.get(name)) for name in names),
        ]
        for trial in found.trials[:limit]
    ]
    return [["TRIAL", *map(terminal.plain, params), "STATE", "TIME", *_apart(names, params, "last_")], *rows]


def print_csv(found: Results) -> None:
    import csv

    params, names = _parameters(found), _metrics(found)
    trial_column, *own = _apart(["trial", "state", "seconds", "job"], params, "spin_")
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout)
    writer.writerow(
        map(_as_text, [trial_column, *params, *own, *_apart(names, [trial_column, *params, *own], "last_")])
    )
    for trial in found.trials:
        cells = [trial.name, *map(trial.params.get, params), _state(trial), trial.seconds, trial.job]
        writer.writerow(map(_as_text, [*cells, *map(trial.metrics.get, names)]))


def _as_text(cell: object) -> str:
    """A spreadsheet would run `=1+1` or `@cmd`, and shows it as text behind a quote. `-0.5` is left a number."""
    text = "" if cell is None else str(cell)
    return f"'{text}" if _FORMULA.match(text) else text


def _parameters(found: Results) -> list[str]:
    return list({name: None for trial in found.trials for name in trial.params})


def _metrics(found: Results) -> list[str]:
    names = headline_first({name: None for trial in found.trials for name in trial.metrics})
    return sorted(names, key=lambda name: name != found.by)


def _apart(names: Iterable[str], taken: Sequence[str], prefix: str) -> list[str]:
    """`lr` may be both a parameter and a metric."""
    columns: list[str] = []
    for name in names:
        while name in taken or name in columns:
            name = prefix + name
        columns.append(name)
    return columns


def _state(trial: TrialResult) -> str:
    return "stopped early" if trial.stopped_early else trial.state


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"
