"""The `key=value` numbers in a job's output. No I/O."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

STEP_KEYS = ("step", "global_step", "iter", "iteration")
_MOST_KEYS = 200
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_TORCH_WARNING = re.compile(r"(\[rank\d+\]: ?)?\[[WE]\d{4} ")  # on stock hosts c10d repeats one that ends in err=-3
_PAIR = re.compile(
    r"""(?<![^\s,;|(\[{])               # not the tail of a word, a flag or a URL
    ([A-Za-z_][\w./@-]{0,63})=
    ([-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf))
    (?:%|ms|s|/\d+)?                    # 41%, 12ms, 10/400
    (?![^\s,;|)\]}])""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


class Point(NamedTuple):
    step: float | None  # if its line has one
    seconds: float  # since the job's first output
    value: float | None  # None for nan and inf


Series = dict[str, list[Point]]


def pairs(line: str) -> dict[str, float]:
    if _TORCH_WARNING.match(line):
        return {}
    return {key: float(text.replace(",", "")) for key, text in _PAIR.findall(_COLOUR.sub("", line))}


def headline_first(keys: Iterable[str]) -> list[str]:
    """Losses, then speeds, then the rest; each in the order in which they came."""
    return sorted(keys, key=lambda key: ("loss" not in key.lower(), not re.search("(/|_per_)s(ec(ond)?)?$", key)))


def has_steps(points: Iterable[Point]) -> bool:
    """Whether steps can be the x axis. Those that start again with each epoch cannot."""
    steps = [point.step for point in points]
    known = [step for step in steps if step is not None]
    return len(known) == len(steps) and all(before <= after for before, after in itertools.pairwise(known))


class Collector:
    def __init__(self, keep: int | None = None) -> None:
        """`keep` limits each key to its latest points."""
        self._keep = keep
        self._series: Series = {}
        self._restarted = False

    def feed(self, line: str, seconds: float) -> None:
        found = pairs(line)
        step = next((found.pop(key) for key in STEP_KEYS if math.isfinite(found.get(key, math.nan))), None)
        if self._restarted and step is not None and found:
            self._restarted = False
            for points in self._series.values():
                points[:] = [point for point in points if point.step is None or point.step < step]
        for key, value in found.items():
            if key in self._series or len(self._series) < _MOST_KEYS:
                points = self._series.setdefault(key, [])
                points.append(Point(step, seconds, value if math.isfinite(value) else None))
                if self._keep and len(points) > self._keep:
                    del points[0]

    def restart(self) -> None:
        """A new attempt goes on from a checkpoint, so the steps that it does again replace the old ones."""
        self._restarted = True

    def series(self) -> Series:
        """A number that came once, and with no step, is a setting rather than a measurement."""
        measured = [
            key for key, points in self._series.items() if points and (points[1:] or points[0].step is not None)
        ]
        return {key: list(self._series[key]) for key in headline_first(measured)}
