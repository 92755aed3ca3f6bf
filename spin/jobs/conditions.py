"""How a job is doing, beyond its state: what it waits for, how safe its saves are, and whether it gets anywhere.

Members report times by their own clocks. `clocks` says how far ahead of ours each one is.
"""

from __future__ import annotations

import datetime
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from spin.config import fold_names
from spin.reporter import human_size, human_time
from spin_agent.shared import saves
from spin_agent.shared.jobs import Report

_WAITING = {
    "nodes": "waiting for {nodes}",
    "secrets": "waiting for its secrets to reach {nodes} again",
    "gpus": "waiting for GPUs on {nodes}",
    "takeover": "waiting for a spare to take over from {nodes}",
    "back-off": "backing off before the next attempt",
}


@dataclass(frozen=True)
class Waiting:
    """Why a job that is running does no work just now."""

    what: str  # nodes, secrets, gpus, takeover or back-off
    nodes: list[str]
    until: datetime.datetime | None

    def __str__(self) -> str:
        text = _WAITING[self.what].format(nodes=fold_names(self.nodes))
        if self.until is None:
            return text
        left = max(self.until.timestamp() - time.time(), 0)
        return f"{text}, until {self.until.astimezone():%H:%M:%S} ({human_time(left)} from now)"


@dataclass(frozen=True)
class LastSave:
    """The newest whole save under a job's checkpoint paths."""

    number: int  # 0 if there is none yet
    time: datetime.datetime | None
    age: float | None  # seconds
    files: int
    bytes: int
    copies: int  # each file is on at least this many disks
    shared: bool  # the nodes share one disk, so nothing is copied
    problem: str | None  # why newer saves are not safe
    conflicts: list[str]  # some of the paths of which each node keeps its own version
    merged: bool  # the job has ended, and its last ranks all hold the same files

    def __str__(self) -> str:
        if self.shared:
            return "on a disk that the nodes share, so nothing is copied"
        if self.age is None:
            return "none yet"
        size = f"{self.files:,} file{'s' * (self.files != 1)}, {human_size(self.bytes)}"
        copies = f"{self.copies} copies" if self.copies > 1 else "1 copy"
        safe = "safe " if self.copies > 1 else ""
        return f"last {safe}save {human_time(self.age)} ago, {copies} (number {self.number}, {size})"


@dataclass(frozen=True)
class Finding:
    kind: Literal["hang", "mismatch", "slow"]
    ranks: list[int]  # empty if all wait and none is to blame, as when the network has stopped
    message: str


@dataclass(frozen=True)
class Progress:
    step: float | None  # seconds that a step takes, judging by the collectives
    quiet: float | None  # seconds since any node's last output
    finding: Finding | None


def waiting_of(reports: Mapping[str, Report], clocks: Mapping[str, float]) -> Waiting | None:
    """What the first member that knows of the latest attempt says. `reports` are in the order of the ranks."""
    attempt = max((report["attempt"] for report in reports.values()), default=0)
    for name, report in reports.items():
        if report["attempt"] == attempt and not report["over"] and (waiting := report["waiting_for"]):
            until = None if waiting["until"] is None else moment(waiting["until"] - clocks.get(name, 0.0))
            return Waiting(waiting["what"], waiting["nodes"], until)
    return None


def last_save_of(reports: Mapping[str, Report], clocks: Mapping[str, float]) -> LastSave | None:
    """`reports` are in the order of the ranks, since the first rank's clock dates the saves."""
    newest = saves.newest(report["saves"] for report in reports.values())
    if newest is None:
        return None
    saved = None if newest["time"] is None else newest["time"] - clocks.get(next(iter(reports)), 0.0)
    return LastSave(
        number=newest["number"],
        time=None if saved is None else moment(saved),
        age=None if saved is None else max(time.time() - saved, 0.0),
        files=newest["files"],
        bytes=newest["bytes"],
        copies=newest["copies"],
        shared=newest["shared"],
        problem=newest["problem"],
        conflicts=newest["conflicts"],
        merged=newest["merged"],
    )


def moment(timestamp: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(timestamp, datetime.timezone.utc)
