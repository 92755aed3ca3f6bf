"""Pseudo-terminals, for `run -it` and `shell`."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import subprocess
import termios
from typing import Mapping, Sequence


def open_terminal(size: Sequence[int]) -> tuple[int, int]:
    """Return (our end, the program's end) of a terminal of (rows, columns)."""
    ours, theirs = os.openpty()
    resize(ours, size)
    return ours, theirs


def resize(terminal: int, size: Sequence[int]) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))


def start_on(
    terminal: int, argv: Sequence[str], env: Mapping[str, str], cwd: str, program: str
) -> subprocess.Popen[bytes]:
    """Start a program with this as its controlling terminal, so that Ctrl-C and job control work."""
    return subprocess.Popen(
        argv,
        executable=program,
        env=env,
        cwd=cwd,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(
            0, termios.TIOCSCTTY, 0
        ),  # one system call: it takes no lock of another thread's
    )


def read(descriptor: int) -> bytes:
    """Read from a pipe or a terminal, which reports its end as an error."""
    try:
        return os.read(descriptor, 1 << 20)
    except OSError:
        return b""
