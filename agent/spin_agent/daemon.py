"""The agent: one per user, node and version, on a private Unix socket, until it has been idle for ten minutes."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Any

from . import memory, network, records
from .channel import HEARTBEAT, HEARTBEAT_INTERVAL, Channel, Handlers, answer, in_background
from .health.service import HealthService
from .jobs import control
from .jobs.folder import running_in
from .jobs.service import JobService
from .jobs.starting import StartService
from .jobs.waiting_room import WaitingRoom
from .machine import MachineService
from .places import Places
from .protocol import Frame, ProtocolError
from .refusal import Refusal
from .session import Session
from .shell import LoginEnvironment
from .sync.browse import BrowseService
from .sync.relay import Relay
from .sync.service import SyncService
from .trunks.gateway import Gateway, GatewayService
from .tunnels import TunnelService

IDLE_LIMIT = 600.0
SILENCE_LIMIT = 45.0  # a controller that sends no heartbeat for this long loses its session, and so its locks


class Agent:
    def __init__(self, places: Places, socket_path: str) -> None:
        self._places = places
        self._socket_path = socket_path
        self._socket_inode = os.stat(socket_path).st_ino
        self._login = LoginEnvironment()
        self._relay = Relay(places.node)
        self._room = WaitingRoom(places)
        self._gateway = Gateway()
        self._sessions: set[Session] = set()
        self._idle_since = time.monotonic()
        self._retire_by = float("-inf")

    def serve(self, listener: socket.socket) -> None:
        memory.tune()
        listener.settimeout(HEARTBEAT_INTERVAL)
        while not self._may_exit():
            with contextlib.suppress(socket.timeout):
                connection, _ = listener.accept()
                connection.settimeout(SILENCE_LIMIT)
                session = Session(self._places)
                self._sessions.add(session)
                in_background(self._converse, Channel(connection), session)
        self._exit()

    def _converse(self, channel: Channel, session: Session) -> None:
        try:
            with contextlib.suppress(OSError):
                channel.send(Frame(self._hello()))
                in_background(_beat, channel, session.closed)
                handlers = self._handlers(session)
                while True:
                    call = channel.receive()
                    if call.header:
                        session.work(_reply, channel, handlers, call)
        finally:
            channel.close()
            session.close()
            memory.shrink_when_quiet(lambda: bool(self._sessions))
            self._idle_since = time.monotonic()
            self._sessions.discard(session)
            if self._may_exit():
                self._exit()

    def _hello(self) -> dict[str, Any]:
        return {
            "socket": self._socket_path,
            "time": time.time(),
            "network": network.identity(),
        }

    def _handlers(self, session: Session) -> Handlers:
        return {
            "retire": self._retire,
            **self._relay.handlers(),
            **MachineService(session, self._login).handlers(),
            **HealthService(session, self._login).handlers(),
            **TunnelService(session).handlers(),
            **SyncService(session, self._relay, lambda workspace: running_in(self._places, workspace)).handlers(),
            **BrowseService(session, self._relay).handlers(),
            **GatewayService(session, self._gateway, self._login).handlers(),
            **StartService(session, self._login, self._room).handlers(),
            **JobService(session).handlers(),
        }

    def _retire(self) -> None:
        """Exit now if idle. A supervisor that is just leaving is waited for; a running job keeps the agent."""
        self._retire_by = time.monotonic() + 3 * HEARTBEAT_INTERVAL

    def _may_exit(self) -> bool:
        now = time.monotonic()
        if self._sessions or control.has_supervisors() or not self._room.is_empty():
            self._idle_since = now
            return False
        dismissed = now < self._retire_by or self._gateway.is_spent()
        return dismissed or now - self._idle_since > IDLE_LIMIT or not self._reachable()

    def _reachable(self) -> bool:
        try:
            return os.stat(self._socket_path).st_ino == self._socket_inode
        except OSError:
            return False

    def _exit(self) -> None:
        # A controller that connects at this moment sees its connection close, and starts a new agent.
        if self._reachable():
            records.remove(self._socket_path)
        os._exit(0)


def _reply(channel: Channel, handlers: Handlers, call: Frame) -> None:
    with contextlib.suppress(OSError):
        try:
            channel.send(answer(handlers, call))
        except ProtocolError as error:
            refusal = Refusal(f"the answer would be {error}", "Ask for fewer files at a time.")
            channel.send(Frame({"id": call.header["id"], "refusal": vars(refusal)}))


def _beat(channel: Channel, closed: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while not closed.wait(HEARTBEAT_INTERVAL):
            channel.send(HEARTBEAT)
