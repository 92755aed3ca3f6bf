"""Opening a command's connections while Python still imports the rest of Spin.

A connection through ssh takes a round trip to open, and before a push each node checks its files. So `spinctl` begins,
before it has read any configuration, as the same command did the last time: it connects to the same sockets, and asks
for the same check. Neither changes anything, and a link is used only if the configuration leads to its socket again.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from spin.core.cache import CacheFile
from spin_agent.shared.descriptors import allow_descriptors

if TYPE_CHECKING:
    from spin.transport.link import Link

WARM_TIMEOUT = 3.0  # seconds for the greeting over a connection that was kept open


class Prescan(NamedTuple):
    workdir: str
    token: str
    links: set[Link]  # those that it was sent over


class HeadStart:
    def __init__(self) -> None:
        self._file: CacheFile | None = None
        self._last: dict[str, object] = {}
        self._links: dict[str, Link] = {}  # by socket, until they are taken
        self._prescan: Prescan | None = None
        # What this command does, for the next.
        self._nodes: dict[str, str] = {}  # by socket
        self._workdirs: dict[str, str] = {}  # by the node that is pushed to

    def begin(self, argv: Sequence[str]) -> None:
        """Commands count as the same if their folder, name, set and flags are. Values are left out, as they vary."""
        own = itertools.takewhile("--".__ne__, argv)
        flags = sorted(word.partition("=")[0] for word in own if word.startswith("--"))
        with contextlib.suppress(OSError, RuntimeError):  # no folder, home or thread; the command itself will say so
            self._file = CacheFile("head-start", os.getcwd(), list(argv[:2]), flags)
            self._last = last = self._file.read()
            if last:
                self._repeat(last["nodes"], last["workdirs"])

    def take_link(self, socket_path: str, node: str) -> Link | None:
        self._nodes[socket_path] = node
        link = self._links.pop(socket_path, None)
        return None if link is None or link.was_lost() else link

    def take_prescan(self, workdir: str, nodes: Iterable[str]) -> Prescan | None:
        """Note a push to these nodes, and return the prescan that was requested for it, if any."""
        self._workdirs = dict.fromkeys(nodes, workdir)
        prescan, self._prescan = self._prescan, None
        return prescan if prescan and prescan.workdir == workdir else None

    def remember(self) -> None:
        record = {"nodes": dict(self._nodes), "workdirs": self._workdirs}
        if self._file and self._nodes and record != self._last:
            self._file.write(record)

    def _repeat(self, nodes: dict[str, str], workdirs: dict[str, str]) -> None:
        allow_descriptors(256 + len(nodes))
        sockets = {path: connection for path in nodes if (connection := _connect(path))}
        # Imported only now, while the connections open.
        from spin.transport.link import Link
        from spin_agent.shared.rpc import Channel

        self._links = {path: Link(nodes[path], Channel(connection)) for path, connection in sockets.items()}
        if workdir := next(iter(workdirs.values()), None):
            from spin_agent.shared.operations import sync

            token, links = os.urandom(16).hex(), {link for link in self._links.values() if link.node in workdirs}
            for link in links:
                link.send(sync.prescan(workdir=workdir, token=token))
            self._prescan = Prescan(workdir, token, links)


def _connect(path: str) -> socket.socket | None:
    with contextlib.ExitStack() as unless_connected, contextlib.suppress(OSError):
        if os.lstat(os.path.dirname(path)).st_uid == os.getuid():  # anyone can make that folder after a restart
            connection = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(WARM_TIMEOUT)
            connection.connect(path)
            unless_connected.pop_all()
            return connection
    return None


head_start = HeadStart()  # only spinctl calls `begin`; for other programs this holds nothing
