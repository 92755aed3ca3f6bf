"""What a job's members report about its checkpoints."""

from __future__ import annotations

from typing import Iterable, TypedDict


class Saves(TypedDict):
    """The last safe save, as one member knows it."""

    revision: list[int]  # the higher, the newer this summary
    number: int  # 0 if there is no save yet
    time: float | None  # when the script finished writing it
    files: int
    bytes: int
    copies: int  # each file is on at least this many disks
    shared: bool  # all members share one disk, so nothing is copied
    problem: str | None  # why newer saves are not safe
    conflicts: list[str]  # some of the paths of which each node keeps its own version
    merged: bool  # the job has ended, and its last ranks all hold the same files
    kept_by_another: bool  # another job keeps the same paths, so this one leaves them alone


def newest(summaries: Iterable[Saves | None]) -> Saves | None:
    return max(filter(None, summaries), key=lambda summary: summary["revision"], default=None)
