"""Whether a running job gets anywhere, for `top`."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass

from spin.jobs.conditions import Finding
from spin.jobs.info import JobInfo
from spin.jobs.ranks import examine
from spin.transport.context import Context

_CLOSE_LOOK = 30.0  # seconds between the looks that cost each rank some 10 ms; the others cost it nothing
_UNTIL_PACED = 5.0  # the same, until the job has a pace


@dataclass(frozen=True)
class JobProgress:
    id: str
    step: float | None  # seconds that a step takes, judging by the collectives
    quiet: float | None  # seconds since any node's last output
    finding: Finding | None


class ProgressReader:
    def __init__(self) -> None:
        self._look_at = float("-inf")
        self._finding: Finding | None = None

    def read(self, context: Context, job: JobInfo) -> JobProgress:
        is_close = time.monotonic() >= self._look_at
        found = examine(context, job, "entries" if is_close else "known")
        steps = [rank.step for rank in found.ranks if rank.step]
        if is_close:
            self._look_at = time.monotonic() + (_CLOSE_LOOK if steps else _UNTIL_PACED)
        # Only a close look can see that a rank is slow, or is no longer.
        if is_close or found.finding or (self._finding and self._finding.kind != "slow"):
            self._finding = found.finding
        return JobProgress(job.id, statistics.median(steps) if steps else None, found.quiet, self._finding)
