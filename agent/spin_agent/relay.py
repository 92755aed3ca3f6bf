"""The agent's side of the peer network: it offers content by hash, and tests routes.

A peer can ask for the manifest and the chunks of a snapshot that a controller is spreading through this node. It can
name no path and no command.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator, Protocol, Sequence

from . import peers
from .channel import Handlers
from .protocol import Frame
from .refusal import Refusal
from .sync import manifest
from .sync.chunks import pack
from .sync.manifest import Manifest


class Offer(Protocol):
    @property
    def wanted(self) -> Manifest: ...

    def read(self, digests: Sequence[str]) -> tuple[list[bytes | None], bool]:
        """Return each chunk, or None if it is not here; and whether more may yet arrive."""


class Relay:
    def __init__(self, node: str) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._credentials: dict[str, peers.Credentials] = {}
        self._listeners: dict[tuple[object, ...], peers.Listener] = {}
        self._offers: dict[str, Offer] = {}

    def handlers(self) -> Handlers:
        return {"listen": self._listen, "probe": self._probe, "chunks": self._chunks}

    def credentials(self, pem: str) -> peers.Credentials:
        with self._lock:
            if pem not in self._credentials:
                self._credentials[pem] = peers.Credentials(pem)
            return self._credentials[pem]

    @contextlib.contextmanager
    def offering(self, token: str, offer: Offer) -> Iterator[None]:
        """`token` is random, and known only to the nodes that take part in the same transfer."""
        self._offers[token] = offer
        try:
            yield
        finally:
            if self._offers.get(token) is offer:
                del self._offers[token]

    def _listen(self, pem: str, ports: list[int] | None, loopback: bool) -> peers.Contact:
        credentials = self.credentials(pem)
        key = (pem, tuple(ports or ()), loopback)
        with self._lock:
            if key not in self._listeners:
                handlers: Handlers = {"manifest": self._manifest, "chunks": self._chunks}
                self._listeners[key] = peers.Listener(self._node, credentials, handlers, ports, loopback)
        return self._listeners[key].contact()

    def _probe(self, pem: str, contact: peers.Contact, patience: float) -> dict[str, Any]:
        return {"reached": peers.probe(self.credentials(pem), contact, patience)}

    def _manifest(self, token: str) -> Frame:
        return Frame({}, manifest.compress(self._offer(token).wanted))

    def _chunks(self, token: str, digests: list[str], deflate: bool) -> Frame:
        chunks, more = self._offer(token).read(digests)
        absent = [name for name, chunk in zip(digests, chunks) if chunk is None]
        return Frame({"more": more, "absent": absent}, pack([chunk for chunk in chunks if chunk], deflate))

    def _offer(self, token: str) -> Offer:
        if token not in self._offers:
            raise Refusal("that transfer is not going on here")
        return self._offers[token]
