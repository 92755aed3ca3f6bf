"""The agent's part in jobs: those that it is starting, those that wait in it, and its requests about all of them."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import TYPE_CHECKING, Any

from spin_agent.jobs import keepalive, lifelines, outages
from spin_agent.jobs.folder import running_in
from spin_agent.jobs.ranks_service import RanksService
from spin_agent.jobs.service import JobService
from spin_agent.jobs.submit.pending_jobs import PendingJobs
from spin_agent.jobs.submit.service import StartService
from spin_agent.jobs.warm import service as warm
from spin_agent.links.service import PeerService
from spin_agent.links.session import Session
from spin_agent.shared.operations import start
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers, in_background
from spin_agent.system.login import LoginEnvironment

if TYPE_CHECKING:
    from spin_agent.jobs.submit.adoption import Adoption
    from spin_agent.jobs.sweeps.service import SweepService


class JobHost:
    def __init__(self, node_paths: NodePaths, login: LoginEnvironment, peers: PeerService) -> None:
        self._node_paths = node_paths
        self._login = login
        self._pending = PendingJobs(node_paths)
        self._start = StartService(node_paths, login, self._pending, peers)
        self._adoption: Adoption | None = None
        self._lock = threading.Lock()
        self._sweeps: SweepService | None = None

    def handlers(self, session: Session) -> Handlers:
        return {
            **self._start.handlers(),
            **start.resupply.served_by(self._resupply),
            **JobService(session, self._sweeps_if_any, self._pending.await_submission).handlers(),
            **RanksService(self._node_paths).handlers(),
            **outages.OutageService(session, self._login).handlers(),
            **warm.handlers(),
        }

    def for_peers(self) -> Handlers:
        return {**self._pending.for_peers(), "sweep": self._answer_sweep}

    def sweeps(self) -> SweepService:
        from spin_agent.jobs.sweeps.service import SweepService

        with self._lock:
            self._sweeps = self._sweeps or SweepService(self._start)
            return self._sweeps

    def adopt(self) -> None:
        """Take over what an earlier agent has left: waiting jobs, sweeps, and jobs that have lost their supervisor."""
        try:
            if keepalive.has_held(self._node_paths):
                from spin_agent.jobs.submit.adoption import Adoption

                self._adoption = Adoption(self._start)
                self._adoption.begin()
            if service := self._sweeps_if_any():
                service.sweeps.adopt_all()
        finally:
            with contextlib.suppress(RuntimeError):  # without a thread, jobs come back when they are asked about
                in_background(outages.bring_back, self._node_paths)

    def has_jobs(self) -> bool:
        return self._has_waiting_work() or (lifelines.has_supervisors() and bool(running_in(self._node_paths, None)))

    def is_idle(self) -> bool:
        return not (lifelines.has_supervisors() or self._has_waiting_work() or warm.has_parents())

    def retire(self) -> None:
        warm.end_parents()

    def close(self) -> None:
        warm.close()

    def _has_waiting_work(self) -> bool:
        return not self._pending.is_empty() or (self._sweeps is not None and not self._sweeps.sweeps.is_idle())

    def _sweeps_if_any(self) -> SweepService | None:
        return self.sweeps() if os.path.isdir(self._node_paths.sweeps) else None

    def _answer_sweep(self, **message: Any) -> object:
        return self.sweeps().sweeps.answer(**message)

    def _resupply(self, supplies: dict[str, Supplies]) -> None:
        if self._adoption:
            self._adoption.supply(supplies)
        if self._sweeps:
            self._sweeps.resupply(supplies)
