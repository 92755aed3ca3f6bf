"""Finding and ending a job's processes: by descent, and by a marker in their environment. Never by name or group."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import time
from typing import Callable, Iterator, NamedTuple

from spin_agent.system import traits
from spin_agent.system.term_order import Tree
from spin_agent.system.traits import Traits

MARKER = "SPIN_MARKER"
_HAS_PROC = os.path.exists("/proc/self/stat")
_PR_SET_CHILD_SUBREAPER = 36
_LATE = 0.75  # after this share of the grace period, handlers still waiting for a trainer get TERM too
_TO_DRAIN = 1.0
_READ_SIZE = 4096  # a page, which any kernel fills in one read


class Process(NamedTuple):
    pid: int
    parent: int
    environment: bytes  # NUL-separated, with a NUL at both ends

    def variable(self, name: str) -> str | None:
        _, found, rest = self.environment.partition(f"\0{name}=".encode())
        return os.fsdecode(rest.partition(b"\0")[0]) if found else None


@functools.lru_cache(maxsize=None)
def boot_id() -> str:
    """An ID that changes at a reboot or a container's restart, when every process here has died."""
    if not _HAS_PROC:
        return _output("sysctl", "-n", "kern.bootsessionuuid").decode().strip()
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{birth(1)}"


def birth(pid: int) -> str | None:
    """A process's start time, which distinguishes it from a later one with the same pid. None if it is gone."""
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
    return _without_stand_ins(found)


def _without_stand_ins(found: dict[int, Process]) -> list[Process]:
    """Put each warm worker in its stand-in's place (see worker/warm). That and its reaper end when the worker does."""
    for pid in list(found):
        pids = found[pid].variable("SPIN_FORKED") if pid in found else None
        if pids and pids.endswith(f" {pid}"):
            stand_in, reaper, _ = map(int, pids.split())
            found.pop(reaper, None)
            if stand_in in found:
                found[pid] = found[pid]._replace(parent=found.pop(stand_in).parent)
    return list(found.values())


def end(marker: str, kill_at: Callable[[], float], ancestor: int | None = None) -> None:
    """TERM in the order of term_order.py, then KILL once the monotonic clock passes `kill_at()`.

    Returns only when no process that we may signal is left.
    """
    if ancestor == os.getpid() and _left_nothing(marker):
        return
    began, pause, ending = time.monotonic(), 0.005, _Ending()
    alive = find(marker, ancestor)
    for process in alive:
        send(process.pid, signal.SIGCONT)
    while alive:
        if ending.advance(alive, is_late=time.monotonic() > began + _LATE * (kill_at() - began)):
            pause = 0.005
        ending.watch(pause)
        pause = min(pause * 1.5, 0.1)
        alive = find(marker, ancestor)
        if time.monotonic() >= kill_at():
            break
    # Do not wait for a process that we may not signal, such as one under sudo: it might never end.
    while [process for process in alive if send(process.pid, signal.SIGKILL)]:
        time.sleep(0.01)
        alive = find(marker, ancestor)


def _left_nothing(marker: str) -> bool:
    """Whether this process has no child, and none carries the marker. That is usual, and quicker than `find`."""
    if not _HAS_PROC:
        return False
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return False
    entry = f"{MARKER}={marker}".encode()
    return not any(entry in _read(f"/proc/{pid}/environ") for pid in _pids())


class _Ending:
    """Sends the rounds of TERM. No process gets it twice, since a second would interrupt a handler that is saving."""

    def __init__(self) -> None:
        self._told: set[int] = set()
        self._handlers: set[int] = set()
        self._paused: set[int] = set()
        self._watched: dict[int, list[int]] = {}
        self._had_last_round = False
        self._drained_at: float | None = None

    def advance(self, alive: list[Process], is_late: bool) -> bool:
        """Begin the next round, if it is due. Returns whether it did."""
        pids, told_before = {process.pid for process in alive}, len(self._told)
        busy = self._handlers & pids
        if pids <= self._told or (busy and (self._had_last_round or not is_late)):
            return False
        self._had_last_round = bool(busy)
        listening, done = traits.listening_sockets(), self._told - busy
        tree = Tree(_traits(process, listening, process.pid in done) for process in alive)
        coming = tree.next_round(busy)
        if shells := {pid for pid in coming.handlers if tree.processes[pid].is_shell} - self._paused:
            for pid in shells:  # pause, then look again: a shell could start a command that would delay its trap
                self._pause(pid)
            self._had_last_round = False
            return True
        if coming.handlers:
            self._handlers.update(coming.handlers)
            self._watched = {**(self._watched if busy else {}), **coming.watched}
            self._drained_at = None
            for pid in coming.paused:
                self._pause(pid)
            due = {*coming.handlers, *coming.others, *(coming.needed & self._paused)}
            self._tell([one for one in tree.processes.values() if one.pid in due])
        elif not busy:
            self._watched = {}
            self._tell(self._without_readers(list(tree.processes.values())))
        return len(self._told) > told_before

    def watch(self, seconds: float) -> None:
        """Sleep, but pause a launcher if a worker fails. On exit code 143 it would signal the rest as they save."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            for launcher, workers in list(self._watched.items()):
                if any(map(traits.is_failing, workers)):
                    self._pause(launcher)
                    del self._watched[launcher]
            time.sleep(min(left, 0.001) if self._watched else left)

    def _without_readers(self, rest: list[Traits]) -> list[Traits]:
        """Leave out pipe readers such as `tee` for a moment. They exit by themselves after passing on the output."""
        self._drained_at = self._drained_at or time.monotonic() + _TO_DRAIN
        if time.monotonic() >= self._drained_at:
            return rest
        cut_short = set() if self._handlers else {output for one in rest for output in one.outputs}
        return [
            one
            for one in rest
            if not one.stdin.startswith("pipe:") or one.stdin in cut_short or one.pid in self._paused
        ]

    def _pause(self, pid: int) -> None:
        if pid not in self._told:
            send(pid, signal.SIGSTOP)
            self._paused.add(pid)

    def _tell(self, some: list[Traits]) -> None:
        some = [one for one in some if one.pid not in self._told]
        for one in some:
            # On TERM make deletes its target, which may be the checkpoint that was just saved.
            would_delete = one.program in ("make", "gmake") and one.pid in self._paused
            send(one.pid, signal.SIGKILL if would_delete else signal.SIGTERM)
        for one in some:
            send(one.pid, signal.SIGCONT)
        self._told.update(one.pid for one in some)


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def exit_code(returncode: int) -> int:
    """As a shell reports it: 128+N for a signal."""
    return 128 - returncode if returncode < 0 else returncode


def _traits(process: Process, listening: set[str], is_done: bool) -> Traits:
    found = Traits(process.pid, process.parent, under_torchrun=process.variable("TORCHELASTIC_RUN_ID") is not None)
    if _HAS_PROC:
        found = traits.read(found, listening)
    else:  # ps does not show which processes handle TERM, so assume that every Python does
        found = found._replace(program=os.path.basename(os.fsdecode(process.environment.split(b"\0")[1])))
        found = found._replace(handles_term=found.is_python)
    return found._replace(handles_term=False) if is_done else found


def _stat(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat after the name, or None if the process is gone."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    # A zombie leader with other threads is still tearing down, and may still hold its GPU.
    return None if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1) else fields


def _read_proc() -> Iterator[Process]:
    for pid in _pids():
        if fields := _stat(pid):
            yield Process(pid, int(fields[1]), b"\0" + _read(f"/proc/{pid}/environ"))


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _read(path: str) -> bytes:
    """Read a file in /proc, or return b"" if that fails. This takes half as many system calls as `open`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = piece = os.read(descriptor, _READ_SIZE)
            while len(piece) == _READ_SIZE:
                data += (piece := os.read(descriptor, _READ_SIZE))
            return data
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _read_ps() -> Iterator[Process]:
    """For macOS, whose ps prints the environment after the command."""
    for line in _output("ps", "-axEww", "-o", "pid=,ppid=,stat=,command=").splitlines():
        pid, parent, state, *words = [*line.split(), b"", b"", b""]
        if pid.isdigit() and parent.isdigit() and not state.startswith(b"Z") and words[:2] != [b"ps", b"-axEww"]:
            yield Process(int(pid), int(parent), b"\0".join([b"", *words]))


def _output(*argv: str) -> bytes:
    # A process's start time must read the same in any time zone.
    env = {"PATH": "/usr/sbin:/usr/bin:/bin", "TZ": "UTC0", "LC_ALL": "C"}
    return subprocess.run(argv, env=env, stdout=subprocess.PIPE, check=False).stdout
