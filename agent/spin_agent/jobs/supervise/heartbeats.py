"""Carrying statuses between supervisors. Each pair that talks has one TLS connection, and one selector serves them all.

- The listener sends its name first, so the caller notices an address that leads to the wrong node (docker0 has the same
  address on every node). The caller then sends its name. After that, both send statuses.
- Of two members, the later one in the job's list connects. The earlier one does so only if that takes too long.
- A newer status replaces an unsent one. An outage is not an error here: consensus.py decides when a member is lost.
- A peer that keeps refusing calls, at an address where it used to be, has no supervisor any more. That is reported.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import selectors
import socket
import ssl
import time
from typing import Callable, Sequence

from spin_agent.jobs.supervise import shapes
from spin_agent.jobs.supervise.status import Status, abridged
from spin_agent.jobs.troubles import Troubles
from spin_agent.links.peers import Credentials
from spin_agent.shared.descriptors import allow_descriptors
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Decoder, Frame, encode
from spin_agent.shared.jobs import Contact
from spin_agent.system import network

_TIMEOUT = 3.0  # after an outage, a new connection is quicker than TCP's backed-off retransmission
_HANDSHAKE_TIMEOUT = 60.0  # giving up on a busy coordinator only adds to its work; keepalives find a dead one
_HANDSHAKE_SLICE = 0.1  # seconds spent on handshakes before the connected members are served again
_WAIT_FOR_CALL = 2.0
_REFUSED_FOR = _TIMEOUT + 1  # by then a peer behind a firewall that rejects our calls would have called us
_BUSY = 32  # with this many handshakes under way, a member that has not called is probably in the queue
_SWEEP_INTERVAL = 0.25
_MOST_STRANGERS = 256  # connections that have not named themselves yet, beyond one for each member
_OTHER_DESCRIPTORS = 24  # a supervisor's own files, pipes and sockets


def raise_descriptor_limit(members: int) -> dict[str, list[int]]:
    """Allow two connections per member, since a new one can overlap the old one. Return the previous limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < members + _OTHER_DESCRIPTORS:
        raise AgentError(
            f"supervising {members} nodes takes {members + _OTHER_DESCRIPTORS} open files, and the limit is {hard}",
            "Raise the hard limit (`ulimit -Hn`), then run `spinctl disconnect`.",
        )
    allow_descriptors(2 * members + _MOST_STRANGERS + _OTHER_DESCRIPTORS)
    return {"RLIMIT_NOFILE": [soft, hard]}


class _Peer:
    def __init__(self, name: str, calls_us: bool) -> None:
        self.name = name
        self.calls_us = calls_us
        self.connection: _Connection | None = None
        self.calls: dict[str, _Connection] = {}  # under way, by address
        self.call_at = 0.0
        self.status: Status | None = None  # the latest status to send to this peer
        self.stale_at = 0.0
        self.address: str | None = None  # where it last was
        self.refusing_since: float | None = None


class _Connection:
    def __init__(self, sock: socket.socket, peer: _Peer | None) -> None:
        """`peer` is the peer that we are calling, or None for an incoming call, whose caller is not yet known."""
        self.socket, self.descriptor, self.peer = sock, sock.fileno(), peer
        self.is_ours = peer is not None
        self.is_secure = self.is_closed = False
        self.events = selectors.EVENT_WRITE
        self.decoder = Decoder()
        self.unwritten = b""


class Heartbeats:
    """A supervisor's connections to its peers. One thread owns them; other threads may only call `wake`."""

    def __init__(
        self,
        credentials: Credentials,
        job: str,
        me: str,
        members: Sequence[str],
        ports: Sequence[int] | None,
        loopback: bool,
        troubles: Troubles,
        port: int | None = None,
    ) -> None:
        """`port` is where the peers knew this member before. If it is taken, only this member can make the calls."""
        self._credentials, self._troubles = credentials, troubles
        self._job, self._members = job, frozenset(members)
        self._later = frozenset(members[members.index(me) + 1 :])
        try:
            self._listener = network.listen((port, port) if port else ports, loopback)
        except AgentError:
            self._listener = network.listen(ports, loopback)
        self._listener.setblocking(False)
        addresses = [network.LOOPBACK] if loopback else network.candidates()
        self.contact = Contact(name=f"{job}/{me}", addresses=addresses, port=self._listener.getsockname()[1])
        self.contacts: dict[str, Contact] = {}  # a member that is missing here can still call us
        # Takes over a connection whose first frame is a request, not a name. It must not block.
        self.on_call: Callable[[socket.socket, Frame], object] = lambda sock, request: sock.close()
        self._peers: dict[str, _Peer] = {}
        self._unsent: set[_Peer] = set()
        self._deadlines: dict[_Connection, float] = {}  # for connections with an unidentified peer, oldest first
        self._received: list[Status] = []
        self._refusals: set[str] = set()
        self._sweep_at = 0.0
        self._leaving = False
        self._is_accepting = True
        self._alarm, self._ring = os.pipe()
        os.set_blocking(self._ring, False)
        self._selector = selectors.DefaultSelector()  # each key's data is a connection, or a function to call
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._alarm, selectors.EVENT_READ, lambda: os.read(self._alarm, 4096))

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._ring, b".")

    def post(self, member: str, status: Status) -> None:
        peer, now = self._peer(member), time.monotonic()
        peer.status, peer.stale_at = status, now + _TIMEOUT
        if peer not in self._unsent:
            self._unsent.add(peer)
            peer.call_at = now + (_WAIT_FOR_CALL if peer.calls_us else 0)
        if peer.connection:
            self._serve(peer.connection, read=False)
        else:
            self._call_if_due(peer, now)

    def wait(self, timeout: float) -> list[Status]:
        """Serve the connections until anything happens, and return the statuses that came."""
        is_busy = self._unsent or self._deadlines or not self._is_accepting
        opening = []
        for key, _ in self._selector.select(min(timeout, _SWEEP_INTERVAL) if is_busy else timeout):
            if key.data in self._deadlines:
                opening.append(key.data)
            elif isinstance(key.data, _Connection):
                self._serve(key.data)
            else:
                key.data()
        until = time.monotonic() + _HANDSHAKE_SLICE
        for connection in sorted(opening, key=lambda one: self._deadlines.get(one, 0)):  # finish the oldest first
            if time.monotonic() < until:
                self._serve(connection)
        if (now := time.monotonic()) >= self._sweep_at:
            self._sweep_at = now + _SWEEP_INTERVAL
            self._sweep(now)
        received, self._received = self._received, []
        return received

    def refusals(self) -> set[str]:
        """The members whose supervisors were found to be gone since the last call."""
        refusals, self._refusals = self._refusals, set()
        return refusals

    def leave(self, timeout: float) -> None:
        """Send what is left, and wait for each peer to hang up, which shows that it has read everything."""
        deadline, self._leaving = time.monotonic() + timeout, True
        for peer in self._peers.values():
            peer.call_at = 0.0
            if peer.connection:
                self._serve(peer.connection, read=False)
            elif peer in self._unsent:
                self._call_if_due(peer, time.monotonic())
        for peer in list(self._peers.values()):
            while (peer.connection or peer.calls) and (left := deadline - time.monotonic()) > 0:
                self.wait(left)

    def _peer(self, member: str) -> _Peer:
        if member not in self._peers:
            self._peers[member] = _Peer(member, calls_us=member in self._later)
        return self._peers[member]

    def _sweep(self, now: float) -> None:
        for connection in [one for one, deadline in self._deadlines.items() if now > deadline]:
            self._drop(connection)
        self._unsent = {peer for peer in self._unsent if now < peer.stale_at}  # stop calling dead nodes
        for peer in self._unsent:
            self._call_if_due(peer, now)
        if not self._is_accepting:
            self._is_accepting = True
            self._selector.register(self._listener, selectors.EVENT_READ, self._accept)

    # Making connections.

    def _call_if_due(self, peer: _Peer, now: float) -> None:
        contact = self.contacts.get(peer.name)
        if contact is None or peer.connection or now < peer.call_at:
            return
        if peer.calls_us and len(self._deadlines) >= _BUSY:
            return
        peer.call_at = now + _SWEEP_INTERVAL
        for address in [address for address in contact["addresses"] if address not in peer.calls]:
            with contextlib.suppress(OSError):
                sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
                peer.calls[address] = self._add(sock, peer)
                # The handshake finds out if this fails later.
                self._note_refusal(peer.calls[address], sock.connect_ex((address, contact["port"])))

    def _note_refusal(self, call: _Connection, error: int) -> None:
        peer, now = call.peer, time.monotonic()
        if error == errno.ECONNREFUSED and peer and peer.address and peer.calls.get(peer.address) is call:
            peer.refusing_since = peer.refusing_since or now
            if now - peer.refusing_since >= _REFUSED_FOR:
                self._refusals.add(peer.name)

    def _accept(self) -> None:
        try:
            while True:
                self._add(self._listener.accept()[0], None)
                if len(self._deadlines) > len(self._members) + _MOST_STRANGERS:
                    self._drop(next(iter(self._deadlines)))  # silent clients must not crowd out real peers
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # out of descriptors; pause accepting, or the selector would spin
            self._troubles.add("another node's call could not be answered", error)
            self._is_accepting = False
            self._selector.unregister(self._listener)

    def _add(self, sock: socket.socket, peer: _Peer | None) -> _Connection:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then gives up on data, or a keepalive, that is not acknowledged
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * _TIMEOUT))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(_TIMEOUT))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection = _Connection(sock, peer)
        self._selector.register(connection.descriptor, connection.events, connection)
        self._deadlines[connection] = time.monotonic() + (_TIMEOUT if peer else _HANDSHAKE_TIMEOUT)
        return connection

    def _identify(self, connection: _Connection, name: object) -> None:
        job, _, member = str(name).partition("/")
        if job != self._job or member not in self._members or (connection.peer and connection.peer.name != member):
            raise ConnectionError("this is not the peer that was meant")
        peer = self._peer(member)
        peer.address, peer.refusing_since = connection.socket.getpeername()[0].replace("::ffff:", ""), None
        self._refusals.discard(member)
        # When two members have called each other, both keep the call of the later one.
        if peer.connection and connection.is_ours == peer.calls_us != peer.connection.is_ours:
            raise ConnectionError("there is a connection already")
        if peer.connection:
            self._drop(peer.connection)
        if connection.is_ours or peer.calls_us:
            for call in [call for call in peer.calls.values() if call is not connection]:
                self._drop(call)
        del self._deadlines[connection]
        if connection.is_ours:
            peer.calls.clear()
            connection.unwritten = encode(Frame({"name": self.contact["name"]}))
        connection.peer, peer.connection = peer, connection
        self._unsent.add(peer)  # the latest status may have been lost with an earlier connection

    def _drop(self, connection: _Connection) -> None:
        self._forget(connection)
        connection.socket.close()

    def _forget(self, connection: _Connection) -> None:
        connection.is_closed = True
        self._selector.unregister(connection.descriptor)
        self._deadlines.pop(connection, None)
        if peer := connection.peer:
            peer.calls = {address: call for address, call in peer.calls.items() if call is not connection}
            if peer.connection is connection:
                peer.connection = None

    # Using connections.

    def _serve(self, connection: _Connection, read: bool = True) -> None:
        """Do as much handshaking, reading and writing as is possible without blocking."""
        if connection.is_closed:
            return
        events = selectors.EVENT_READ
        try:
            if not connection.is_secure:
                self._shake_hands(connection)
            if read:
                self._read(connection)
            if connection.is_closed:
                return
            self._write(connection)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLWantWriteError:
            events |= selectors.EVENT_WRITE
        except Exception as error:
            if not isinstance(error, OSError):
                self._troubles.add("a message to or from another node was lost", error)
            if read:  # otherwise keep it, so that the next select reads the peer's last messages first
                self._drop(connection)
            return
        if events != connection.events:
            connection.events = events
            self._selector.modify(connection.descriptor, events, connection)

    def _shake_hands(self, connection: _Connection) -> None:
        if not isinstance(connection.socket, ssl.SSLSocket):
            self._note_refusal(connection, connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
            context = self._credentials.client if connection.is_ours else self._credentials.server
            connection.socket = context.wrap_socket(
                connection.socket, server_side=not connection.is_ours, do_handshake_on_connect=False
            )
            if connection.is_ours:
                self._deadlines[connection] = time.monotonic() + _HANDSHAKE_TIMEOUT
        connection.socket.do_handshake()
        connection.is_secure = True
        if not connection.is_ours:
            connection.unwritten = encode(Frame({"name": self.contact["name"]}))

    def _read(self, connection: _Connection) -> None:
        with contextlib.suppress(ssl.SSLWantReadError):
            while data := connection.socket.recv(1 << 14):
                connection.decoder.feed(data)
                while frame := connection.decoder.next_frame():
                    if connection in self._deadlines and not connection.is_ours and "op" in frame.header:
                        self._forget(connection)
                        self.on_call(connection.socket, frame)
                        return
                    if connection in self._deadlines:
                        self._identify(connection, frame.header.get("name"))
                    else:
                        with self._troubles.noting("a message was ignored"):
                            self._received.append(shapes.status(frame.header))
            raise ConnectionResetError("the peer hung up")

    def _write(self, connection: _Connection) -> None:
        peer = None if connection in self._deadlines else connection.peer
        while connection.unwritten or (peer and peer in self._unsent):
            if connection.unwritten:
                connection.unwritten = connection.unwritten[connection.socket.send(connection.unwritten) :]
            elif peer:
                self._unsent.remove(peer)
                if peer.status and time.monotonic() < peer.stale_at:  # a late status would look like a sign of life
                    connection.unwritten = encode(Frame(abridged(peer.status)))
        if peer and self._leaving:
            socket.socket.shutdown(connection.socket, socket.SHUT_WR)  # SSLSocket.shutdown would stop reading too
