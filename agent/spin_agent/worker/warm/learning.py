"""Reporting to the pool each installed module that the program imports, with the environment at that moment."""

from __future__ import annotations

import os
import sys

from . import packages, variables, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_TIMEOUT = 2.0


class Observer:
    """A finder that finds nothing."""

    def __init__(self, parent: str) -> None:
        self._parent = parent
        self._pool = os.environ[wire.POOL]
        self._pid: int | None = os.getpid()
        self._at_start = dict(os.environ)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if os.getpid() == self._pid and _is_own_import(sys._getframe(1)) and _is_installed(name, path):
            env = variables.shareable()
            changed = [one for one in {*env, *self._at_start} if os.environ.get(one) != self._at_start.get(one)]
            step = {"name": name, "env": env, "changed": changed, "secrets": variables.secret_names()}
            try:
                wire.ask(self._pool, _TIMEOUT, {"op": "imported", "parent": self._parent, "step": step})
            except OSError:  # the agent has gone, and its parents with it
                self._pid = None


def _is_own_import(finding: FrameType) -> bool:
    """Whether this is an import, not a look-up, and no installed module's import has led to it."""
    frame = finding.f_back
    if frame is None or frame.f_code.co_name != "_find_and_load_unlocked":
        return False
    while frame:
        code = frame.f_code
        is_importing = code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        if is_importing and packages.is_installed(code.co_filename):
            return False
        frame = frame.f_back
    return True


def _is_installed(name: str, path: Any) -> bool:
    from _frozen_importlib_external import PathFinder

    return packages.is_installed(packages.location(PathFinder.find_spec(name, path)) or "")
