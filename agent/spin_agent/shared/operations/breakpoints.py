"""Reaching the debugger of a rank that is paused at a breakpoint."""

from __future__ import annotations

from typing import TypedDict

from spin_agent.shared.operations import operation
from spin_agent.shared.operations.streams import Opened


class Pause(TypedDict):
    rank: int
    pid: int
    file: str  # relative to the project, if it is inside
    line: int
    function: str
    socket: str  # where its debugger listens


class Pauses(TypedDict):
    pauses: list[Pause]


@operation(retry=True)
def list_pauses(*, job: str) -> Pauses:
    """The job's processes on this node that are paused."""


@operation(retry=False)
def open_debugger(*, job: str, pid: int) -> Opened:
    """A paused process's pdb. It stays paused when the stream is closed, and a new stream replaces an old one."""
