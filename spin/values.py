"""The loose forms in which the Python API takes its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from spin.config import parse_duration

Duration = float | str  # seconds, or "90s", "15m", "24h"
NodeChoice = str | int | Sequence[str | int] | None  # names or positions: "0-3", "gpu[1-2]", [0, "big"]


def seconds(duration: Duration | None) -> float | None:
    return parse_duration(duration) if isinstance(duration, str) else duration


def selector(nodes: NodeChoice) -> str | None:
    if nodes is None or isinstance(nodes, str):
        return nodes
    return str(nodes) if isinstance(nodes, int) else ",".join(map(str, nodes))
