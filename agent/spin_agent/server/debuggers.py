"""Streams that lead to the pdb of a paused rank."""

from __future__ import annotations

import socket

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.supervise import control
from spin_agent.links.session import Session
from spin_agent.links.streams import Endpoint
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import breakpoints
from spin_agent.shared.operations.streams import Opened
from spin_agent.shared.rpc import Channel, Handlers, hang_up


class DebuggerService:
    def __init__(self, session: Session) -> None:
        self._session = session

    def handlers(self) -> Handlers:
        return {**breakpoints.list_pauses.served_by(self._list), **breakpoints.open_debugger.served_by(self._open)}

    def _list(self, job: str) -> breakpoints.Pauses:
        state = control.current_state(JobFolder.of(self._session.node_paths, job))
        if state is None or state["over"] or state["queued"]:
            return {"pauses": []}
        return {"pauses": control.ask(state["socket"], "pauses", timeout=10)["pauses"]}

    def _open(self, job: str, pid: int) -> Opened:
        for pause in self._list(job)["pauses"]:
            if pause["pid"] == pid:
                return self._session.streams.add(_Debugger(pause["socket"]))
        raise AgentError("that rank is no longer paused", "Attach again when it reaches another breakpoint.")


class _Debugger(Endpoint):
    def __init__(self, path: str) -> None:
        self._socket = Channel.to_path(path, None).socket

    def read(self) -> bytes:
        try:
            return self._socket.recv(1 << 20)
        except ConnectionResetError:  # it went on, and left some input unread
            return b""

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def end_input(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        hang_up(self._socket)
