"""Finding and ending a job's processes: by descent, and by a marker in their environment. Never by name or group."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import time
from typing import Callable, Iterator, NamedTuple

MARKER = "SPIN_MARKER"
_HAS_PROC = os.path.exists("/proc/self/stat")
_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    pid: int
    parent: int
    environment: bytes  # NUL-separated, with a NUL at both ends

    def variable(self, name: str) -> str | None:
        _, found, rest = self.environment.partition(f"\0{name}=".encode())
        return os.fsdecode(rest.partition(b"\0")[0]) if found else None


@functools.lru_cache(maxsize=None)
def boot_id() -> str:
    """Changes whenever every process here has died: at a reboot, and at a container's restart."""
    if not _HAS_PROC:
        return _output("sysctl", "-n", "kern.bootsessionuuid").decode().strip()
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{birth(1)}"


def birth(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with the same pid. None if it is gone."""
    if not _HAS_PROC:
        return _output("ps", "-o", "lstart=", "-p", str(pid)).decode().strip() or None
    fields = _stat(pid)
    return fields[19].decode() if fields else None


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, where the system allows it."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def find(marker: str, ancestor: int | None = None) -> list[Process]:
    """Return the live processes that carry the marker or descend from `ancestor`, and their descendants."""
    children: dict[int, list[Process]] = {}
    found = {}
    for process in _read_proc() if _HAS_PROC else _read_ps():
        children.setdefault(process.parent, []).append(process)
        if process.parent == ancestor or process.variable(MARKER) == marker:
            found[process.pid] = process
    unvisited = list(found)
    while unvisited:
        for child in children.pop(unvisited.pop(), []):
            found[child.pid] = child
            unvisited.append(child.pid)
    return list(found.values())


def end(marker: str, kill_at: Callable[[], float], ancestor: int | None = None) -> None:
    """TERM, then KILL once the monotonic clock passes `kill_at()`. Returns only when no process is left."""
    alive = find(marker, ancestor)
    for process in _not_under_torchrun(alive):
        send(process.pid, signal.SIGTERM)
    for process in alive:
        send(process.pid, signal.SIGCONT)
    pause, seen = 0.005, {process.pid for process in alive}
    while alive:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
        alive = find(marker, ancestor)
        for process in alive:
            # One forked just as its parent was signalled. What a live TERM handler starts is left to do its work.
            if process.pid not in seen and process.parent == ancestor:
                send(process.pid, signal.SIGTERM)
                seen.add(process.pid)
        if time.monotonic() >= kill_at():
            # Another user's process (under sudo, say) is beyond us; waiting for it would be for ever.
            alive = [process for process in alive if send(process.pid, signal.SIGKILL)]


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def exit_code(returncode: int) -> int:
    """As a shell reports it: 128+N for a signal."""
    return 128 - returncode if returncode < 0 else returncode


def _not_under_torchrun(processes: list[Process]) -> Iterator[Process]:
    """torchrun passes TERM on to its workers, and a second one would interrupt a handler that is saving."""
    by_pid = {process.pid: process for process in processes}
    for process in processes:
        above: Process | None = process
        while above and above.variable("TORCHELASTIC_RUN_ID") is not None:
            above = by_pid.get(above.parent)
        if above is process or above is None:
            yield process


def _stat(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat after the name, or None if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
    except OSError:
        return None
    # A zombie leader with other threads is still tearing down, and may still hold its GPU.
    return None if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1) else fields


def _read_proc() -> Iterator[Process]:
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if fields := _stat(pid):
            environment = b""
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                environment = file.read()
            yield Process(pid, int(fields[1]), b"\0" + environment)


def _read_ps() -> Iterator[Process]:
    """For macOS, whose ps prints the environment after the command."""
    for line in _output("ps", "-axEww", "-o", "pid=,ppid=,stat=,command=").splitlines():
        pid, parent, state, *words = [*line.split(), b"", b"", b""]
        if pid.isdigit() and parent.isdigit() and not state.startswith(b"Z") and words[:2] != [b"ps", b"-axEww"]:
            yield Process(int(pid), int(parent), b"\0".join([b"", *words]))


def _output(*argv: str) -> bytes:
    # A birth must read the same in any time zone.
    env = {"PATH": "/usr/sbin:/usr/bin:/bin", "TZ": "UTC0", "LC_ALL": "C"}
    return subprocess.run(argv, env=env, stdout=subprocess.PIPE, check=False).stdout
