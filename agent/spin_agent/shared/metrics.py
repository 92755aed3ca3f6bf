"""What nodes and controller both know about a job's metrics: their names, their order, and the user's patterns."""

from __future__ import annotations

import math
import re
from typing import Collection, Iterable, NamedTuple, Pattern

STEP_NAMES = ("step", "global_step", "iter", "iteration", "num_updates", "iter_num", "itr")


class Point(NamedTuple):
    step: float | None
    seconds: float  # since the job's first output
    value: float
    epoch: float | None


def normalise(name: str) -> str:
    """`Val Loss` and `val-loss` are `val_loss`. The marks in `train/loss` and `acc@1` stay."""
    return re.sub(r"_*([/.@])_*", r"\1", re.sub(r"[^\w/.@]+", "_", name.lower())).strip("_")


def find_name(asked: str, names: Collection[str]) -> str | None:
    """The metric that the user means. Failing an exact match, `val_loss` finds `val/loss`, and `loss` `train_loss`."""
    if (exact := normalise(asked)) in names:
        return exact

    def loosely(name: str) -> str:
        return re.sub("^train(?:ing)?_", "", re.sub("[/.@]", "_", name))

    alike = [name for name in names if loosely(name) == loosely(exact)]
    return alike[0] if len(alike) == 1 else None


def headline_first(names: Iterable[str]) -> list[str]:
    """Losses, then speeds, then the rest; each in the order in which they came."""
    return sorted(names, key=lambda name: (not is_loss(name), not re.search("(/|_per_)s(ec(ond)?)?$", name)))


def is_loss(name: str) -> bool:
    return "loss" in name and "scale" not in name


def rank_key(value: float | None, maximize: bool) -> tuple[int, float]:
    """Sorts the best first. A run that diverged comes after all that have a number, and one with none after that."""
    if value is None:
        return 2, 0.0
    if not math.isfinite(value):
        return 1, 0.0
    return 0, -value if maximize else value


def compile_pattern(pattern: str) -> tuple[Pattern[str], dict[int, str]]:
    """From `NAME=REGEX`, the expression and the metric of each of its groups. NAME may be empty.

    A named group is a metric of that name, and the first without a name is NAME. Raises ValueError if it is no good.
    """
    name, _, text = pattern.partition("=")
    try:
        compiled = re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    names = {number: normalise(group) for group, number in compiled.groupindex.items()}
    unnamed = [number for number in range(1, compiled.groups + 1) if number not in names]
    if name and unnamed:
        names[unnamed[0]] = name
    if not set(names.values()) - set(STEP_NAMES) or (name and name not in names.values()):
        raise ValueError("it has no group for the number" if name else "it has no group that names a metric")
    return compiled, names
