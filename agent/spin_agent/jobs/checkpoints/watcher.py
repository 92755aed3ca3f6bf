"""Watching the declared paths on one rank while an attempt runs, and telling writes.py what happens there.

inotify reports each write, however quickly the next follows, and costs nothing while nothing happens. Where it is
missing, the paths are scanned now and then. For a file that was not seen to be closed, /proc tells if it is open.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import stat
import threading
import time
from typing import Container

from spin_agent.jobs.checkpoints import formats, inotify, names
from spin_agent.jobs.checkpoints.generation import File, Files
from spin_agent.jobs.checkpoints.judge import Activity
from spin_agent.jobs.checkpoints.tree import Tree
from spin_agent.jobs.checkpoints.writers import Writers
from spin_agent.jobs.checkpoints.writes import Writes
from spin_agent.shared.manifest import ancestors, folders_of
from spin_agent.sync.moving import nearest_folder

_BETWEEN_LOOKS = 0.02
_IDLE = 1.0
_SCANNING_SHARE = 0.005  # of one core, when there is no inotify
_AT_REST = 2.0  # seconds without a change, after which a file is taken to be closed where there is no /proc
_CLOSE_DUE = 10.0  # seconds for which inotify's report of a close is awaited; none follows a `truncate` by name


def stamp(status: os.stat_result) -> tuple[int, int]:
    """Not the inode or ctime, which a restore, a rename or a new hard link would change."""
    return 0 if stat.S_ISLNK(status.st_mode) else status.st_size, status.st_mtime_ns


def is_unchanged(file: File | None, status: os.stat_result | None) -> bool:
    return file is not None and status is not None and stamp(status) == (file.size, file.mtime)


class Watcher:
    """Hold `changed` to call `look` or to read the attributes. It is notified when the activity changes."""

    def __init__(self, tree: Tree, restored: Files) -> None:
        self.changed = threading.Condition()
        self.moves: list[tuple[str, str | None]] = []  # of folders, since the last generation
        self.writes = Writes(functools.lru_cache(maxsize=1 << 15)(functools.partial(names.series, tree.places)))
        self.activity: Activity = self.writes.activity()
        self._tree, self._writers = tree, Writers()
        self._folders: set[str] = set()
        self._emptied: set[str] = set()  # folders from which a file has been removed
        self._closed: dict[str, bool] = {}  # files to examine, and whether each was renamed into place
        self._written_at: dict[str, float] = {}  # the open files whose writes inotify has reported
        self._unsure = False  # some open files were found by a scan, and may have been closed before it
        self._checked_at = self._scan_at = 0.0
        self._inotify: inotify.Inotify | None = None
        with contextlib.suppress(OSError):
            self._inotify = inotify.Inotify()
        self._watch_above()
        self.files = tree.scan(entering=self._enter)
        for path, status in sorted(self.files.items(), key=lambda item: item[1].st_mtime_ns):
            is_log = restored[path].is_log if path in restored else names.is_log(path)
            self.writes.found(path, status.st_size, is_log)

    def run(self) -> None:
        while True:
            source = self._inotify
            with contextlib.suppress(OSError):  # `end` has closed it
                poll = select.poll()
                if source:
                    poll.register(source.descriptor, select.POLLIN)
                poll.poll(1000 * (_IDLE if source else _IDLE / 4))
            with self.changed:
                if self.activity["ending"]:
                    return
                before = self.activity
                self.look()
                is_saving = self.activity["changes"] != before["changes"]
            # While a file is open, its closing must be seen at once, to tell it from a death that follows.
            time.sleep(_BETWEEN_LOOKS / 10 if self.writes.open or is_saving else _BETWEEN_LOOKS)

    def await_change(self, known: Activity, timeout: float) -> Activity:
        """Changes to logs do not end the wait, since a busy log is not worth a report for each line."""
        with self.changed:
            self.changed.wait_for(
                lambda: self.activity["changes"] != known["changes"] or self.activity["ending"], timeout
            )
            return self.activity

    def look(self, at_once: bool = False) -> None:
        """Bring the attributes up to date. Without inotify that is costly, and waits its turn unless `at_once`."""
        if self.activity["ending"]:
            return
        now = time.monotonic()
        self._scan_at = 0.0 if at_once else self._scan_at
        self._catch_up(now)
        if self.writes.open and (self._unsure or now >= self._checked_at + _IDLE):
            self._check_open_files(now)
        has_died = self._writers.has_lost_one(bool(self.writes.open or self._closed))
        self._examine(has_died, now)
        self.writes.pass_time(now, has_died)
        self._publish()

    def delete(self, files: Files) -> None:
        """Delete the unchanged ones of these files, and folders that are left empty. It counts as no change.

        If the script opens one of them between the check and the deletion, that one save is incomplete.
        """
        self.look(at_once=True)
        deleted = [
            path
            for path, file in files.items()
            if is_unchanged(file, self._tree.status(path)) and path not in self.writes.open
        ]
        for path in deleted:
            os.unlink(self._tree.locate(path))
            self.files.pop(path, None)
            self.writes.forget(path)
        emptied = self._tree.remove_empty(folders_of(deleted))
        self._folders.difference_update(emptied)
        self._emptied.difference_update(emptied)
        self._catch_up(time.monotonic(), own_deletions={*deleted, *emptied})

    def end(self, succeeded: bool, was_killed: bool) -> None:
        """Call this once no process is left."""
        with self.changed:
            now = time.monotonic()
            self._catch_up(now)
            self._rescan(None, now)  # inotify does not report writes through a memory map
            for path in list(self.writes.open):
                self._close(path, False, now)
            self._examine(True, now)
            self.writes.end(succeeded, was_killed, now)
            self._stop_inotify()
            self._publish()

    def _publish(self) -> None:
        writes, known = self.writes, self.activity
        if (writes.changes, writes.log_changes) != (known["changes"], known["log_changes"]) or writes.ending:
            self.activity = writes.activity()
            self.changed.notify_all()

    def _catch_up(self, now: float, own_deletions: Container[str | None] = ()) -> None:
        if not self._inotify:
            if now >= self._scan_at:
                self._rescan(None, now)
                self._scan_at = now + (time.monotonic() - now) / _SCANNING_SHARE
            return
        source, touched, origins = self._inotify, set(), {}
        for event in map(source.resolve, source.read()):
            path = self._tree.name(event.path)
            if event.mask & inotify.DELETE and path in own_deletions:
                continue
            if event.mask & inotify.OVERFLOW or (path is None and self._leads_to_a_root(event.path)):
                self._watch_above()
                self._rescan(None, now)
            elif path and event.mask & inotify.IS_FOLDER:
                if event.mask & (inotify.MOVED_FROM | inotify.DELETE):
                    # Removing an empty folder says nothing about what other nodes have in theirs.
                    if event.mask & inotify.MOVED_FROM or path in self._emptied:
                        origins[event.cookie] = len(self.moves)
                        self.moves.append((path, None))
                    self._leave(path, now)
                else:
                    if event.cookie and event.cookie in origins:
                        self.moves[origins[event.cookie]] = (self.moves[origins[event.cookie]][0], path)
                    self._rescan(path, now, is_renamed=bool(event.mask & inotify.MOVED_TO))
            elif path:
                touched.add(path)
                self._note(event.mask, path, now)
        for path in touched:
            self._update(path)

    def _note(self, mask: int, path: str, now: float) -> None:
        if mask & (inotify.MOVED_FROM | inotify.DELETE):
            self._remove(path, now)
            return
        if not mask & inotify.CLOSE_WRITE:
            self.writes.modified(path, now)
            self._written_at[path] = now
        if mask & (inotify.CLOSE_WRITE | inotify.MOVED_TO):
            self._close(path, bool(mask & inotify.MOVED_TO), now)
        elif mask & inotify.CREATE:  # nothing closes a link
            status = self._tree.status(path)
            if status and (status.st_nlink > 1 or not stat.S_ISREG(status.st_mode)):
                self._close(path, True, now)

    def _update(self, path: str) -> None:
        status = self._tree.status(path)
        if status and self._tree.is_saved(path, status):
            self.files[path] = status
        elif status and not stat.S_ISDIR(status.st_mode):
            self.files.pop(path, None)

    def _close(self, path: str, is_renamed: bool, now: float) -> None:
        self._written_at.pop(path, None)
        if path in self.writes.open or path in self.writes.logs:
            self.writes.closed(path, now)
            self._closed[path] = is_renamed

    def _remove(self, path: str, now: float) -> None:
        self.files.pop(path, None)
        self._emptied.update(ancestors(path))
        self._closed.pop(path, None)
        self._written_at.pop(path, None)
        self.writes.removed(path, now)

    def _examine(self, has_died: bool, now: float) -> None:
        for path, is_renamed in self._closed.items():
            if path not in self.writes.open:
                with contextlib.suppress(OSError):  # it is a link, or is gone again
                    content, has_grown = formats.inspect(self._tree.locate(path), self.writes.earlier(path))
                    self.writes.examine(path, content, has_grown, is_renamed, has_died, now)
        self._closed.clear()

    def _check_open_files(self, now: float) -> None:
        doubted = {path: self.files.get(path) for path in self.writes.open}
        self._unsure, self._checked_at = False, now
        really_open = self._writers.open_files()
        self._scan_at = 0.0
        self._catch_up(now)  # so that a close that was under way is not counted twice
        for path, before in doubted.items():
            status, place = self._tree.status(path), self._tree.locate(path)
            if path not in self.writes.open or status is None:
                continue
            idle = time.time() - status.st_mtime
            if (idle < _AT_REST) if really_open is None else (place in really_open):
                with contextlib.suppress(OSError):
                    is_appending = bool(really_open and really_open[place])
                    self.writes.held_open(path, formats.inspect(place)[0], is_appending, idle, now)
            elif before and stamp(before) == stamp(status) and not self._awaits_close(path, now):
                self._close(path, False, now)

    def _awaits_close(self, path: str, now: float) -> bool:
        """/proc misses a writer outside the job or in a container. Closing its file early would count it twice."""
        return self._inotify is not None and path in self._written_at and now < self._written_at[path] + _CLOSE_DUE

    # Folders.

    def _rescan(self, below: str | None, now: float, is_renamed: bool = False) -> None:
        known, self._folders = self._folders, set() if below is None else self._folders
        found = self._tree.scan(below, self._enter)
        if below is None:
            for path in self._known() - found.keys():
                self._remove(path, now)
            self.moves += [(folder, None) for folder in sorted(known & self._emptied - self._folders)]
        for path, status in found.items():
            if path not in self.files or stamp(self.files[path]) != stamp(status):
                self.files[path] = status
                self.writes.modified(path, now)
                if is_renamed:
                    self._close(path, True, now)
                self._unsure = self._unsure or path in self.writes.open

    def _known(self) -> set[str]:
        """A file is in `files` only once all the events that were read with its own have been dealt with."""
        return {*self.files, *self.writes.open, *self._closed}

    def _enter(self, folder: str) -> None:
        self._folders.add(folder)
        self._watch(self._tree.locate(folder))

    def _leave(self, folder: str, now: float) -> None:
        self._folders.discard(folder)
        self.writes.changes += 1
        for path in sorted(path for path in self._known() if path.startswith(f"{folder}/")):
            self._remove(path, now)
        self._emptied.discard(folder)

    def _watch_above(self) -> None:
        """Watch for the roots themselves to be made, replaced or deleted."""
        for place in self._tree.places.values():
            watched = None
            while (folder := nearest_folder(os.path.dirname(place))) != watched:
                self._watch(watched := folder)
            self._watch(os.path.dirname(folder))

    def _leads_to_a_root(self, place: str) -> bool:
        return bool(place) and any(top.startswith(f"{place}/") for top in self._tree.places.values())

    def _watch(self, place: str) -> None:
        try:
            if self._inotify:
                self._inotify.watch(place)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError:  # the user's watches are used up
            self._stop_inotify()

    def _stop_inotify(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None
