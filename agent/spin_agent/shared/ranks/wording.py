"""How findings name ranks, collectives, places and times."""

from __future__ import annotations

import itertools
from typing import Iterable, Sequence

from spin_agent.shared.ranks.evidence import Collective, Place, RankEvidence

_MOST_NAMED = 6  # ranges of ranks, or nodes


def fold(ranks: Iterable[int], most: int | None = None) -> str:
    """Write ranks as `--rank` takes them: 0-3,8."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(sorted(ranks)), lambda p: p[1] - p[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    rest = sum(map(len, runs[most:])) if most else 0
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {fold(ranks, _MOST_NAMED)}"


def name_with_nodes(ranks: Sequence[RankEvidence]) -> str:
    nodes = list(dict.fromkeys(one["node"] for one in ranks))
    where = ", ".join(nodes) if len(nodes) <= _MOST_NAMED else f"{len(nodes)} nodes"
    return f"{name_ranks([one['rank'] for one in ranks])} ({where})"


def name_collective(collective: Collective) -> str:
    return collective["op"] if collective["number"] is None else f"{collective['op']} #{collective['number']}"


def name_line(place: Place) -> str:
    return f"{place['file']}:{place['line']}"


def name_place(place: Place) -> str:
    return name_line(place) if place["function"] == "<module>" else f"{name_line(place)}, {place['function']}"


def name_time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"


def has(count: int) -> str:
    return "has" if count == 1 else "have"
