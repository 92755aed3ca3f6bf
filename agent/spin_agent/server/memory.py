"""An idle agent should be small, but neither Python nor glibc gives freed memory back unasked."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import time
from typing import Any, Callable

from spin_agent.shared.rpc import in_background
from spin_agent.sync.ledger import LedgerFile

_QUIET = 1.5  # seconds; so that commands in quick succession are not slowed
_FILES_KEPT = 3000  # in parsed ledgers
_M_ARENA_MAX = -8
_lock = threading.Lock()
_due: float | None = None


def tune() -> None:
    """Call this before any thread starts: a thread's own heap keeps megabytes that trimming cannot reach."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)
    _call_glibc("malloc_trim", 0)  # loads it now: an object that is made later can keep a megabyte from being freed
    gc.set_threshold(100_000)  # a manifest is many small objects and no cycle, so frequent collections find nothing


def shrink_when_quiet(is_busy: Callable[[], bool]) -> None:
    global _due
    with _lock, contextlib.suppress(RuntimeError):  # with no thread to spare, the next session's end tries again
        if _due is None:
            in_background(_wait_and_shrink, is_busy)
        _due = time.monotonic() + _QUIET


def _wait_and_shrink(is_busy: Callable[[], bool]) -> None:
    global _due
    while True:
        with _lock:
            if (left := (_due or 0) - time.monotonic()) <= 0:
                _due = None
                break
        time.sleep(left)
    if not is_busy():  # a push that has begun meanwhile would have to parse its ledger again
        LedgerFile.forget_beyond(_FILES_KEPT)
    gc.collect()
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *args: int) -> None:
    with contextlib.suppress(ImportError, OSError, AttributeError):
        _glibc_function(function)(*args)


@functools.lru_cache(maxsize=None)
def _glibc_function(name: str) -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), name)
