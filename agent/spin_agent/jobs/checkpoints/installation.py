"""Making the paths on one node hold exactly the files of a generation. All nodes stage before any applies.

Nothing is destroyed that the generation has not replaced: other files are moved to `.spin/aside/`.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from typing import Container, Mapping

from spin_agent.jobs.checkpoints import names
from spin_agent.jobs.checkpoints.calls import Check, in_parallel
from spin_agent.jobs.checkpoints.generation import File, Files
from spin_agent.jobs.checkpoints.tree import Tree
from spin_agent.jobs.checkpoints.watcher import is_unchanged, stamp
from spin_agent.shared import manifest, records
from spin_agent.shared.chunks import ChunkIndex, read_chunk
from spin_agent.shared.staging import Staging
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.moving import move

_THREADS = 4


class Installation:
    def __init__(
        self,
        tree: Tree,
        stage: str,
        wanted: Files,
        known: Files,
        logs: Container[str],
        pushed: Container[str],
        check: Check,
    ) -> None:
        """`known` describes files that were on this disk, and that can be trusted if they look unchanged."""
        self._tree, self._stage, self._wanted, self._known = tree, stage, wanted, known
        self._folders: list[str] = []
        self._found = tree.scan(entering=self._folders.append)
        self._kept = {path for path in self._found if path not in wanted and (path in logs or names.is_log(path))}
        self._kept -= known.keys()  # the script has deleted that log on another node
        self._kept.update(path for path in self._found if path in pushed and path not in wanted)

        def compare(path: str) -> None:
            if self._is_as_wanted(path, check):
                self._kept.add(path)

        in_parallel(self._found.keys() & wanted.keys(), compare, _THREADS)
        self.lacking = {path: file for path, file in wanted.items() if path not in self._kept}
        self.staging = Staging(stage, {path: file.entry for path, file in self.lacking.items()})
        self.donors = ChunkIndex()
        for path, file in (*self.lacking.items(), *known.items()):  # a torn file has some right chunks too
            if path in self._found:
                self.donors.add_file(tree.locate(path), file.entry)
        if self.lacking:
            self.staging.begin()

    def _is_as_wanted(self, path: str, check: Check) -> bool:
        file, known, status = self._wanted[path], self._known.get(path), self._found[path]
        if stat.S_ISLNK(status.st_mode) or file.kind == manifest.LINK:
            return file.kind == manifest.LINK and self._tree.link_target(path) == file.data
        if known and is_unchanged(known, status) and not (file.is_log and status.st_size > file.size):
            return known.data == file.data
        if status.st_size < file.size or (status.st_size > file.size and not file.is_log):
            return False  # a log may have gone on, as it would have on a shared disk
        for name, offset, size in file.entry.chunks():
            check()
            if read_chunk(name, self._tree.locate(path), offset, size) is None:
                return False
        return True

    def apply(self, aside: str, replaced: Mapping[str, File], was_interrupted: bool) -> list[str]:
        """Return the paths that were set aside. Those that are as in `replaced` are older saves, and are deleted."""
        tree, moved = self._tree, []

        def set_aside(path: str) -> None:
            move(tree.locate(path), f"{aside}/{path}")
            moved.append(path)

        displaced = sorted(self._found.keys() - self._kept)
        for path in displaced:
            if not is_unchanged(replaced.get(path), self._found[path]):
                set_aside(path)
            elif path not in self._wanted:
                records.remove(tree.locate(path))
        # A script takes an empty `checkpoint-300/` for its newest save.
        emptied = self._folders if was_interrupted else manifest.folders_of(displaced)
        tree.remove_empty(emptied)
        for path, file in self.lacking.items():
            tree.install(self.staging.staged(path), path, file, set_aside)
        remove_tree(self._stage)
        self._set_times(manifest.folders_of([*displaced, *self.lacking]))
        return moved

    def _set_times(self, changed_folders: set[str]) -> None:
        """Scripts find their newest save by the times of files and folders, so those must be alike on all nodes."""
        newest: dict[str, int] = {}
        for path, file in self._wanted.items():
            for folder in changed_folders.intersection(manifest.ancestors(path)):
                newest[folder] = max(newest.get(folder, 0), file.mtime)
            if path in self._kept:
                size, mtime = stamp(self._found[path])
                if size == file.size and mtime != file.mtime:
                    newest[path] = file.mtime
        for path, mtime in newest.items():
            if self._tree.root_of(path):
                with contextlib.suppress(PermissionError):
                    os.utime(self._tree.locate(path), ns=(time.time_ns(), mtime), follow_symlinks=False)
