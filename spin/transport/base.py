"""What every transport offers."""

from __future__ import annotations

import abc
import contextlib
import functools
import os

import spin_agent
from spin.config import Node, SetConfig
from spin.core.cache import key_of
from spin.errors import UsageError
from spin.reporter import Reporter
from spin.transport.head_start import WARM_TIMEOUT, head_start
from spin.transport.link import Link
from spin_agent.shared.paths import runtime_dir
from spin_agent.shared.rpc import Channel


class Transport(abc.ABC):
    compresses = True  # whether the wire is slow enough to be worth it

    def __init__(self, config: SetConfig, reporter: Reporter) -> None:
        if config.identity and not os.path.isfile(config.identity):
            raise UsageError(f"the key {config.identity} does not exist", f"Correct `identity:` in {config.source}.")
        self.config = config
        self.reporter = reporter
        self._sockets = runtime_dir(os.environ.get("XDG_RUNTIME_DIR"))
        self._agent_stamp = _agent_stamp()  # here, or every node's thread would work it out at once

    def discover(self) -> SetConfig:
        """The set with its nodes, which a scheduler may have to be asked for. Called once, first."""
        return self.config

    def connect_warm(self, node: Node) -> Link | None:
        """A link over a connection that was kept open, if there is one. It may not be greeted yet, and may be dead."""
        return None

    @abc.abstractmethod
    def connect(self, node: Node) -> Link:
        """Reach the agent, starting it if need be, when `connect_warm` has not. Raises Unreachable."""

    def disconnect(self, node: Node) -> None:  # noqa: B027  (most keep nothing)
        """End what is kept warm on this machine."""

    def base_env(self, node: Node) -> dict[str, str] | None:
        """The environment that commands start from, if not that of the node's login shell."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what this object holds."""

    def _socket_path(self, *key: object) -> str:
        """Where to keep a socket that leads to an agent. The path changes when Spin is upgraded."""
        return os.path.join(self._sockets, key_of(self._agent_stamp, *key))


def link_through(socket_path: str, node: Node) -> Link | None:
    """None if nothing listens there."""
    with contextlib.suppress(OSError):
        opened = head_start.take_link(socket_path, node.name)
        return opened or Link(node.name, Channel.to_path(socket_path, WARM_TIMEOUT))
    return None


@functools.cache
def _agent_stamp() -> str:
    """Changes when the agent's sources do, and takes less time than reading them."""
    found, folders = [], [os.path.dirname(spin_agent.__file__)]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.name.endswith(".py"):
                status = entry.stat()
                found.append(f"{entry.path} {status.st_ino} {status.st_size} {status.st_mtime_ns}")
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    return key_of("\n".join(sorted(found)))
