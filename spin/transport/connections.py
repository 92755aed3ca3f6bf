"""The links to a set's nodes, each opened when it is first needed and again when it breaks."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar, cast

from spin.config import Node, SetConfig
from spin.core.parallel import Results, each
from spin.errors import ConnectionLost, Gone, SpinError
from spin.reporter import Reporter
from spin.transport.credentials import credentials_for
from spin.transport.link import Link
from spin.transport.registry import transport_for
from spin_agent.shared.descriptors import allow_descriptors
from spin_agent.shared.operations import Request

if TYPE_CHECKING:  # it and operations.peers are slow to import, and a small push needs neither
    from spin_agent.shared.jobs import Contact

R = TypeVar("R")


def retry_pause(error: SpinError, last: float) -> float:
    """How long a follower waits before it tries a node again. Refused logins earn a ban, so those wait long."""
    from spin.transport.ssh.ssh_errors import DENIED

    return 300.0 if error.cause == DENIED[0] else min(2 * last, 3.0)


def at_its_address(node: Node, contact: Contact, loopback: bool) -> Contact:
    """A node's `address:` replaces the addresses that it found for itself."""
    return {**contact, "addresses": [node.address]} if node.address and not loopback else contact


class Connections:
    def __init__(self, config: SetConfig, reporter: Reporter) -> None:
        self.reporter = reporter
        self.transport = transport_for(config, reporter)
        try:
            self.config = config = self.transport.discover()
        except BaseException:
            self.transport.close()
            raise
        self._links: dict[Node, Link] = {}
        self._connecting: dict[Node, threading.Lock] = collections.defaultdict(threading.Lock)
        self._prefetched: dict[Node, tuple[Request[Any], Future[Any]]] = {}
        self._sent_by_closed_links = 0
        self._closed = False
        allow_descriptors(256 + 8 * (len(config.nodes) + len(config.spares)))

    @functools.cached_property
    def pem(self) -> str:
        return credentials_for(self.config)

    @property
    def bytes_sent(self) -> int:
        return self._sent_by_closed_links + sum(link.bytes_sent for link in list(self._links.values()))

    def check_open(self) -> None:
        if self._closed:
            raise Gone("this SyncSet is closed", "Load it again; its `job(ID)` finds a job that goes on.")

    def link(self, node: Node, *, unconfirmed: bool = False) -> Link:
        """With `unconfirmed`, a warm connection is returned before the agent's greeting shows that it still works.

        That saves a round trip. It is for requests that may be repeated, since a stale connection may yet deliver them.
        """
        with self._connecting[node]:
            self.check_open()
            link = self._links.get(node)
            if (link is None or link.was_lost()) and (warm := self.transport.connect_warm(node)):
                link = self._replace(node, warm)
            if link and not link.closed.is_set() and (unconfirmed or link.await_greeting()):
                return link
            return self._replace(node, self._connect(node))

    def _replace(self, node: Node, link: Link) -> Link:
        self._sent_by_closed_links += self._links[node].bytes_sent if node in self._links else 0
        self._links[node] = link
        return link

    def _connect(self, node: Node) -> Link:
        try:
            return self.transport.connect(node)
        except ConnectionLost:  # its agent was just exiting
            return self.transport.connect(node)

    def call(self, node: Node, request: Request[R]) -> R:
        """If the connection breaks, a request that may be repeated is sent once more over a new one."""
        early, reply = self._prefetched.get(node, (None, None))
        if early and reply and vars(early) == vars(request):
            self._prefetched.pop(node, None)
            with contextlib.suppress(SpinError):  # it may have been too early
                return cast(R, reply.result())
        if request.retry:
            with contextlib.suppress(ConnectionLost):
                return self.link(node, unconfirmed=True).call(request)
        return self.link(node).call(request)

    def prefetch(self, node: Node, request: Request[R]) -> None:
        """Send a request that only reads, ahead of its `call`. Only the last one for each node is kept."""
        self._prefetched[node] = request, self.link(node, unconfirmed=True).send(request)

    def call_each(self, nodes: Iterable[Node], request: Request[R]) -> Results[Node, R]:
        self.check_open()
        return each(nodes, lambda node: self.call(node, request))

    def clock_offsets(self) -> dict[str, float]:
        return {node.name: link.clock_offset for node, link in list(self._links.items()) if link.is_greeted}

    def share_loopback(self, nodes: Sequence[Node]) -> bool:
        return len({self.link(node).network for node in nodes}) == 1

    def listen(self, nodes: Sequence[Node]) -> Results[Node, Contact]:
        """Open the nodes' agents to each other, and return their contacts."""
        from spin_agent.shared.operations import peers

        loopback = self.share_loopback(nodes)
        results = self.call_each(nodes, peers.listen(pem=self.pem, ports=self.config.peer_ports, loopback=loopback))
        results.values = {node: at_its_address(node, contact, loopback) for node, contact in results.values.items()}
        return results

    def notify(self, node: Node, request: Request[R]) -> bool:
        """Make a call over the present connection only. Returns whether it was answered."""
        if link := self._links.get(node):
            with contextlib.suppress(SpinError):
                link.call(request)
                return True
        return False

    def hang_up(self, node: Node) -> None:
        if link := self._links.get(node):
            link.close()

    def disconnect(self, node: Node) -> None:
        """What is on this machine ends even if the node cannot be reached."""
        from spin_agent.shared.operations import peers

        try:
            self.call(node, peers.retire())
        except Gone:
            pass
        except SpinError as error:
            self.reporter.warn(f"{node.name}: {error.cause.rstrip('.')}. An agent there ends after ten idle minutes.")
        self.hang_up(node)
        self.transport.disconnect(node)

    def close(self) -> None:
        self._closed = True
        for node in list(self._links):
            self.hang_up(node)
        self.transport.close()
