"""What the transport's pipe runs: start the agent unless it is up, then copy bytes to and from its socket."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from typing import Callable

from .channel import Channel, in_background, listen_privately, write_all
from .places import AGENT_ROOT, Places


def connect(places: Places) -> socket.socket:
    path = places.socket(AGENT_ROOT)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return Channel.to_path(path, None).socket
        except (FileNotFoundError, ConnectionRefusedError):
            _start_agent(places, path, lock.fileno())
            return Channel.to_path(path, None).socket


def _start_agent(places: Places, path: str, lock: int) -> None:
    from .daemon import Agent  # here, so that a bridge to a running agent starts quickly

    os.makedirs(places.folder, 0o700, exist_ok=True)
    with open(os.path.join(places.folder, "agent.log"), "ab") as log, listen_privately(path) as listener:
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if os.fork():
                return
            os.close(lock)
            os.chdir("/")
            nothing = os.open(os.devnull, os.O_RDWR)
            for source, target in ((nothing, 0), (nothing, 1), (log.fileno(), 2)):
                os.dup2(source, target)
            Agent(places, path).serve(listener)
        finally:
            os._exit(0)


def pump(agent: socket.socket) -> None:
    def upstream() -> None:
        _copy(lambda size: os.read(0, size), agent.sendall)
        with contextlib.suppress(OSError):
            agent.shutdown(socket.SHUT_RDWR)

    in_background(upstream)
    _copy(agent.recv, lambda data: write_all(1, data))


def _copy(read: Callable[[int], bytes], write: Callable[[bytes], None]) -> None:
    with contextlib.suppress(OSError):
        while data := read(1 << 18):
            write(data)
