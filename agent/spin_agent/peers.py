"""Mutually authenticated TLS between nodes.

The nodes of a set share one self-signed certificate, which is both their identity and their only trusted root. The
listener names itself in its first frame, so an address that leads to the wrong node (every docker0) is found out.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import socket
import ssl
import threading
import time
from typing import Sequence, TypedDict

from . import network, records
from .channel import Channel, Handlers, in_background, serve_in_order
from .places import runtime_dir
from .protocol import Frame

CONNECT_TIMEOUT = 3.0
_HANDSHAKE_TIMEOUT = 10.0
_MAX_STRANGERS = 256


class Contact(TypedDict):
    """How to reach one listener."""

    name: str
    addresses: list[str]
    port: int


class Credentials:
    def __init__(self, pem: str) -> None:
        path = os.path.join(runtime_dir(), f"key-{os.urandom(8).hex()}")
        records.write_atomically(path, pem.encode(), durable=False)  # ssl loads keys only from files
        try:
            self.server = _context(ssl.PROTOCOL_TLS_SERVER, path)
            self.client = _context(ssl.PROTOCOL_TLS_CLIENT, path)
        finally:
            os.unlink(path)
        self.server.num_tickets = 0  # no session is ever resumed


@functools.lru_cache(maxsize=None)
def credentials(pem: str) -> Credentials:
    return Credentials(pem)


class Listener:
    def __init__(
        self, name: str, credentials: Credentials, handlers: Handlers, ports: Sequence[int] | None, loopback: bool
    ) -> None:
        self._name = name
        self._credentials = credentials
        self._handlers = handlers
        self._socket = network.listen(ports, loopback)
        self._strangers: dict[ssl.SSLSocket, None] = {}  # in the handshake, oldest first
        self._lock = threading.Lock()
        self._loopback = loopback
        in_background(self._accept)

    def contact(self) -> Contact:
        addresses = [network.LOOPBACK] if self._loopback else network.candidates()
        return Contact(name=self._name, addresses=addresses, port=self._socket.getsockname()[1])

    def _accept(self) -> None:
        while True:
            try:
                plain, _ = self._socket.accept()
                _tune(plain, _HANDSHAKE_TIMEOUT)
                secure = self._credentials.server.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            except OSError:
                time.sleep(0.01)  # out of descriptors, or the caller hung up
                continue
            with self._lock:
                self._strangers[secure] = None
                if len(self._strangers) > _MAX_STRANGERS:  # silent clients must not crowd out real peers
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    with contextlib.suppress(OSError):
                        socket.socket.shutdown(oldest, socket.SHUT_RDWR)
            in_background(self._serve, secure)

    def _serve(self, secure: ssl.SSLSocket) -> None:
        with secure, contextlib.suppress(OSError):
            try:
                secure.do_handshake()
            finally:
                with self._lock:
                    self._strangers.pop(secure, None)
            secure.settimeout(120)
            channel = Channel(secure)
            channel.send(Frame({"name": self._name}))
            serve_in_order(channel, self._handlers)


class Listeners:
    """One service's listeners: one for each set that uses this node, opened when it first asks."""

    def __init__(self, name: str, handlers: Handlers) -> None:
        self._name = name
        self._handlers = handlers
        self._lock = threading.Lock()
        self._open: dict[tuple[object, ...], Listener] = {}

    def contact(self, pem: str, ports: Sequence[int] | None, loopback: bool) -> Contact:
        key = (pem, tuple(ports or ()), loopback)
        with self._lock:
            if key not in self._open:
                self._open[key] = Listener(self._name, credentials(pem), self._handlers, ports, loopback)
        return self._open[key].contact()


def dial(credentials: Credentials, contact: Contact, timeout: float) -> Channel:
    """Connect by whichever address answers first."""
    answers = _race(credentials, contact)
    for left in reversed(range(len(contact["addresses"]))):
        _, channel = answers.get()
        if channel:
            in_background(_hang_up, answers, left)
            channel.socket.settimeout(timeout)
            return channel
    raise ConnectionError(f"{contact['name']} does not answer on port {contact['port']}")


def probe(credentials: Credentials, contact: Contact, patience: float) -> list[str]:
    """Return the addresses that lead to the contact. After the first, the others get `patience` more seconds."""
    answers = _race(credentials, contact)
    left = len(contact["addresses"])
    reached: list[str] = []
    with contextlib.suppress(queue.Empty):
        while left:
            address, channel = answers.get(timeout=patience if reached else None)
            left -= 1
            if channel:
                channel.close()
                reached.append(address)
    in_background(_hang_up, answers, left)
    return reached


def _race(credentials: Credentials, contact: Contact) -> queue.SimpleQueue[tuple[str, Channel | None]]:
    answers: queue.SimpleQueue[tuple[str, Channel | None]] = queue.SimpleQueue()
    for address in contact["addresses"]:
        in_background(lambda address: answers.put((address, _connect(credentials, contact, address))), address)
    return answers


def _hang_up(answers: queue.SimpleQueue[tuple[str, Channel | None]], count: int) -> None:
    for _ in range(count):
        if channel := answers.get()[1]:
            channel.close()


def _connect(credentials: Credentials, contact: Contact, address: str) -> Channel | None:
    with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
        # Bytes, because a str would load the idna codec.
        plain = on_failure.enter_context(socket.create_connection((address.encode(), contact["port"]), CONNECT_TIMEOUT))  # type: ignore[arg-type]
        _tune(plain, _HANDSHAKE_TIMEOUT)
        channel = Channel(on_failure.enter_context(credentials.client.wrap_socket(plain)))
        if channel.receive().header.get("name") == contact["name"]:
            on_failure.pop_all()
            return channel
    return None


def _tune(sock: socket.socket, timeout: float) -> None:
    sock.settimeout(timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _context(protocol: int, pem_path: str) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(pem_path)
    context.load_verify_locations(pem_path)
    return context
