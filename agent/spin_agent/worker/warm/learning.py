"""Reporting to the pool each installed module that the program imports, with the environment at that moment."""

from __future__ import annotations

import os
import sys
import time

from . import packages, variables, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .messages import Import, Offer

_TIMEOUT = 2.0
_RESTART_WINDOW = 30.0  # seconds within which a program may still be started again, cold


class Observer:
    """A finder that finds nothing."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._pool = os.environ[wire.POOL]
        self._pid, self._began = os.getpid(), time.monotonic()
        self._at_start = dict(os.environ)
        self._is_heard = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if not (self._is_heard and os.getpid() == self._pid and self._is_wanted(name)):
            return
        if (name == "torch" or self._is_own_import(sys._getframe(1))) and _is_installed(name, path):
            env = variables.shareable()
            changed = [one for one in {*env, *self._at_start} if os.environ.get(one) != self._at_start.get(one)]
            step: Import = {
                "name": name,
                "env": env,
                "secrets": variables.secret_names(),
                "changed": changed,
                "late": (),
            }
            self.tell("imported", step=step, is_late=not self.can_start_again())

    def can_start_again(self) -> bool:
        has_group = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
        return not has_group and os.getpid() == self._pid and time.monotonic() < self._began + _RESTART_WINDOW

    def tell(self, op: str, **arguments: object) -> None:
        try:
            wire.ask(self._pool, _TIMEOUT, op, offer=self._offer, **arguments)
        except OSError:  # the agent has gone, and its parents with it
            self._is_heard = False

    def _is_wanted(self, name: str) -> bool:
        stated, left_out = self._offer["stated"], self._offer["left_out"]
        is_stated = not stated or name.partition(".")[0] in ("torch", *stated)
        return is_stated and not packages.is_among(name, left_out)

    def _is_own_import(self, finding: FrameType) -> bool:
        """Whether this is an import, not a look-up, and no import that the parent will repeat has led to it."""
        frame = finding.f_back
        if frame is None or frame.f_code.co_name != "_find_and_load_unlocked":
            return False
        while frame:
            if frame.f_code.co_name == "<module>" and packages.is_installed(frame.f_code.co_filename):
                name = frame.f_globals.get("__name__", "")
                if name != "__main__" and self._is_wanted(name):
                    return False
            frame = frame.f_back
        return True


def _is_installed(name: str, path: Any) -> bool:
    from _frozen_importlib_external import PathFinder

    return packages.is_installed(packages.location(PathFinder.find_spec(name, path)) or "")
