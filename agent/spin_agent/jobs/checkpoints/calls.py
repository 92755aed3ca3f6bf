"""Calls between the supervisors of one job. They arrive on the heartbeats' port, which hands them over.

Most requests can take minutes, so they run as *tasks*: the caller asks again every few seconds. It thus notices a dead
node, and can give up. A task that nobody asks about is cancelled.

A request for chunks is answered without frames, since copying them through frames would halve the speed:

    reply = (size (4 bytes), chunk) for each that the member has, then a size of 0
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import socket
import struct
import threading
import time
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, TypeVar

from spin_agent.links import peers
from spin_agent.shared import rpc
from spin_agent.shared.errors import AgentError
from spin_agent.shared.frames import Frame
from spin_agent.shared.jobs import Contact
from spin_agent.shared.manifest import CHUNK_SIZE

UNREACHABLE, CANCELLED = "unreachable", "cancelled"
_POLL = 1.0
_ABANDONED = 30.0
_STALL = 20.0  # seconds in which a connection carries nothing
_FRESH = 3.0  # an older connection may lead to a node that has died since, which only dialling finds out quickly
_SIZE = struct.Struct(">I")

Check = Callable[[], object]  # called now and then during long work, which it ends by raising
Reply = Dict[str, Any]
Item = TypeVar("Item")


def cancelled() -> AgentError:
    return AgentError("it was cancelled", code=CANCELLED)


class _Task:
    def __init__(self) -> None:
        self.asked_at = time.monotonic()
        self.done = threading.Event()
        self.result: Reply = {}
        self.error: Exception | None = None

    def run(self, work: Callable[[Check], Reply | None]) -> None:
        try:
            self.result = work(self.check) or {}
        except Exception as error:
            self.error = error
        self.done.set()

    def check(self) -> None:
        if time.monotonic() > self.asked_at + _ABANDONED:
            raise cancelled()


class Calls:
    def __init__(self, me: str) -> None:
        self.me = me
        self.credentials: peers.Credentials | None = None
        self.contacts: Callable[[], Mapping[str, Contact]] = dict
        self.quick: dict[str, Callable[..., Any]] = {"task": self._serve_task}
        self.slow: dict[str, Callable[..., Reply | None]] = {}  # each also takes `check`
        self.read_chunks: Callable[..., Iterable[bytes]] = lambda names, as_relay: ()
        self._told: dict[str, Contact] = {}  # a member that never coordinates knows only those that might
        self._idle: dict[str, list[tuple[float, rpc.Channel]]] = {}
        self._tasks: dict[str, _Task] = {}

    def learn(self, contacts: Mapping[str, Contact]) -> None:
        self._told.update(contacts)

    def contacts_of(self, members: Iterable[str]) -> dict[str, Contact]:
        known = self.contacts()
        return {member: known[member] for member in members if member in known}

    def ask(self, member: str, op: str, **args: Any) -> Reply:
        """Make a quick call. An error's cause starts with the member's name."""
        try:
            if member == self.me:  # through JSON, so that a handler sees the same types from every caller
                request = rpc.request(0, op, json.loads(json.dumps(args)))
                return dict(json.loads(json.dumps(rpc.result_of(rpc.answer(self.quick, request)).header)))
            with self._connection(member) as channel:
                return channel.call(op, **args).header
        except OSError:
            raise self._unreachable(member) from None
        except AgentError as error:
            raise AgentError(f"{member}: {error.cause}", error.next_step, error.code) from None

    def chunks(self, member: str, names: list[str], as_relay: bool) -> Iterator[memoryview]:
        """Yield those that another member has. Each is overwritten by the next."""
        buffer = memoryview(bytearray(CHUNK_SIZE))
        try:
            with self._connection(member) as channel:
                channel.send(rpc.request(0, "chunks", {"names": names, "as_relay": as_relay}))
                while size := _SIZE.unpack(_fill(channel.socket, buffer[: _SIZE.size]))[0]:
                    if size > CHUNK_SIZE:
                        raise ConnectionError
                    yield _fill(channel.socket, buffer[:size])
        except OSError:
            raise self._unreachable(member) from None

    def _unreachable(self, member: str) -> AgentError:
        self._told.pop(member, None)
        return AgentError(f"{member} does not answer {self.me}", code=UNREACHABLE)

    @contextlib.contextmanager
    def _connection(self, member: str) -> Iterator[rpc.Channel]:
        idle = self._idle.setdefault(member, [])
        channel: rpc.Channel | None = None
        with contextlib.suppress(IndexError):
            while channel is None:
                used_at, channel = idle.pop()
                if time.monotonic() > used_at + _FRESH:
                    channel.close()
                    channel = None
        if channel is None:
            contact = self._told.get(member) or self.contacts().get(member)
            if contact is None or self.credentials is None:
                raise ConnectionError
            channel = peers.dial(self.credentials, contact, _STALL)
        try:
            yield channel
        except BaseException:
            channel.close()
            raise
        idle.append((time.monotonic(), channel))

    def run(self, member: str, name: str, check: Check, **args: Any) -> Reply:
        """Run a task on a member, and wait for its result."""
        task = os.urandom(8).hex()
        check()
        reply = self.ask(member, "task", task=task, name=name, arguments=args)
        while "result" not in reply:
            check()
            reply = self.ask(member, "task", task=task, name=name, arguments=None)
        return dict(reply["result"])

    def run_each(
        self, members: Iterable[str], name: str, check: Check, arguments: Callable[[str], Mapping[str, Any]]
    ) -> tuple[dict[str, Reply], dict[str, AgentError]]:
        """Run a task on several members at once. Return the results and the errors, in the order of the members."""
        members = list(members)
        results: dict[str, Reply | AgentError] = {}

        def run(member: str) -> None:
            try:
                results[member] = self.run(member, name, check, **arguments(member))
            except AgentError as error:
                results[member] = error

        in_parallel(members, run, threads=len(members))
        check()
        ordered = [(member, results[member]) for member in members]
        return (
            {member: result for member, result in ordered if not isinstance(result, AgentError)},
            {member: result for member, result in ordered if isinstance(result, AgentError)},
        )

    def serve(self, sock: socket.socket, request: Frame) -> None:
        with contextlib.closing(rpc.Channel(sock)) as channel, contextlib.suppress(OSError):
            sock.settimeout(_ABANDONED)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # the heartbeats' limit is too short for a full link
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * _ABANDONED))
            while True:
                if request.header.get("op") == "chunks":
                    for data in itertools.chain(self.read_chunks(**request.header["args"]), [b""]):
                        _send(sock, _SIZE.pack(len(data)))
                        _send(sock, data)
                else:
                    channel.send(rpc.answer(self.quick, request))
                request = channel.receive()

    def _serve_task(self, task: str, name: str, arguments: Mapping[str, Any] | None) -> Reply:
        if task not in self._tasks:
            if arguments is None:
                raise AgentError("its supervisor has restarted", code=UNREACHABLE)
            for other, old in list(self._tasks.items()):
                if old.done.is_set() and time.monotonic() > old.asked_at + _ABANDONED:
                    self._tasks.pop(other, None)
            self._tasks[task] = _Task()
            rpc.in_background(self._tasks[task].run, functools.partial(self.slow[name], **arguments))
        found = self._tasks[task]
        found.asked_at = time.monotonic()
        if not found.done.wait(_POLL):
            return {}
        self._tasks.pop(task, None)
        if found.error:
            raise found.error
        return {"result": found.result}


def _send(sock: socket.socket, data: bytes) -> None:
    """Not `sendall`, with which the timeout would bound the whole of it."""
    rest = memoryview(data)
    while rest:
        rest = rest[sock.send(rest) :]


def _fill(sock: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := sock.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return buffer


def in_parallel(items: Iterable[Item], work: Callable[[Item], object], threads: int) -> None:
    """Work through the items on this thread and some more. After an error no more are begun, and it is raised."""
    left = list(items)[::-1]
    errors: list[Exception] = []

    def drain() -> None:
        while not errors:
            try:
                item = left.pop()
            except IndexError:
                return
            try:
                work(item)
            except Exception as error:
                errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # the job has used up the node's threads
        for _ in range(min(threads, len(left)) - 1):
            helpers.append(rpc.in_background(drain))
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
