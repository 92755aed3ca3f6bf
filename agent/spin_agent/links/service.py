"""The agent's listeners for other nodes, and the controller's requests to open and test them."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Sequence

from spin_agent.links import peers
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact
from spin_agent.shared.operations import peers as operations
from spin_agent.shared.rpc import Handlers, in_background
from spin_agent.system import nccl, network

_TRIAL = 10.0  # seconds for which a master port is held open to be tested


class PeerService:
    """There is one listener for each set that uses this node. All serve `for_peers`."""

    def __init__(self, node: str, for_peers: Handlers) -> None:
        self._node = node
        self._for_peers = for_peers
        self._lock = threading.Lock()
        self._open: dict[tuple[object, ...], peers.Listener] = {}

    def handlers(self) -> Handlers:
        return {**operations.listen.served_by(self.listen), **operations.probe.served_by(_probe)}

    def listen(self, pem: str, ports: Sequence[int] | None, loopback: bool, trial: bool = False) -> Contact:
        if trial:
            port = network.master_port(ports)
            listener = peers.Listener(self._node, peers.credentials(pem), {}, (port, port), loopback)
            in_background(_close_after_trial, listener)
            return listener.contact()
        key = (pem, tuple(ports or ()), loopback)
        with self._lock:
            if key not in self._open:
                self._open[key] = peers.Listener(self._node, peers.credentials(pem), self._for_peers, ports, loopback)
        return {**self._open[key].contact(), "nccl_address": None if loopback else nccl.default_address()}

    def listen_again(self, pem: str, ports: Sequence[int] | None, loopback: bool, port: int) -> Contact:
        """Listen on the port that an earlier agent had, if that is free, so that the peers find this one."""
        key, credentials = (pem, tuple(ports or ()), loopback), peers.credentials(pem)
        with self._lock, contextlib.suppress(AgentError):
            if key not in self._open:
                self._open[key] = peers.Listener(self._node, credentials, self._for_peers, (port, port), loopback)
        return self.listen(pem, ports, loopback)


def _probe(pem: str, contact: Contact, linger: float) -> operations.Probed:
    return {"reached": peers.probe(peers.credentials(pem), contact, linger)}


def _close_after_trial(listener: peers.Listener) -> None:
    time.sleep(_TRIAL)
    listener.close()
