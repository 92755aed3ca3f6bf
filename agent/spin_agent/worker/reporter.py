"""A thread that tells the supervisor how this rank's collectives move. It only reads, and wraps nothing.

Twice a second it sends a *report*: the counters of torch's Flight Recorder, and the stack if they have not moved. The
supervisor can ask for the recorder's entries, or for a profile. The thread needs the GIL, so silence is evidence too.

torch's own `_WorkerServer` would answer without the GIL, but it starts a thread for each core and prints warnings.
"""

from __future__ import annotations

import _thread
import atexit
import os
import pickle
import select
import signal
import socket
import sys
import time

from . import hook
from .collectives import ASK_PROFILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REPORT_INTERVAL = 0.5  # seconds
_PROFILE_TIME = 1.2
_SAMPLE_INTERVAL = 0.008
_DEEPEST = 200  # frames
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")  # gloo and NCCL each have a recorder of their own

_reporter: _Reporter | None = None


def start() -> None:
    """Call this on the thread that has just made the default process group."""
    global _reporter
    if _reporter is None or _reporter.pid != os.getpid():
        _reporter = _Reporter()
    _reporter.begin()


class _Reporter:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._lock = _thread.allocate_lock()  # held while in torch
        self._is_running = False
        self._counters: object = None
        self._members: dict[str, list[tuple[int, int, int]]] = {}

    def begin(self) -> None:
        self._thread_id, self._since, self._members = _thread.get_ident(), time.time_ns(), {}
        if not self._is_running:
            self._is_running = True
            ours, theirs = socket.socketpair()
            ours.setblocking(True)  # whatever default timeout the script has set
            with theirs:
                hook.send("reporter", {}, [theirs.fileno()])
            _thread.start_new_thread(self._run, (ours.detach(),))  # a socket object would be reported as unclosed
            atexit.register(self._stop)

    def _stop(self) -> None:
        """A thread that is inside torch while the interpreter shuts down can abort the process."""
        if self.pid == os.getpid():
            self._lock.acquire(timeout=2)

    def _run(self, requests: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the script's own threads
        poller = select.poll()
        poller.register(requests, select.POLLIN)
        try:
            asked = None
            while asked != b"":
                profile = self._profile() if asked and ASK_PROFILE in asked else None
                with self._lock:
                    fields = self._report(with_entries=bool(asked))
                hook.send("report", {**fields, "profile": profile})
                asked = os.read(requests, 64) if poller.poll(1000 * _REPORT_INTERVAL) else None
        except Exception:  # the supervisor falls back to stacks by signal, and says so
            hook.send("reporter-failed", {})

    def _report(self, with_entries: bool) -> dict[str, Any]:
        groups, counters = _groups(), _counters()
        recorded = None if counters is None else sorted(counters.items())
        # The groups' own counts also cover gloo's send and recv, and a torch that has no recorder.
        numbers = [_sequence_number(group) for group in groups]
        fields: dict[str, Any] = {"counters": recorded, "numbers": numbers, "stack": None, "entries": None}
        if with_entries or (recorded, numbers) == self._counters:
            fields["stack"] = self._stack()
        self._counters = (recorded, numbers)
        if with_entries:
            fields["gpu"] = _use_own_gpu()
            fields["entries"] = {"dumps": _dumps(entries=True), "since": self._since, "members": self._ranks(groups)}
        return fields

    def _stack(self) -> list[tuple[str, int, str]]:
        frame = sys._current_frames().get(self._thread_id)
        stack: list[tuple[str, int, str]] = []
        while frame and len(stack) < _DEEPEST:
            stack.append((str(frame.f_code.co_filename), frame.f_lineno or 0, str(frame.f_code.co_name)))
            frame = frame.f_back
        return stack

    def _profile(self) -> list[tuple[list[tuple[str, int, str]], bool, float]]:
        """Return the seconds spent in each stack, with and without an unfinished collective."""
        spent: dict[tuple[tuple[tuple[str, int, str], ...], bool], float] = {}
        began = last = time.monotonic()
        while last < began + _PROFILE_TIME:
            time.sleep(_SAMPLE_INTERVAL * (0.5 + os.urandom(1)[0] / 255))  # uneven, so as not to beat with the steps
            with self._lock:
                is_pending = any(entered > finished for entered, finished in (_counters() or {}).values())
            key, now = (tuple(self._stack()), is_pending), time.monotonic()
            spent[key], last = spent.get(key, 0.0) + now - last, now
        return [(list(stack), is_pending, seconds) for (stack, is_pending), seconds in spent.items()]

    def _ranks(self, groups: list[Any]) -> dict[str, list[tuple[int, int, int]]]:
        """Each group's global ranks. The recorder has them too, but not for gloo."""
        try:
            c10d = sys.modules[hook.C10D]
            for group in groups:
                name = str(c10d._world.pg_names[group])
                if name not in self._members:
                    self._members[name] = _as_ranges(sorted(map(int, c10d.get_process_group_ranks(group))))
        except Exception:  # a group is just being made or destroyed, or torch has changed
            pass
        return self._members


def _groups() -> list[Any]:
    c10d = sys.modules[hook.C10D]
    try:
        return list(c10d._world.pg_names)
    except AttributeError:
        return [c10d.group.WORLD] if c10d.is_initialized() else []


def _sequence_number(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except Exception:  # only some backends count
        return None


def _dumps(entries: bool) -> list[bytes]:
    """Never with stack traces: the first such dump imports torch's compiler, which takes seconds."""
    dumps = []
    for name in _DUMPS:
        try:  # noqa: SIM105
            dumps.append(bytes(getattr(sys.modules["torch._C._distributed_c10d"], name)(entries, False, False)))
        except Exception:
            pass
    return dumps


def _counters() -> dict[str, tuple[int, int]] | None:
    """The last collective that each group has entered, and finished. None if no recorder can be read."""
    try:
        tables = [pickle.loads(dump)["pg_status"] for dump in _dumps(entries=False)]
        counters = {
            f"{index}/{group}": (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for index, table in enumerate(tables)
            for group, status in table.items()
        }
    except Exception:
        return None
    return counters if tables else None


def _use_own_gpu() -> int | None:
    """Return the GPU on which the rank has the most memory, and make it this thread's too.

    NCCL's recorder queries CUDA events, which on a new thread would create a context on the first GPU.
    """
    try:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_initialized():
            return None
        reserved, device = max((cuda.memory_reserved(device), device) for device in range(cuda.device_count()))
        if not reserved:
            return None
        cuda.set_device(device)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return int(visible[device]) if all(name.strip().isdecimal() for name in visible) else int(device)
    except Exception:
        return None


def _as_ranges(ranks: list[int]) -> list[tuple[int, int, int]]:
    """Groups are nearly always evenly spaced, so this is short however large they are."""
    ranges: list[tuple[int, int, int]] = []
    at = 0
    while at < len(ranks):
        step, end = ranks[at + 1] - ranks[at] if at + 1 < len(ranks) else 1, at + 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == step:
            end += 1
        ranges.append((ranks[at], ranks[end - 1] + 1, step))
        at = end
    return ranges
