"""The registry of an attempt's ranks on this node, and the messages that worker/hook.py sends from them."""

from __future__ import annotations

import array
import contextlib
import marshal
import os
import shutil
import socket
import threading
import time
from typing import Any, Callable, Mapping, NamedTuple

from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.rpc import in_background, listen_privately
from spin_agent.system import terminal
from spin_agent.worker import link

_UNHEARD = "its workers could not be heard"
_MOST_DESCRIPTORS = 8  # in one message
_REMEMBERED = 1000  # workers that are gone; a shell loop may start Pythons without end


def folder_beside(path: str) -> str:
    """The workers' private folder, given the supervisor's socket or its stacks file."""
    return f"{os.path.splitext(path)[0]}.w"


class Worker:
    """A process that has registered. It registers again when it makes a process group, perhaps with another rank."""

    rank: int
    local_rank: int | None
    world_size: int | None
    source: str  # how the rank is known: "launcher", "group" or "alone"
    has_group: bool
    is_launcher: bool  # a known one such as torchrun, or a process whose rank has turned out to be another's

    def __init__(self, pid: int, folder: str) -> None:
        self.pid = pid
        self.registered_at = time.monotonic()
        self.gone_at: float | None = None
        self._folder = folder

    def private_path(self, name: str) -> str:
        return f"{self._folder}/{self.pid}.{name}"


class Message(NamedTuple):
    fields: dict[str, Any]
    descriptors: list[int]  # the handler closes them
    at: float


Handler = Callable[[Worker, Message], object]


class _Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.worker: Worker | None = None
        self._data = bytearray()
        self._descriptors = array.array("i")

    def receive(self) -> tuple[str, Message]:
        """Raise BlockingIOError until a message is whole. Never read beyond it, so that descriptors stay with it."""
        while missing := self._size() - len(self._data):
            data, ancillary, _, _ = self.sock.recvmsg(missing, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))
            for _, _, numbers in ancillary:
                self._descriptors.frombytes(numbers)
            if not data:
                raise EOFError
            self._data += data
        kind, fields = marshal.loads(self._data[link.LENGTH_SIZE :])
        descriptors = self._descriptors.tolist()
        del self._data[:], self._descriptors[:]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return kind, Message(fields, descriptors, time.monotonic())

    def close(self) -> None:
        self.sock.close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _size(self) -> int:
        if len(self._data) < link.LENGTH_SIZE:
            return link.LENGTH_SIZE
        return link.LENGTH_SIZE + min(int.from_bytes(self._data[: link.LENGTH_SIZE], "big"), link.LONGEST)


class Workers:
    """Handlers run one at a time, and must be quick. The kinds "register" and "gone" are built in."""

    def __init__(self, troubles: Troubles) -> None:
        self.folder = ""  # private, and removed with the attempt
        self._troubles = troubles
        self._handlers: dict[str, list[Handler]] = {}
        self._workers: list[Worker] = []
        self._connections: dict[int, _Connection] = {}
        self._listener: socket.socket | None = None
        self._lock = threading.RLock()
        self._cleanup = contextlib.ExitStack()

    def on(self, kind: str, handler: Handler) -> None:
        self._handlers.setdefault(kind, []).append(handler)

    def all(self) -> list[Worker]:
        return list(self._workers)

    def ranks(self) -> list[Worker]:
        """The live worker of each rank. Of several, one with a process group comes first, and then the oldest."""
        live = [worker for worker in self.all() if worker.gone_at is None and not worker.is_launcher]
        chosen: dict[int, Worker] = {}
        for worker in sorted(live, key=lambda worker: (worker.rank, not worker.has_group)):
            chosen.setdefault(worker.rank, worker)
        return list(chosen.values())

    def listen(self, env: Mapping[str, str]) -> None:
        """Serve the workers of a command that is given `env`. If that fails, the command still runs."""
        if link.FOLDER not in env:
            return
        self.folder = env[link.FOLDER]
        with self._troubles.noting(_UNHEARD), contextlib.ExitStack() as stack:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            listener = stack.enter_context(listen_privately(f"{self.folder}/{link.SOCKET}"))
            listener.setblocking(False)
            alarm, self._ring = map(stack.enter_context, socket.socketpair())
            with self._lock:
                stack.callback(self._stop, in_background(self._serve, listener, alarm))
                self._listener = listener
            self._cleanup = stack.pop_all()

    def catch_up(self, timeout: float = -1) -> None:
        """Handle all that the workers have sent so far, unless a handler is busy for longer than `timeout`."""
        if not self._lock.acquire(timeout=timeout):
            return
        try:
            with self._troubles.noting(_UNHEARD):
                if self._listener:
                    before = list(self._connections.values())
                    self._read_all(self._listener)
                    if before != list(self._connections.values()):
                        self._wake()
        finally:
            self._lock.release()

    def close(self) -> None:
        self.catch_up()
        self._cleanup.close()

    def _stop(self, thread: threading.Thread) -> None:
        with self._lock:
            self._listener = None
            self._wake()
        thread.join()
        for connection in list(self._connections.values()):
            self._drop(connection)

    def _wake(self) -> None:
        """Make the thread look again at which connections there are."""
        with contextlib.suppress(BlockingIOError):
            self._ring.send(b".", socket.MSG_DONTWAIT)

    def _serve(self, listener: socket.socket, alarm: socket.socket) -> None:
        while True:
            try:
                with self._lock:
                    if self._listener is None:
                        return
                    watched = [alarm.fileno(), listener.fileno(), *self._connections]
                if alarm.fileno() in terminal.readable(watched, None):
                    alarm.recv(4096)
                with self._lock:
                    self._read_all(listener)
            except OSError as error:  # out of descriptors or memory, which may pass
                self._troubles.add(_UNHEARD, error)
                time.sleep(0.1)

    def _read_all(self, listener: socket.socket) -> None:
        try:
            while terminal.is_readable(listener.fileno(), 0):
                sock, _ = listener.accept()
                self._connections[sock.fileno()] = _Connection(sock)
        finally:
            for descriptor in terminal.readable(list(self._connections), 0):
                self._read(self._connections[descriptor])

    def _read(self, connection: _Connection) -> None:
        try:
            while True:
                kind, message = connection.receive()
                if kind == "register":
                    connection.worker = self._register(connection.worker, **message.fields)
                self._dispatch(kind, connection.worker, message)
        except BlockingIOError:
            pass
        except (EOFError, OSError, ValueError, TypeError):
            self._drop(connection)

    def _register(
        self,
        known: Worker | None,
        *,
        pid: int,
        rank: int,
        local_rank: int | None,
        world_size: int | None,
        source: str,
        has_group: bool,
        is_launcher: bool,
        above: int | None,
    ) -> Worker:
        worker = known or Worker(pid, self.folder)
        worker.rank, worker.local_rank, worker.world_size = rank, local_rank, world_size
        worker.source, worker.has_group, worker.is_launcher = source, has_group, is_launcher
        for other in self._workers:
            is_replaced = other.pid == above or (has_group and other.rank == rank)
            if is_replaced and not is_launcher and other.gone_at is None and not other.has_group:
                other.is_launcher = True
        if known is None:
            forgotten = set([other for other in self._workers if other.gone_at is not None][:-_REMEMBERED])
            self._workers = [*(other for other in self._workers if other not in forgotten), worker]
        return worker

    def _drop(self, connection: _Connection) -> None:
        del self._connections[connection.sock.fileno()]
        connection.close()
        if worker := connection.worker:
            worker.gone_at = time.monotonic()
            self._dispatch("gone", worker, Message({}, [], worker.gone_at))

    def _dispatch(self, kind: str, worker: Worker | None, message: Message) -> None:
        if worker and kind in self._handlers:
            for handler in self._handlers[kind]:
                with self._troubles.noting(f"a worker's message ({kind}) could not be handled"):
                    handler(worker, message)
        else:
            for descriptor in message.descriptors:
                os.close(descriptor)
