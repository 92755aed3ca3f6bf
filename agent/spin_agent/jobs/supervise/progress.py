"""Noticing that a job has stopped making progress: no output (a stall), or no collectives (a hang)."""

from __future__ import annotations

from typing import Sequence

from spin_agent.jobs.supervise.view import View
from spin_agent.shared.jobs import HaltReason


class ProgressWatch:
    """The coordinator's. Both timeouts count afresh after a pause in a debugger, and after an outage."""

    def __init__(self, view: View, now: float) -> None:
        self.is_paused = False
        self._view = view
        self._excused_until = now

    def check(self, now: float) -> HaltReason | None:
        view = self._view
        ranks = [member for member in view.plan["ranks"] if not view.is_lost(member, now)]
        ranks = [member for member in ranks if member not in view.presence.absent or not view.has_ended(member)]
        reports = [view.reports[member] for member in ranks if member in view.reports]
        unfinished = [report for report in reports if not report.status["outcome"]]
        self.is_paused = any(report.status["paused"] for report in unfinished)
        if self.is_paused or not view.presence.absent.keys().isdisjoint(ranks):
            self._excused_until = now
        if not unfinished or len(reports) < len(ranks):
            return None
        # A node with no process group has no say: its ranks may hang before they make one.
        still = [(at, status["still"]) for status, at in unfinished if status["still"] is not None]
        if still and self._overlap(still) >= (view.rules["hang_timeout"] or float("inf")):
            return "hang"
        # A finished rank counts too, because it may have been the only one that printed.
        quiet = [(at, status["quiet"]) for status, at in reports]
        return "stall" if self._overlap(quiet) >= (view.rules["stall_timeout"] or float("inf")) else None

    def _overlap(self, periods: Sequence[tuple[float, float]]) -> float:
        """Seconds that all the periods have in common. Each is given by its end and its length."""
        return min(end for end, _ in periods) - max(self._excused_until, *(end - length for end, length in periods))
