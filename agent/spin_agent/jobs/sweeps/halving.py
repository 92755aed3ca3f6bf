"""Asynchronous successive halving (Li et al., "A System for Massively Parallel Hyperparameter Tuning", 2020).

Trials are compared at rungs: when they have printed the metric r times, 2r times, 4r times and so on. One goes on only
while it is in the best third of those that have reached its highest rung. No trial waits for another.
"""

from __future__ import annotations

import bisect
import math
from typing import Collection, Sequence

REDUCTION = 3
_GROWTH = 2  # with 3, a run of twenty evaluations would be judged only twice before its end
_RUNGS_THAT_COUNT = 5  # from the top. A metric that is printed at every step is mere noise at the lowest ones


class Rung:
    """The values of the trials that have come this far."""

    def __init__(self) -> None:
        self.values: dict[int, float] = {}
        self._sorted: list[float] = []  # without NaN

    def add(self, trial: int, value: float) -> None:
        self.remove(trial)
        self.values[trial] = value
        if not math.isnan(value):
            bisect.insort(self._sorted, value)

    def remove(self, trial: int) -> None:
        if not math.isnan(value := self.values.pop(trial, math.nan)):
            del self._sorted[bisect.bisect_left(self._sorted, value)]

    def is_behind(self, trial: int, maximize: bool) -> bool:
        value, ordered = self.values[trial], self._sorted
        ahead = len(ordered) - bisect.bisect_right(ordered, value) if maximize else bisect.bisect_left(ordered, value)
        return ahead * REDUCTION >= len(self.values)


def at_rungs(values: Sequence[float], first_rung: int) -> list[float]:
    """A trial's value at each rung that it has reached. One that has become NaN need not go on to its next."""
    found: list[float] = []
    while (count := first_rung * _GROWTH ** len(found)) <= len(values):
        found.append(values[count - 1])
    return [*found, math.nan] if values and math.isnan(values[-1]) else found


def behind(rungs: Sequence[Rung], running: Collection[int], maximize: bool) -> list[int]:
    """The running trials that are to be stopped."""
    stopped = []
    for trial in running:
        if reached := [number for number, rung in enumerate(rungs) if trial in rung.values]:
            rung, counts = rungs[reached[-1]], reached[-1] >= len(rungs) - _RUNGS_THAT_COUNT
            if math.isnan(rung.values[trial]) or (counts and rung.is_behind(trial, maximize)):
                stopped.append(trial)
    return stopped
