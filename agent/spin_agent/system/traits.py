"""The facts from /proc that decide how to stop a process."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import NamedTuple

_SHELLS = {"sh", "bash", "dash", "ash", "ksh", "ksh93", "mksh", "zsh", "fish", "csh", "tcsh"}
_TERM_BIT = 1 << (signal.SIGTERM - 1)
_SYSTEM_CALLS = {
    "x86_64": {"61": "wait", "0": "read", "7": "poll"},
    "aarch64": {"260": "wait", "63": "read", "73": "poll"},
}
_NO_TIMEOUT = (0, 2**32 - 1, 2**64 - 1)  # ppoll's null pointer, and poll's -1


class Traits(NamedTuple):
    pid: int
    parent: int
    argv: tuple[str, ...] = ()
    program: str = ""
    started: int = 0
    handles_term: bool = False
    under_torchrun: bool = False
    is_data_worker: bool = False
    has_framework: bool = False  # has loaded PyTorch, JAX or TensorFlow; read only if it handles TERM
    has_socket: bool = False
    listens: bool = False
    stdin: str = ""
    outputs: frozenset[str] = frozenset()  # those of stdout and stderr that another process must read
    waits_for: str = ""  # what blocks its main thread with no timeout: wait's pid, "poll", or the file being read

    @property
    def is_python(self) -> bool:
        return self.program.startswith(("python", "pypy", "Python"))

    @property
    def is_shell(self) -> bool:
        return self.program in _SHELLS


def listening_sockets() -> set[str]:
    rows = [line.split() for table in ("tcp", "tcp6") for line in _text(f"/proc/net/{table}").splitlines()]
    return {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}


def read(basics: Traits, listening: set[str]) -> Traits:
    """Fill in `basics` from /proc. Fields that cannot be read, as when the process just ended, keep their defaults."""
    folder = f"/proc/{basics.pid}"
    name, _, rest = _text(f"{folder}/stat").partition("(")[2].rpartition(")")
    if not (fields := rest.split()):
        return basics
    argv = tuple(_text(f"{folder}/cmdline").split("\0"))
    program = os.path.basename(_link(f"{folder}/exe"))
    if program in ("", "busybox", "coreutils"):
        program = os.path.basename(argv[0])
    program = program.replace(" (deleted)", "")
    files = {}
    with contextlib.suppress(OSError):
        files = {int(number): _link(f"{folder}/fd/{number}") for number in os.listdir(f"{folder}/fd")}
    # A program that blocks TERM receives it with sigwait. Shells block it only briefly, so that does not count.
    handled = int(fields[31]) | (0 if program in _SHELLS else int(fields[29]))
    is_data_worker = name == "pt_data_worker"
    maps = _text(f"{folder}/maps") if handled & _TERM_BIT and not is_data_worker else ""
    return basics._replace(
        argv=argv,
        program=program,
        started=int(fields[19]),
        handles_term=bool(handled & _TERM_BIT) and _may_signal(basics.pid),
        is_data_worker=is_data_worker,
        has_framework=any(library in maps for library in ("/libtorch", "/jaxlib/", "/libtensorflow")),
        has_socket=_has_own_socket({file for file in files.values() if file.startswith("socket:")}),
        listens=not listening.isdisjoint(files.values()),
        stdin=files.get(0, ""),
        outputs=frozenset(files[n] for n in (1, 2) if files.get(n, "").startswith(("pipe:", "socket:", "/dev/pts/"))),
        waits_for=_waits_for(_text(f"{folder}/syscall").split(), files),
    )


def is_failing(pid: int) -> bool:
    """Whether the process is exiting with a non-zero status. /proc shows that before its parent can learn it."""
    fields = _text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return len(fields) > 49 and fields[0] not in "Tt" and fields[49] != "0"


def _has_own_socket(sockets: set[str]) -> bool:
    """The one that joins Spin's hook to the supervisor does not count."""
    if len(sockets) != 1:
        return bool(sockets)
    rows = [line.split() for line in _text("/proc/net/unix").splitlines() if line.endswith(".link")]
    return sockets.isdisjoint(f"socket:[{row[6]}]" for row in rows)


def _waits_for(call: list[str], files: dict[int, str]) -> str:
    kind = _SYSTEM_CALLS.get(os.uname().machine, {}).get(call[0]) if len(call) > 3 else None
    if kind == "wait":
        return "-1" if call[1].endswith("ffffffff") else str(int(call[1], 16))
    if kind == "read":
        return files.get(int(call[1], 16), "")
    return "poll" if kind == "poll" and int(call[3], 16) in _NO_TIMEOUT else ""


def _may_signal(pid: int) -> bool:
    with contextlib.suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


def _text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def _link(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(path)
    return ""
