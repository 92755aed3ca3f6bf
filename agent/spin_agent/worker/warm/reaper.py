"""Forking a worker that the system takes for the process it replaces, and waiting for it on the stand-in's behalf."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import signal
import socket
import struct
from typing import TYPE_CHECKING, NoReturn

from . import wire

if TYPE_CHECKING:
    from .messages import Work

_PR_SET_NAME, _PR_SET_MM, _PR_SET_MM_MAP, _PR_SET_CHILD_SUBREAPER = 15, 35, 14, 36
_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]
_libc.sbrk.restype = _libc.malloc.restype = ctypes.c_void_p


def obstacle(work: Work) -> str | None:
    """Take on the stand-in's limits, and join its job. If that cannot be done, say why."""
    for descriptor in work["descriptors"][3:]:
        with contextlib.suppress(OSError):
            if not (file := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("socket:"):  # that one is ours
                return f"an import keeps {file} open as descriptor {descriptor}, which the program inherits too"
    try:
        os.nice(work["niceness"] - os.nice(0))
        for limit, values in work["limits"].items():
            resource.setrlimit(limit, values)
    except (OSError, ValueError):
        return "the job has higher limits or priority than Spin's agent can give"
    try:
        _show(b"spin-reaper\0", work["env"])
    except OSError as error:
        return f"this kernel does not let a fork change what /proc shows of it ({error.strerror})"
    return None


def fork_worker(stand_in: socket.socket, work: Work) -> None:
    """Returns in the worker.

    By now /proc shows the job's marker for this process. So either the stand-in is still there to send its
    descriptors, and the job will find the worker, or the job has ended, and no worker starts.
    """
    received = wire.receive_descriptors(stand_in)
    os.setsid()
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    reaper, worker = os.getpid(), os.fork()
    if worker:
        for descriptor in received:
            os.close(descriptor)
        _reap(stand_in, worker, work["leads_group"])
    if work["leads_group"]:
        os.setsid()
    work["forked"] = f"{work['process']['pid']} {reaper} {os.getpid()}"
    _show(work["command"], {**work["env"], wire.FORKED: work["forked"]})
    _libc.prctl(_PR_SET_NAME, work["name"], 0, 0, 0)
    wire.send(stand_in, {"pid": os.getpid()})
    stand_in.close()
    _place(received, work["descriptors"])


def _show(command: bytes, env: dict[str, str]) -> None:
    """Set /proc/PID/cmdline and environ, by which Spin, ps and nvidia-smi know a process. This takes no privilege."""
    block = command + b"".join(os.fsencode(f"{name}={value}\0") for name, value in env.items())
    start = _libc.malloc(len(block))
    ctypes.memmove(start, block, len(block))
    with open("/proc/self/stat", "rb") as file:
        fields = [b"", b"", b"", *file.read().rpartition(b")")[2].split()]  # numbered as in proc(5)
    code_and_data, stack, middle = (
        [int(fields[at]) for at in (26, 27, 45, 46, 47)],
        int(fields[28]),
        start + len(command),
    )
    layout = struct.pack(
        "11QPIi", *code_and_data, _libc.sbrk(0), stack, start, middle, middle, start + len(block), 0, 0, -1
    )
    if _libc.prctl(_PR_SET_MM, _PR_SET_MM_MAP, layout, len(layout), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _place(received: list[int], numbers: list[int]) -> None:
    """Give the stand-in's descriptors the numbers that they had there."""
    lifted = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(*numbers, *received) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(lifted, numbers):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _reap(stand_in: socket.socket, worker: int, leads_group: bool) -> NoReturn:
    """Report how the worker ends, and stay for its orphans. KILL cannot be forwarded, so watch the stand-in too."""
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # blocked, it would look like a handler for `stop` to await
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, signal.SIGTERM])
    with contextlib.suppress(OSError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0] != worker:
            if ended[0]:
                continue
            if stand_in.fileno() in select.select([stand_in.fileno(), woken], [], [])[0]:
                os.kill(-worker if leads_group else worker, signal.SIGKILL)
                break
            os.read(woken, 4096)
        else:
            wire.send(stand_in, {"status": ended[1]})
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)
