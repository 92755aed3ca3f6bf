"""Telling the supervisor what share of a short rank's life went on imports, so that it can suggest --warm."""

from __future__ import annotations

import atexit
import os
import sys
import time

from . import hook

_LONGEST_GAP = 0.5  # seconds between two imports, beyond which the program is taken to have been working


class _Clock:
    """A finder that finds nothing."""

    def __init__(self) -> None:
        self._began = self._last = time.monotonic()
        self._importing = 0.0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        gap, self._last = time.monotonic() - self._last, time.monotonic()
        self._importing += gap if gap < _LONGEST_GAP else 0

    def report(self) -> None:
        hook.send("import time", {"importing": self._importing, "lifetime": time.monotonic() - self._began})


def start() -> None:
    if hook.rank() == 0 and "SPIN_WARM" not in os.environ:
        sys.meta_path.insert(0, clock := _Clock())
        atexit.register(clock.report)
