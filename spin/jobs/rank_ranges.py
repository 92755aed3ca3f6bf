"""Choosing a job's global ranks: `3`, `0,4-7`, or a Python range."""

from __future__ import annotations

import re
from collections.abc import Iterable

from spin.errors import UsageError

RankChoice = int | str | Iterable[int] | None


def parse(choice: RankChoice) -> list[list[int]] | None:
    """Return sorted [first, last] ranges that do not touch, or None for no choice."""
    if choice is None:
        return None
    parts = choice.split(",") if isinstance(choice, str) else choice if isinstance(choice, Iterable) else [choice]
    ranges: list[list[int]] = []
    for first, last in sorted(map(_range, parts)):
        if ranges and first <= ranges[-1][1] + 1:
            ranges[-1][1] = max(ranges[-1][1], last)
        else:
            ranges.append([first, last])
    if not ranges:
        raise UsageError("no rank was chosen", "Name at least one, or leave the choice out.")
    return ranges


def is_one(ranges: list[list[int]] | None) -> bool:
    return ranges is not None and ranges[0][0] == ranges[-1][1]


def spell(ranges: list[list[int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def _range(part: object) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", str(part))
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise UsageError(f"{part!r} is not a rank, or a range of ranks", "Write global ranks as in 3 or 0,4-7.")
    return int(match[1]), int(match[2] or match[1])
