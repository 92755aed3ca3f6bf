"""Asynchronous successive halving (Li et al., "A System for Massively Parallel Hyperparameter Tuning", 2020).

Trials are compared at rungs: when they have printed the metric r times, 3r times, 9r times and so on. One goes on only
while it is in the best third of those that have reached its highest rung. No trial waits for another.
"""

from __future__ import annotations

import math
from typing import Collection, Mapping, Sequence

REDUCTION = 3
_RUNGS_THAT_COUNT = 4  # from the top. A metric that is printed at every step is mere noise at the lowest ones


def at_rungs(values: Sequence[float], first_rung: int) -> list[float]:
    """A trial's value at each rung that it has reached."""
    found: list[float] = []
    while (count := first_rung * REDUCTION ** len(found)) <= len(values):
        found.append(values[count - 1])
    return found


def behind(rungs: Mapping[int, Mapping[int, float]], running: Collection[int], maximize: bool) -> list[int]:
    """The running trials that are to be stopped. `rungs` has the values by rung, then by trial."""

    def badness(value: float) -> float:
        return math.inf if math.isnan(value) else -value if maximize else value

    stopped: list[int] = []
    unjudged = set(running)
    for depth, rung in enumerate(sorted((rung for rung in rungs if rungs[rung]), reverse=True)):
        values = rungs[rung]
        judged = [trial for trial in unjudged if trial in values]
        unjudged.difference_update(judged)
        worst_kept = math.inf
        if judged and depth < _RUNGS_THAT_COUNT and len(values) >= REDUCTION:
            worst_kept = sorted(map(badness, values.values()))[math.ceil(len(values) / REDUCTION) - 1]
        stopped += (trial for trial in judged if badness(values[trial]) > worst_kept or math.isnan(values[trial]))
    return sorted(stopped)
