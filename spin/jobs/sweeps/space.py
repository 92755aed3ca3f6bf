"""From a sweep's parameters to its trials: a grid, a random draw, or the rows of a table. No node is contacted."""

from __future__ import annotations

import math
import os
import random
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spin.errors import UsageError, name_some
from spin.jobs.options import check_command
from spin.jobs.sweeps import values
from spin.jobs.sweeps.values import Choices, Interval
from spin_agent.shared import trial_commands
from spin_agent.shared.sweeps import Factor, count_trials, parameters_of

MOST_TRIALS = 100_000
Parameters = Mapping[str, str | Iterable[object]]  # text as after `-p NAME=`, or the values themselves
Rows = str | os.PathLike[str] | Sequence[Mapping[str, object]]  # a CSV file, or what would be in one


@dataclass(frozen=True)
class PlannedTrial:
    index: int
    params: dict[str, str]
    command: list[str]


def factors_of(
    command: Sequence[str],
    parameters: Parameters | None,
    rows: Rows | None,
    trials: int | None,
    seed: int | None,
    warn: Callable[[str], None],
    stops_early: bool = False,
) -> list[Factor]:
    """Each row is tried with every combination of the parameters. With `trials`, so many are drawn from all that."""
    check_command(command, {})
    table = None if rows is None else _table(rows, trial_commands.placeholders_in(command), warn)
    axes = {name: _axis(name, given, warn) for name, given in (parameters or {}).items()}
    names = [*(table["names"] if table else ()), *axes]
    _check_names(names)
    if trials is None and stops_early and table is None:
        # In a grid's order trials often get steadily better, so that none is behind those before it.
        trials = count_trials(_grid(None, axes))
    if trials is None and seed is not None:
        raise UsageError("--seed is for drawing --trials", "For a parameter, write -p seed=1..3.")
    if trials is None:
        factors = _grid(table, axes)
    else:
        _check_count(trials)
        factors = [Factor(names=names, rows=list(_drawn(table, list(axes.values()), trials, seed or 0, warn)))]
    if any("\0" in value for _, value in _each_value(factors)):
        raise UsageError("a parameter's value holds a NUL character", "No argument can.")
    return factors


def check_use(
    factors: Sequence[Factor],
    command: Sequence[str],
    env: Mapping[str, str],
    literal: bool,
    warn: Callable[[str], None],
) -> None:
    names = [name for factor in factors for name in factor["names"]]
    used = trial_commands.used_in([*command, *env.values()], names)
    for name in names:
        if name not in used:
            warn(f"the command has no {{{name}}}; trials get it only as ${trial_commands.variable_of(name)}")
    delicate = trial_commands.needing_plain_values(command)
    for name, value in _each_value(factors):
        if name in delicate and not trial_commands.is_plain(value):
            cause = f"{name}={value!r} cannot be put into that shell text safely"
            raise UsageError(cause, f'Write "${trial_commands.variable_of(name)}" there in place of {{{name}}}.')
    if not literal and any(re.search(trial_commands.SPIN_VARIABLE, text) for text in command):
        for _, value in _each_value(factors):
            if re.search(trial_commands.SPIN_VARIABLE, value):
                raise UsageError(
                    f"the value {value!r} would be expanded with the command's own variables", "Add --literal."
                )


def planned(
    factors: Sequence[Factor], command: Sequence[str], env: Mapping[str, str], warn: Callable[[str], None]
) -> list[PlannedTrial]:
    check_command(command, env)
    check_use(factors, command, env, True, warn)
    each = (parameters_of(factors, index) for index in range(count_trials(factors)))
    return [PlannedTrial(at, one, trial_commands.filled_command(command, one)) for at, one in enumerate(each)]


def _each_value(factors: Sequence[Factor]) -> Iterator[tuple[str, str]]:
    return (pair for factor in factors for row in factor["rows"] for pair in zip(factor["names"], row, strict=True))


def _axis(name: str, given: str | Iterable[object], warn: Callable[[str], None]) -> Choices | Interval:
    if isinstance(given, str):
        return values.parse(name, given, warn)
    if isinstance(given, range):
        _check_count(len(given[: MOST_TRIALS + 1]))
    choices = Choices([str(value) for value in given] if isinstance(given, Iterable) else [str(given)])
    if not choices.count:
        raise UsageError(f"the parameter {name} has no values")
    return choices


def _table(rows: Rows, expected: Collection[str], warn: Callable[[str], None]) -> Factor:
    if isinstance(rows, str | os.PathLike):
        from spin.jobs.sweeps.table import read_table

        return read_table(Path(rows), expected, warn)
    if not rows or any(row.keys() != rows[0].keys() for row in rows):
        raise UsageError("`rows` must be one or more mappings with the same keys")
    return Factor(names=list(rows[0]), rows=[[str(row[name]) for name in rows[0]] for row in rows])


def _check_names(names: Sequence[str]) -> None:
    if not names:
        raise UsageError("a sweep needs parameters", "Give -p NAME=A,B,C, or --csv FILE.")
    variables: dict[str, str] = {}
    for name in names:
        if not (isinstance(name, str) and name.isprintable() and re.fullmatch(r"[^{}=]{1,100}", name)):
            raise UsageError(f"{name!r} cannot name a parameter", "Use up to 100 characters, and no braces or `=`.")
        if (variable := trial_commands.variable_of(name)) in variables:
            both = name_some(dict.fromkeys([variables[variable], name]))
            raise UsageError(
                f"two parameters ({both}) would be ${variable}", "Give each once, under a name of its own."
            )
        variables[variable] = name


def _check_count(count: int) -> None:
    if count > MOST_TRIALS:
        cause = f"that makes {count:,} trials, and a sweep can have {MOST_TRIALS:,}"
        raise UsageError(cause, "Give fewer values, or draw some of the combinations with --trials N.")
    if count < 1:
        raise UsageError("a sweep needs at least one trial")


def _grid(table: Factor | None, axes: Mapping[str, Choices | Interval]) -> list[Factor]:
    lists = {}
    for name, axis in axes.items():
        if isinstance(axis, Interval):
            cause = f"{name}={axis.text} has no end of values"
            raise UsageError(cause, "Draw from it with --trials N, or give it a step, as in 0..1:0.25.")
        lists[name] = axis
    _check_count(math.prod(axis.count for axis in lists.values()) * (len(table["rows"]) if table else 1))
    factors = [Factor(names=[name], rows=[[value] for value in axis.all()]) for name, axis in lists.items()]
    return [table, *factors] if table else factors


def _drawn(
    table: Factor | None, axes: Sequence[Choices | Interval], count: int, seed: int, warn: Callable[[str], None]
) -> Iterator[list[str]]:
    """If there are only so many combinations, none comes twice before all have come."""
    rng, rows = random.Random(seed), table["rows"] if table else [[]]
    lists = [axis for axis in axes if isinstance(axis, Choices)]
    combinations = len(rows) * math.prod(axis.count for axis in lists)
    if len(lists) < len(axes) or combinations > sys.maxsize:
        yield from ([*rng.choice(rows), *(axis.draw(rng) for axis in axes)] for _ in range(count))
        return
    if count > combinations:
        warn(f"there are only {combinations:,} combinations, so the {count:,} trials repeat them")
    drawn = rng.sample(range(combinations), min(count, combinations))
    for trial in range(count):
        index, chosen = drawn[trial % len(drawn)], []
        for axis in lists:
            index, position = divmod(index, axis.count)
            chosen.append(axis.at(position))
        yield [*rows[index], *chosen]
