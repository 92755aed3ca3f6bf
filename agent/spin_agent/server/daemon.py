"""The agent: one per user, node and version. It serves a private Unix socket, and exits after ten idle minutes."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from typing import Any

from spin_agent.doctor.service import DoctorService
from spin_agent.gateway.service import Gateway, GatewayService
from spin_agent.jobs import lifelines, outages
from spin_agent.jobs.folder import running_in
from spin_agent.jobs.metrics.service import MetricsService
from spin_agent.jobs.resume import ResumeService
from spin_agent.jobs.service import JobService
from spin_agent.jobs.submit.pending_jobs import PendingJobs
from spin_agent.jobs.submit.service import StartService
from spin_agent.jobs.warm import service as warm
from spin_agent.links.service import PeerService
from spin_agent.links.session import Session
from spin_agent.server import memory
from spin_agent.server.commands import MachineService
from spin_agent.server.debuggers import DebuggerService
from spin_agent.server.waiting import WaitingWork
from spin_agent.shared import loopback, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Frame, ProtocolError
from spin_agent.shared.operations import peers
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import HEARTBEAT, HEARTBEAT_INTERVAL, Channel, Handlers, answer, in_background
from spin_agent.sync.browse import BrowseService
from spin_agent.sync.relay import Relay
from spin_agent.sync.service import SyncService
from spin_agent.system.gpus import nvidia_smi
from spin_agent.system.login import LoginEnvironment

IDLE_LIMIT = 600.0
SILENCE_LIMIT = 45.0  # a controller that sends no heartbeat for this long loses its session, and so its locks
_PAUSE_AFTER_FAILURE = 0.2


class Agent:
    def __init__(self, node_paths: NodePaths, socket_path: str) -> None:
        self._node_paths = node_paths
        self._socket_path = socket_path
        self._socket_inode = os.stat(socket_path).st_ino
        self._login = LoginEnvironment()
        self._relay = Relay()
        self._pending = PendingJobs(node_paths)
        for_peers = {**self._relay.for_peers(), **self._pending.for_peers()}
        self._peers = PeerService(node_paths.node, for_peers)
        self._start = StartService(node_paths, self._login, self._pending, self._peers)
        self._waiting = WaitingWork(self._start)
        for_peers["sweep"] = self._waiting.answer_peer
        self._gateway = Gateway()
        self._sessions: set[Session] = set()
        self._idle_since = time.monotonic()
        self._dismissed = False

    def serve(self, listener: socket.socket) -> None:
        """Accept connections. Survive a shortage of descriptors, threads or memory, since queued jobs live here."""
        memory.tune()
        try:
            self._waiting.adopt()
        except Exception:  # what is not taken over is closed as lost, when it is asked about
            _log_exception()
        with contextlib.suppress(RuntimeError):  # without a thread, jobs come back when they are asked about
            in_background(outages.bring_back, self._node_paths)
        listener.settimeout(HEARTBEAT_INTERVAL)
        last_failure = ""
        while True:
            try:
                self._exit_if_due()
                self._accept(listener)
            except Exception as error:
                if repr(error) != last_failure:
                    _log_exception()
                last_failure = repr(error)
                time.sleep(_PAUSE_AFTER_FAILURE)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except socket.timeout:
            return
        connection.settimeout(SILENCE_LIMIT)
        session = Session(self._node_paths)
        self._sessions.add(session)
        try:
            in_background(self._converse, Channel(connection), session)
        except BaseException:
            self._sessions.discard(session)
            connection.close()
            raise

    def _converse(self, channel: Channel, session: Session) -> None:
        try:
            with contextlib.closing(session), contextlib.closing(channel):
                self._take_calls(channel, session)
        except Exception:
            _log_exception()  # now, since the agent may be about to exit
        finally:
            self._idle_since = time.monotonic()
            self._sessions.discard(session)
        self._exit_if_due()
        memory.shrink_when_quiet(lambda: bool(self._sessions))

    def _take_calls(self, channel: Channel, session: Session) -> None:
        hello, handlers = Frame(self._hello()), self._handlers(session)
        with contextlib.suppress(OSError):  # the controller has gone
            channel.send(hello)
            in_background(_beat, channel, session.closed)
            while True:
                call = channel.receive()
                if not call.header:
                    continue
                try:
                    session.work(_reply, channel, handlers, call)
                except RuntimeError as error:
                    next_step = "End some of your processes there, or raise `ulimit -u`."
                    channel.send(_refuse(call, AgentError(f"the agent cannot take the request: {error}", next_step)))

    def _hello(self) -> dict[str, Any]:
        return {
            "socket": self._socket_path,
            "time": time.time(),
            "network": loopback.identity(),
        }

    def _handlers(self, session: Session) -> Handlers:
        return {
            **peers.retire.served_by(self._retire),
            **self._peers.handlers(),
            **self._relay.handlers(),
            **MachineService(session, self._login).handlers(),
            **DoctorService(session, self._login).handlers(),
            **session.streams.handlers(),
            **SyncService(session, self._relay, lambda workspace: running_in(self._node_paths, workspace)).handlers(),
            **BrowseService(session, self._relay).handlers(),
            **ResumeService(session, self._relay).handlers(),
            **GatewayService(session, self._gateway, self._login).handlers(),
            **MetricsService(self._node_paths).handlers(),
            **self._start.handlers(),
            **self._waiting.handlers(),
            **JobService(session, self._waiting.sweeps_if_any).handlers(),
            **DebuggerService(session).handlers(),
            **warm.handlers(),
            **outages.OutageService(session, self._login).handlers(),
        }

    def _retire(self) -> None:
        """Exit when the last session and supervisor end, however long that takes. Do nothing if jobs remain."""
        warm.end_parents()
        self._dismissed = not self._has_jobs()

    def _has_jobs(self) -> bool:
        return not self._waiting.is_empty() or (
            lifelines.has_supervisors() and bool(running_in(self._node_paths, None))
        )

    def _may_exit(self) -> bool:
        now = time.monotonic()
        if self._dismissed and self._has_jobs():
            self._dismissed = False  # after a job, peers may still ask how it ended
        if self._sessions or lifelines.has_supervisors() or not self._waiting.is_empty() or warm.has_parents():
            self._idle_since = now
            return False
        dismissed = self._dismissed or self._gateway.is_spent()
        return dismissed or now - self._idle_since > IDLE_LIMIT or not self._reachable()

    def _reachable(self) -> bool:
        try:
            return os.stat(self._socket_path).st_ino == self._socket_inode
        except OSError:
            return False

    def _exit_if_due(self) -> None:
        # A controller that connects at this moment sees its connection close, and starts a new agent.
        if self._may_exit():
            with contextlib.suppress(OSError):  # the next agent replaces a socket that is left
                if self._reachable():
                    records.remove(self._socket_path)
            with contextlib.suppress(OSError):
                nvidia_smi.kill_all()
                warm.close()
            os._exit(0)


def _reply(channel: Channel, handlers: Handlers, call: Frame) -> None:
    """Send a reply or close the connection. Otherwise the controller would wait for as long as heartbeats come."""
    with contextlib.ExitStack() as unless_sent, contextlib.suppress(OSError):
        unless_sent.callback(channel.close)
        try:
            channel.send(answer(handlers, call))
        except ProtocolError as error:
            channel.send(_refuse(call, AgentError(f"the answer would be {error}", "Ask for fewer files at a time.")))
        except (TypeError, ValueError, RecursionError, MemoryError) as error:  # it cannot be encoded
            _log_exception()
            channel.send(_refuse(call, AgentError.of(error)))
        unless_sent.pop_all()


def _refuse(call: Frame, refusal: AgentError) -> Frame:
    return Frame({"id": call.header.get("id"), "refusal": vars(refusal)})


def _log_exception() -> None:
    """Write the current exception to agent.log. Unlike printing, this does not raise on a full disk."""
    sys.excepthook(*sys.exc_info())


def _beat(channel: Channel, closed: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while not closed.wait(HEARTBEAT_INTERVAL):
            channel.send(HEARTBEAT)
