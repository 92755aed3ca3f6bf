"""How the agent installs itself over a byte pipe.

1. The node's shell runs a first stage, so plain that every shell passes it through. It executes one line of input.
2. That line is installer.py. It answers behind a random marker, so what the shell's start-up files print is skipped.
3. If this version is not there, it asks for the archive and unpacks it under its hash.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shlex
import socket
import threading
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import spin_agent
from spin.errors import ConnectionLost, Unreachable
from spin.transport.link import Link
from spin_agent.shared.mux import Duplex
from spin_agent.shared.rpc import Channel, in_background

FIRST_STAGE = ["-I", "-S", "-X", "utf8", "-c", "import sys;exec(sys.stdin.buffer.readline())"]
TIMEOUT = 60.0
_NOISE_LIMIT = 1 << 20
_PROBE_AFTER = 5.0
_archiving = threading.Lock()
# Python skips these strings. A shell that has taken Python's place prints the marker, exits, and runs none of the rest.
_SHELL_GUARD = '"echo"; "echo" "{marker}"; "exit" """0" # """; '
_ANOTHER_SHELL = (
    "its login starts another shell instead of running the command",
    "If a start-up file such as ~/.bashrc has `exec zsh` or the like, do that only in interactive shells: "
    "`case $- in *i*) exec zsh;; esac`.",
)

# Runs the first stage again over the same login, on this input. Returns its output, or None before the login.
Probe = Callable[[bytes], bytes | None]


class NoAnswer(ConnectionError):
    """The first stage did not answer. `stdout` is what came instead."""

    def __init__(self, stdout: bytes, timed_out: bool = False) -> None:
        super().__init__("the first stage did not answer")
        self.stdout = stdout.decode(errors="replace")
        self.timed_out = timed_out


def shell_command(python: str) -> str:
    program = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    return f"{program} {shlex.join(FIRST_STAGE)}"


@functools.cache
def agent_version() -> str:
    return hashlib.sha256(_sources()).hexdigest()[:16]


def greet(node: str, pipe: socket.socket, home: str = "", state: str = "", probe: Probe | None = None) -> Link:
    """Turn a pipe to the first stage into a link. Raises NoAnswer, which the transport can explain."""
    done, found_shell = threading.Event(), threading.Event()
    if probe:
        in_background(_look_for_shell, probe, pipe, done, found_shell)
    try:
        install(node, pipe, home, state)
    except NoAnswer:
        if found_shell.is_set():
            raise Unreachable(*_ANOTHER_SHELL, nodes=[node]) from None
        raise
    finally:
        done.set()
    try:
        return Link.greeted(node, Channel(pipe))
    except OSError as error:
        kind = Unreachable if isinstance(error, TimeoutError) else ConnectionLost
        next_step = f"See {state or '~/.local/state/spin'}/nodes/*/agent.log there."
        raise kind(f"its agent does not answer: {error}", next_step, nodes=[node]) from None


def _look_for_shell(probe: Probe, pipe: socket.socket, done: threading.Event, found: threading.Event) -> None:
    """Detect a login that starts fish. That runs nothing until its input ends, so it looks like a slow login."""
    marker, output = f"spin-{os.urandom(8).hex()}", None
    while output is None and not done.wait(_PROBE_AFTER):
        output = probe(f"{_SHELL_GUARD.format(marker=marker)}\n".encode())
    if output and marker.encode() in output.splitlines():
        found.set()
        with contextlib.suppress(OSError):
            pipe.shutdown(socket.SHUT_RDWR)


def install(
    node: str, pipe: Duplex, home: str = "", state: str = "", node_end: Mapping[str, Any] | None = None
) -> None:
    """Leave the pipe leading to the agent; or, given the arguments of `node_end.connect`, to a mux."""
    marker = f"spin-{os.urandom(8).hex()}"
    with _archiving:
        archive = _archive()
    sizes = len(archive), len(_sources())
    call = f"install_and_bridge(*{(marker, agent_version(), *sizes, node, home, state, node_end)!a})"
    program = f"{Path(__file__).with_name('installer.py').read_text()}\n{call}"
    try:
        answer, *details = _exchange(pipe, f"{_SHELL_GUARD.format(marker=marker)}exec({program!a})\n".encode(), marker)
        if answer == "send":
            answer, *details = _exchange(pipe, archive, marker)
        if answer != "ready":
            raise Unreachable(*details, nodes=[node])
    except BaseException:
        pipe.close()
        raise


def _exchange(pipe: Duplex, data: bytes, marker: str) -> list[str]:
    """Send the data, and return the installer's next answer."""
    noise, line = bytearray(), bytearray()
    try:
        with contextlib.suppress(ConnectionError):  # a host that has hung up may have said why
            pipe.sendall(data)
        # Byte by byte: frames follow the answer at once, and are not ours to read.
        while len(noise) + len(line) < _NOISE_LIMIT and (byte := pipe.recv(1)):
            line += byte
            if byte != b"\n":
                continue
            if line.startswith(marker.encode()):
                answer = line[len(marker) :].strip()
                return [str(word) for word in json.loads(answer)] if answer else ["error", *_ANOTHER_SHELL]
            if marker.encode() not in line:  # else it is our own line, echoed
                noise += line
            line.clear()
    except OSError as error:
        raise NoAnswer(bytes(noise + line), isinstance(error, TimeoutError)) from None
    raise NoAnswer(bytes(noise + line))


@functools.cache
def _sources() -> bytes:
    """The path and the text of each module, all joined by NULs, which no Python source has."""
    root = os.path.dirname(spin_agent.__file__)
    sources = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for name in names:
            if name.endswith(".py"):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    sources.append((f"spin_agent{folder[len(root) :]}/{name}", file.read()))
    return b"\0".join(b"%s\0%s" % (path.encode(), text) for path, text in sorted(sources))


@functools.cache
def _archive() -> bytes:
    return zlib.compress(_sources())
