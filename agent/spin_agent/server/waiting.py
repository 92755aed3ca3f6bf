"""The work that waits in an agent: queued jobs and sweeps. Their code is loaded only where there are any."""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING, Any

from spin_agent.jobs import keepalive
from spin_agent.jobs.submit.service import StartService
from spin_agent.shared.operations import Operation, start, sweeps
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.rpc import Handlers

if TYPE_CHECKING:
    from spin_agent.jobs.submit.adoption import Adoption
    from spin_agent.jobs.sweeps.service import SweepService


class WaitingWork:
    def __init__(self, starts: StartService) -> None:
        self._start = starts
        self._adoption: Adoption | None = None
        self._lock = threading.Lock()
        self._loaded: SweepService | None = None

    def handlers(self) -> Handlers:
        names = [one.name for one in vars(sweeps).values() if isinstance(one, Operation)]
        return {
            **start.resupply.served_by(self._resupply),
            **{name: functools.partial(self._serve, name) for name in names},
        }

    def answer_peer(self, **message: Any) -> dict[str, Any]:
        return self._sweeps.sweeps.answer(**message)

    def adopt(self) -> None:
        if keepalive.has_held(self._start.node_paths):
            from spin_agent.jobs.submit.adoption import Adoption

            self._adoption = Adoption(self._start)
            self._adoption.begin()
        if service := self.sweeps_if_any():
            service.sweeps.adopt_all()

    def is_empty(self) -> bool:
        return self._start.jobs.is_empty() and (self._loaded is None or self._loaded.sweeps.is_idle())

    def sweeps_if_any(self) -> SweepService | None:
        return self._sweeps if os.path.isdir(self._start.node_paths.sweeps) else None

    @property
    def _sweeps(self) -> SweepService:
        from spin_agent.jobs.sweeps.service import SweepService

        with self._lock:
            self._loaded = self._loaded or SweepService(self._start)
            return self._loaded

    def _serve(self, operation: str, **arguments: Any) -> Any:
        return self._sweeps.handlers()[operation](**arguments)

    def _resupply(self, supplies: dict[str, Supplies]) -> None:
        if self._adoption:
            self._adoption.supply(supplies)
        if self._loaded:
            self._loaded.resupply(supplies)
