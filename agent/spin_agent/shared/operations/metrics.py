"""Requests for the numbers in jobs' output, which the nodes extract."""

from __future__ import annotations

from typing import Mapping, TypedDict

from spin_agent.shared.operations import operation


class Metrics(TypedDict):
    last: dict[str, dict[str, float]]  # by job and name. A job that the node does not know is left out
    # By job and name: the edition, the count of all its points, the index of the first one given, and their bytes.
    series: dict[str, dict[str, tuple[str, int, int, int]]]
    problems: dict[str, str]  # by job
    payload: bytes  # the points, in that order: step, seconds, value and epoch, as little-endian doubles


@operation(retry=True)
def read_metrics(
    *,
    jobs: list[str],
    patterns: list[str],
    names: list[str] | None,
    tail: int | None = None,
    most: int | None = None,
    known: Mapping[str, tuple[str, int]] | None = None,
    hurry: bool = False,
) -> Metrics:
    """The last value of each metric, and the points of those in `names`; None is all.

    Of the points it gives only the last `tail`, or `most` that are evenly spread, and none that the asker has: `known`
    is the edition and the count by name, from an earlier reply about one job. In a `hurry`, a long log that nobody has
    read yet is read only at its end.
    """
