"""Pushing whenever the project changes."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterator, Sequence

import watchfiles
from watchfiles._rust_notify import WatchfilesRustInternalError

from spin.config import Node
from spin.errors import SpinError, flatten
from spin.reporter import Reporter
from spin.sync.push import Pusher
from spin.sync.results import PushResult
from spin.transport.connections import retry_pause

_SETTLE_MS = 10  # an editor's save is several events
_TICK_MS = 250
_RETRY_PAUSE = 3.0
_RULE_FILES = (".spinignore", ".gitignore", ".git")
_SCRATCH_FILE = re.compile(r".*\.sw.|.*~|\.#.*|#.*#|4913")  # vim and Emacs write these while one types


def watch(
    pusher: Pusher, nodes: Sequence[Node], force: bool, reporter: Reporter, stop: threading.Event | None
) -> Iterator[PushResult]:
    """Yield the first push, and each later one that changed something. Only the first may fail or be forced."""
    last = pusher.push(nodes, force=force)
    yield last
    failure, retry_at = None, 0.0
    while not (stop and stop.is_set()):
        folders = set(pusher.tree.folders)
        for tick, changed in enumerate(ticks(pusher, folders, stop, count_scratch_files=True)):
            # The first tick looks for what changed before these folders were watched.
            if not (changed or tick == 0 or (failure and time.monotonic() > retry_at)):
                continue
            try:
                if changed or failure or pusher.current_snapshot() != last.snapshot:
                    last, failure = pusher.push(nodes), None
                    if last.changed or last.deleted:
                        yield last
            except SpinError as error:
                if str(error) != failure:
                    reporter.warn(f"{error} (still watching)")
                failure = str(error)
                retry_at = time.monotonic() + max(retry_pause(one, _RETRY_PAUSE) for one in flatten(error))
            if set(pusher.tree.folders) != folders:
                break


def ticks(
    pusher: Pusher, folders: set[str], stop: threading.Event | None, count_scratch_files: bool = False
) -> Iterator[bool]:
    """Yield, a few times a second, whether anything that matters has changed.

    It ends when a folder is removed, since one made in its place is not watched.
    Each folder is watched by itself: a recursive watch would spend the system's few watches on .venv and data sets.
    """
    root = pusher.tree.root
    # watchfiles takes only folders whose names are UTF-8; others are still pushed along with the next change.
    paths = [f"{root}/{folder}" for folder in folders if folder == folder.encode(errors="ignore").decode()]
    try:
        for changes in watchfiles.watch(
            *paths,
            watch_filter=None,
            recursive=False,
            step=_SETTLE_MS,
            debounce=200,
            rust_timeout=_TICK_MS,
            yield_on_timeout=True,
            stop_event=stop,
            ignore_permission_denied=True,
        ):
            touched = {os.path.relpath(path, root) for _, path in changes}
            if not count_scratch_files:
                touched = {path for path in touched if not _SCRATCH_FILE.fullmatch(os.path.basename(path))}
            if any(how == watchfiles.Change.deleted and os.path.relpath(at, root) in folders for how, at in changes):
                yield True
                return
            ignore = pusher.ignore
            if not ignore or ignore.is_outdated() or any(os.path.basename(path) in _RULE_FILES for path in touched):
                yield True
            else:
                yield any(ignore.excludes(path, os.path.isdir(f"{root}/{path}")) is None for path in touched)
    except (FileNotFoundError, WatchfilesRustInternalError):  # a folder went meanwhile, or a name is not UTF-8
        yield True
        time.sleep(_TICK_MS / 1000)
    except OSError as error:
        next_step = "Raise fs.inotify.max_user_watches, ignore large folders, or set WATCHFILES_FORCE_POLLING=1."
        raise SpinError(f"the project cannot be watched: {error}", next_step) from None
