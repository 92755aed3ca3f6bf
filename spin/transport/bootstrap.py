"""How the agent installs itself over a byte pipe.

1. The node's shell runs a first stage, so plain that every shell passes it through. It executes one line of input.
2. That line is installer.py. It answers behind a random marker, so what the shell's start-up files print is skipped.
3. If this version is not there, it asks for the archive and unpacks it under its hash (a zip caches no bytecode).
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import shlex
import socket
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import spin_agent
from spin.errors import Unreachable
from spin.transport.link import Link
from spin_agent.channel import Channel

FIRST_STAGE = ["-I", "-S", "-X", "utf8", "-c", "import sys;exec(sys.stdin.buffer.readline())"]
TIMEOUT = 60.0
_NOISE_LIMIT = 1 << 20
_archiving = threading.Lock()


class Pipe(Protocol):
    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


def shell_command(python: str) -> str:
    program = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    return f"{program} {shlex.join(FIRST_STAGE)}"


@functools.cache
def agent_version() -> str:
    return hashlib.sha256(b"\0".join(b"%s\0%s" % (name.encode(), data) for name, data in _sources())).hexdigest()[:16]


def greet(node: str, pipe: socket.socket, home: str = "", state: str = "") -> Link:
    """Turn a pipe to the first stage into a link. Raises OSError if the pipe closes, and the transport knows why."""
    install(node, pipe, home, state)
    return Link(node, Channel(pipe))


def install(node: str, pipe: Pipe, home: str = "", state: str = "", far_end: Mapping[str, Any] | None = None) -> None:
    """Leave the pipe leading to the agent; or, given the arguments of a `far_end`, to a trunk."""
    marker = f"spin-{os.urandom(8).hex()}"
    with _archiving:
        archive = _archive()
    sizes = len(archive), sum(len(data) for _, data in _sources())
    call = f"install_and_bridge(*{(marker, agent_version(), *sizes, node, home, state, far_end)!a})"
    program = f"{Path(__file__).with_name('installer.py').read_text()}\n{call}"
    try:
        pipe.sendall(f"exec({program!a})\n".encode())
        answer, *details = _next_answer(pipe, marker)
        if answer == "send":
            pipe.sendall(archive)
            answer, *details = _next_answer(pipe, marker)
        if answer != "ready":
            raise Unreachable(*details, nodes=[node])
    except BaseException:
        pipe.close()
        raise


def _next_answer(pipe: Pipe, marker: str) -> list[str]:
    line = bytearray()
    for _ in range(_NOISE_LIMIT):
        byte = pipe.recv(1)  # frames follow the answer at once, and are not ours to read
        if not byte:
            raise ConnectionResetError("the connection was closed")
        if byte != b"\n":
            line += byte
        elif line.startswith(marker.encode()):
            return [str(word) for word in json.loads(line[len(marker) :])]
        else:
            line.clear()
    raise ConnectionError("the login shell does not stop printing")


@functools.cache
def _sources() -> list[tuple[str, bytes]]:
    root = os.path.dirname(spin_agent.__file__)
    sources = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for name in names:
            if name.endswith(".py"):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    sources.append((f"spin_agent{folder[len(root) :]}/{name}", file.read()))
    return sorted(sources)


@functools.cache
def _archive() -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in _sources():
            archive.writestr(name, data)
    return buffer.getvalue()
