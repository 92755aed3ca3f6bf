"""The agent: one per user, node and version. It serves a private Unix socket, and exits after ten idle minutes."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time

from spin_agent.links.session import Session
from spin_agent.server import memory
from spin_agent.server.services import Services
from spin_agent.shared import loopback, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Frame, ProtocolError
from spin_agent.shared.operations import peers
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import HEARTBEAT, HEARTBEAT_INTERVAL, Channel, Handlers, answer, in_background
from spin_agent.system.gpus import nvidia_smi

IDLE_LIMIT = 600.0
SILENCE_LIMIT = 45.0  # a controller that sends no heartbeat for this long loses its session, and so its locks
_PAUSE_AFTER_FAILURE = 0.2


class Agent:
    def __init__(self, node_paths: NodePaths, socket_path: str) -> None:
        self._node_paths = node_paths
        self._socket_path = socket_path
        self._socket_inode = os.stat(socket_path).st_ino
        self._services = Services(node_paths)
        self._sessions: set[Session] = set()
        self._idle_since = time.monotonic()
        self._dismissed = False
        self._was_installed = True

    def serve(self, listener: socket.socket) -> None:
        """Accept connections. Survive a shortage of descriptors, threads or memory, since queued jobs live here."""
        memory.tune()
        try:
            self._services.adopt()
        except Exception:  # what is not taken over is closed as lost, when it is asked about
            _log_exception()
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
        if self._has_just_lost_its_files():
            return  # the controller then logs in, which installs them again
        hello = Frame({"socket": self._socket_path, "time": time.time(), "network": loopback.identity()})
        handlers = self._handlers(session)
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

    def _has_just_lost_its_files(self) -> bool:
        """True only once, so that jobs can still be stopped on a node where nothing can be installed."""
        was_installed, self._was_installed = self._was_installed, os.path.exists(__file__)
        return was_installed and not self._was_installed

    def _handlers(self, session: Session) -> Handlers:
        return self._services.handlers(session, peers.retire.served_by(self._retire))

    def _retire(self) -> None:
        """Exit when the last session and supervisor end, however long that takes. Do nothing if jobs remain."""
        if jobs := self._services.jobs:
            jobs.retire()
        self._dismissed = not (jobs and jobs.has_jobs())

    def _may_exit(self) -> bool:
        now, has_sessions = time.monotonic(), bool(self._sessions)  # first, since a session may yet load these:
        jobs, gateway = self._services.jobs, self._services.gateway
        if self._dismissed and jobs and jobs.has_jobs():
            self._dismissed = False  # after a job, peers may still ask how it ended
        if has_sessions or (jobs and not jobs.is_idle()):
            self._idle_since = now
            return False
        dismissed = self._dismissed or (gateway is not None and gateway.is_spent())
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
                if self._services.jobs:
                    self._services.jobs.close()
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
