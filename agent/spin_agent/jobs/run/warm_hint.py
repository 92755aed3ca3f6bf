"""Suggesting --warm, once for each workspace, to someone who keeps waiting for imports."""

from __future__ import annotations

import os
from typing import Callable, Mapping

from spin_agent.shared import records

_RUNS = 3
_SHORT = 120.0  # seconds
_WORTH_SAVING = 1.0


def consider(workspace: str, times: Mapping[str, float], say: Callable[[str], None]) -> None:
    """`times` is what worker/import_time.py has measured in rank 0."""
    importing, lifetime = times["importing"], times["lifetime"]
    if lifetime > _SHORT or importing < max(lifetime / 2, _WORTH_SAVING):
        return
    path = os.path.join(workspace.partition("/.spin/jobs/")[0], ".spin", "slow-imports.json")
    runs = (records.read_record(path) or {"runs": 0})["runs"] + 1
    if runs <= _RUNS and os.path.isdir(os.path.dirname(path)):
        records.write_record(path, {"runs": runs})
    if runs == _RUNS:
        say(f"{importing:.1f} s of this run's {lifetime:.1f} s went on imports; `run --warm` does them ahead of time")
