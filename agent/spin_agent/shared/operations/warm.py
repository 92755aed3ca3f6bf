"""Requests about the processes that keep a job's imports loaded for warm starts."""

from __future__ import annotations

from typing import TypedDict

from spin_agent.shared.operations import operation


class WarmParent(TypedDict):
    pid: int
    project: str
    program: str  # the last one that it served
    runs: int  # the attempts that it has served, with the one that prepared it
    packages: list[str]
    loading: bool
    memory: int  # resident, in bytes
    idle: float  # seconds since its last job ended


class WarmParents(TypedDict):
    parents: list[WarmParent]


@operation(retry=True)
def warm_parents() -> WarmParents:
    """This node's parents."""
