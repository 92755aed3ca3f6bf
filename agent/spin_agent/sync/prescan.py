"""Which pushed files are still as the ledger has them. A node finds out while the controller reads the project.

This loop is most of what a small push costs a node, so it does nothing but compare signatures.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import stat
import time

from spin_agent.shared.manifest import folders_of, signature
from spin_agent.sync.ledger import Ledger
from spin_agent.sync.workspace import Workspace

# A prescan is trusted for this many seconds, and for longer in a large project, which the controller reads for longer.
_LIFE = 1.0
_FILES_A_SECOND = 10_000


class Prescan:
    def __init__(self, root: str, ledger: Ledger) -> None:
        self._ledger = ledger
        self.doubtful = _doubtful(root, ledger)  # the ledger's files that need a closer look
        self._expires = time.monotonic() + _LIFE + len(ledger.files) / _FILES_A_SECOND

    def is_valid_for(self, ledger: Ledger) -> bool:
        return ledger is self._ledger and time.monotonic() < self._expires


_begun: dict[str, queue.SimpleQueue[Prescan | None]] = {}  # by their transfers' tokens


def make(workspace: Workspace, token: str) -> None:
    """Scan, and keep the result until it is taken or discarded."""
    result = _begun[token] = queue.SimpleQueue()
    prescan = None
    try:
        prescan = Prescan(workspace.root, workspace.pushed.read())
    finally:
        result.put(prescan)


def take(token: str) -> Prescan | None:
    """Waits for one that is under way."""
    result = _begun.pop(token, None)
    return result.get() if result else None


def discard(token: str) -> None:
    _begun.pop(token, None)


def _doubtful(root: str, ledger: Ledger) -> list[str]:
    """If a file is missing, or a link is where a folder was, all are."""
    known, lstat = ledger.signatures, os.lstat
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        top = os.open(root, os.O_RDONLY)
        stack.callback(os.close, top)
        if ledger.is_verified() and all(stat.S_ISDIR(lstat(path, dir_fd=top).st_mode) for path in folders_of(known)):
            changed = [path for path, then in known.items() if signature(lstat(path, dir_fd=top)) != then]
            return [*changed, *itertools.filterfalse(known.__contains__, ledger.files)]
    return list(ledger.files)
