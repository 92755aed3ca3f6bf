"""What a sweep is asked besides `run`'s options, checked before any node is contacted."""

from __future__ import annotations

from dataclasses import dataclass

from spin.config.arguments import NodeChoice
from spin.errors import UsageError
from spin_agent.shared.sweeps import Halving

_FIRST_RUNG = 2  # the first value is often of a model that has not been trained at all
_MOST_PER_NODE = 256


@dataclass(frozen=True)
class SweepRules:
    per_node: int | None
    among: NodeChoice
    stop_early: str | None
    first_rung: int | None
    maximize: bool

    def __post_init__(self) -> None:
        if self.per_node is not None and not 0 < self.per_node <= _MOST_PER_NODE:
            raise UsageError(f"a node can run 1 to {_MOST_PER_NODE} trials at a time")
        if self.stop_early is not None and not self.stop_early.strip():
            raise UsageError("--stop-early needs the name of a metric", "Give one that the command prints.")
        if self.first_rung is not None and (self.stop_early is None or self.first_rung < 1):
            raise UsageError("--first-rung is a count of 1 or more, and goes with --stop-early")

    def halving(self) -> Halving | None:
        if self.stop_early is None:
            return None
        return Halving(metric=self.stop_early, maximize=self.maximize, first_rung=self.first_rung or _FIRST_RUNG)
