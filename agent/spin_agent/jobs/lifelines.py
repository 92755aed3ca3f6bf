"""How the agent learns that a supervisor has exited: it holds a pipe open, together with its watchdog."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Callable, Iterator

from spin_agent.shared.rpc import in_background

_held: dict[int, str] = {}  # the job of each pipe
_exits: dict[str, threading.Event] = {}


def has_supervisors() -> bool:
    return bool(_held)


def exit_of(job: str) -> threading.Event | None:
    """The event of a supervisor's exit, if this agent started it and it is still there."""
    return _exits.get(job)


@contextlib.contextmanager
def lifeline(job: str, on_exit: Callable[[], object] | None = None) -> Iterator[int]:
    """Yield the descriptor to hand to a job's supervisor."""
    ours, theirs = os.pipe()
    _held[ours] = job
    exited = _exits[job] = threading.Event()
    try:
        in_background(_await_exit, ours, exited, on_exit)
    except RuntimeError:  # no thread can be started
        os.close(theirs)
        _await_exit(ours, exited, None)
        raise
    try:
        yield theirs
    finally:
        os.close(theirs)


def _await_exit(pipe: int, exited: threading.Event, on_exit: Callable[[], object] | None) -> None:
    os.read(pipe, 1)
    job = _held.pop(pipe)
    if _exits.get(job) is exited:  # else a successor has another
        del _exits[job]
    os.close(pipe)
    exited.set()
    if on_exit:
        on_exit()
