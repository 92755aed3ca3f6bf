"""Which service answers which request.

A node compiles each module when it is first imported, and an agent keeps it in memory. So an agent starts with what
`exec` and a transfer need, and loads every other area of `shared/operations` at its first request.
"""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping

from spin_agent.jobs import backup, keepalive
from spin_agent.jobs.folder import running_in
from spin_agent.links.service import PeerService
from spin_agent.links.session import Session
from spin_agent.server.commands import MachineService
from spin_agent.shared import operations
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers
from spin_agent.sync.browse import BrowseService
from spin_agent.sync.relay import Relay
from spin_agent.sync.service import SyncService
from spin_agent.system.login import LoginEnvironment

if TYPE_CHECKING:
    from spin_agent.gateway.service import Gateway
    from spin_agent.server.job_host import JobHost

_PEERS_ABOUT_JOBS = ("notice", "ending", "call_off", "sweep")  # the names in JobHost.for_peers


class Services:
    """What all of an agent's sessions share."""

    def __init__(self, node_paths: NodePaths) -> None:
        self.jobs: JobHost | None = None  # these two once they are loaded
        self.gateway: Gateway | None = None
        self._node_paths = node_paths
        self._login = LoginEnvironment()
        self._relay = Relay()
        about_jobs = {name: functools.partial(self._answer_peer, name) for name in _PEERS_ABOUT_JOBS}
        self._peers = PeerService(node_paths.node, {**self._relay.for_peers(), **about_jobs})
        self._loading = threading.Lock()

    def adopt(self) -> None:
        paths = self._node_paths
        has_records = os.path.isdir(paths.jobs) or os.path.isdir(paths.sweeps) or any(backup.job_ids(paths.jobs))
        if has_records or keepalive.has_held(paths):
            self._job_host().adopt()

    def handlers(self, session: Session, own: Handlers) -> Handlers:
        """`own` are the agent's own handlers."""
        at_once = {
            **own,
            **self._peers.handlers(),
            **self._relay.handlers(),
            **session.streams.handlers(),
            **MachineService(session, self._login).handlers(),
            **SyncService(session, self._relay, functools.partial(running_in, self._node_paths)).handlers(),
            **BrowseService(session, self._relay).handlers(),
        }
        on_demand = {
            **dict.fromkeys(("start", "jobs", "outages", "ranks", "warm"), self._for_jobs),
            "sweeps": self._for_sweeps,
            "gateway": self._for_gateway,
            "doctor": self._for_doctor,
            "metrics": self._for_metrics,
            "resume": self._for_resume,
            "clean": self._for_clean,
            "breakpoints": self._for_breakpoints,
        }
        return _LazyHandlers(at_once, on_demand, session)

    def _job_host(self) -> JobHost:
        from spin_agent.server.job_host import JobHost

        with self._loading:
            self.jobs = self.jobs or JobHost(self._node_paths, self._login, self._peers)
            return self.jobs

    def _answer_peer(self, name: str, /, **message: Any) -> object:
        return self._job_host().for_peers()[name](**message)

    def _for_jobs(self, session: Session) -> Handlers:
        return self._job_host().handlers(session)

    def _for_sweeps(self, session: Session) -> Handlers:
        return self._job_host().sweeps().handlers()

    def _for_gateway(self, session: Session) -> Handlers:
        from spin_agent.gateway.service import Gateway, GatewayService

        with self._loading:
            self.gateway = self.gateway or Gateway()
        return GatewayService(session, self.gateway, self._login).handlers()

    def _for_doctor(self, session: Session) -> Handlers:
        from spin_agent.doctor.service import DoctorService

        return DoctorService(session, self._login).handlers()

    def _for_metrics(self, session: Session) -> Handlers:
        from spin_agent.jobs.metrics.service import MetricsService

        return MetricsService(self._node_paths).handlers()

    def _for_resume(self, session: Session) -> Handlers:
        from spin_agent.jobs.resume import ResumeService

        return ResumeService(session, self._relay).handlers()

    def _for_clean(self, session: Session) -> Handlers:
        from spin_agent.jobs.cleaning import CleanService

        return CleanService(self._node_paths).handlers()

    def _for_breakpoints(self, session: Session) -> Handlers:
        from spin_agent.server.debuggers import DebuggerService

        return DebuggerService(session).handlers()


class _LazyHandlers(Mapping[str, Callable[..., Any]]):
    """One session's handlers. Looking one up loads its area."""

    def __init__(self, at_once: Handlers, loaders: Mapping[str, Callable[[Session], Handlers]], session: Session):
        self._loaded = dict(at_once)
        self._loaders = loaders
        self._session = session
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._loaded:
            with self._lock:
                if name not in self._loaded and (area := operations.area_of(name, self._loaders)):
                    self._loaded.update(self._loaders[area](self._session))
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded)

    def __len__(self) -> int:
        return len(self._loaded)
