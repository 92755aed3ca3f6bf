"""Making `breakpoint()` and `pdb.set_trace()` wait for `spinctl attach`, in a process that has no input of its own.

`breakpoint()` calls `pdb.set_trace` unless PYTHONBREAKPOINT or the script says otherwise, so only that is replaced.
"""

from __future__ import annotations

import os
import sys

from . import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(pdb: Any) -> None:
    if _has_input():
        return
    import functools

    @functools.wraps(pdb.set_trace)
    def set_trace(*, header: str | None = None, **options: Any) -> None:
        debugger = pdb.Pdb() if _has_input() else hook.load("debugger").Debugger()
        if header is not None:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1), **options)

    pdb.set_trace = set_trace


def watch_torch(distributed: Any) -> None:
    """torch.distributed.breakpoint makes a debugger of its own, which reads /dev/stdin."""
    name = "_make_distributed_pdb" if hasattr(distributed, "_make_distributed_pdb") else "_DistributedPdb"
    make = getattr(distributed, name)
    setattr(distributed, name, lambda: make() if _is_open(0) else hook.load("debugger").Debugger())


def _has_input() -> bool:
    """Whether stdin is a terminal, as with `run -it`, or something else that the user has put there."""
    try:
        return _is_open(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):
        return sys.stdin is not None and not sys.stdin.closed


def _is_open(descriptor: int) -> bool:
    return not os.path.samestat(os.fstat(descriptor), os.stat(os.devnull))
