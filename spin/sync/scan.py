"""Reading a local tree into a manifest, hashing only the files that have changed."""

from __future__ import annotations

import functools
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from spin.cache import CacheFile
from spin.errors import SpinError
from spin.reporter import Reporter
from spin.sync.ignore import Ignore, Rule
from spin_agent.sync.manifest import (
    MAX_FILES,
    MAX_PATH,
    RACY_NS,
    UNREAD,
    Entry,
    Manifest,
    Unsteady,
    read_entry,
    signature,
)


@dataclass
class Tree:
    """What a walk saw. No file has been read."""

    root: str
    files: dict[str, os.stat_result] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    ignored: dict[str, Rule] = field(default_factory=dict)
    special: list[str] = field(default_factory=list)  # sockets, FIFOs and devices


def walk(root: Path, ignore: Ignore | None, start: str = "") -> Tree:
    tree = Tree(str(root))
    unvisited = [start]
    while unvisited:
        folder = unvisited.pop()
        try:
            unvisited += _list_folder(tree, folder, ignore)
        except OSError as error:
            # A project that has gone is not an empty one, which would delete every file on the nodes.
            if folder == start or not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise _unreadable(folder or tree.root, error) from None
        if len(tree.files) > MAX_FILES:
            cause = f"there are over {MAX_FILES:,} files to send, many of them in {folder.partition('/')[0] or '.'}"
            raise SpinError(cause, "Add data sets to .spinignore, or pack them into archives.")
    return tree


def _list_folder(tree: Tree, folder: str, ignore: Ignore | None) -> list[str]:
    with os.scandir(f"{tree.root}/{folder}") as listing:
        items = list(listing)
    tree.folders.append(folder)
    if ignore:
        ignore.enter(folder, any(item.name == ignore.filename for item in items))
    prefix = f"{folder}/" if folder else ""
    inner = []
    for item in items:
        path, is_folder = prefix + item.name, item.is_dir(follow_symlinks=False)
        if ignore and (rule := ignore.rule_for(path, is_folder)):
            tree.ignored[f"{path}/" if is_folder else path] = rule
        elif len(path) > MAX_PATH // 4 and len(os.fsencode(path)) > MAX_PATH:
            raise SpinError(f"{path[:80]}... is longer than {MAX_PATH} bytes", "Shorten it, or ignore it.")
        elif is_folder:
            inner.append(path)
        else:
            try:
                status = item.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                tree.files[path] = status
            else:
                tree.special.append(path)
    return inner


class Hasher:
    """Remembers each file's entry under its size, mtime, ctime and inode."""

    def __init__(self, *key: object) -> None:
        self._cache = CacheFile("hashes", *key)

    @functools.cached_property
    def _known(self) -> dict[str, list[object]]:
        return dict(self._cache.read().get("files", {}))

    def unread_bytes(self, tree: Tree) -> int:
        return sum(status.st_size for path, status in tree.files.items() if self._lookup(path, status) is None)

    def manifest(self, tree: Tree, reporter: Reporter) -> Manifest:
        entries = {path: self._lookup(path, status) for path, status in tree.files.items()}
        unread = [path for path, entry in entries.items() if entry is None]
        changed = not self._known.keys() <= entries.keys()
        if changed:
            self._known = {path: value for path, value in self._known.items() if path in entries}
        with reporter.progress("reading", sum(tree.files[path].st_size for path in unread)) as advance:
            for path in unread:
                entries[path] = self._read(tree.root, path, advance)
                changed = changed or path in self._known
        if changed:
            self._cache.write({"files": self._known})
        return {path: entries[path] for path in sorted(entries) if entries[path]}  # type: ignore[misc]

    def forget(self, path: str) -> None:
        self._known.pop(path, None)

    def _lookup(self, path: str, status: os.stat_result) -> Entry | None:
        known = self._known.get(path)
        return Entry._make(known[4:]) if known and tuple(known[:4]) == signature(status) else None

    def _read(self, root: str, path: str, advance: Callable[[int], None]) -> Entry | None:
        self.forget(path)
        began = time.time_ns()
        try:
            entry, status = read_entry(f"{root}/{path}")
        except FileNotFoundError:
            return None
        except Unsteady as error:
            raise SpinError(Unsteady(path).cause, error.next_step) from None
        except OSError as error:
            raise _unreadable(path, error) from None
        if entry is UNREAD:  # it has become a folder or a FIFO since the walk
            return None
        if began - status.st_ctime_ns > RACY_NS:
            self._known[path] = [*signature(status), *entry]
        advance(entry.size)
        return entry


def _unreadable(path: str, error: OSError) -> SpinError:
    return SpinError(f"{path} cannot be read: {error.strerror}", "Mend that, or add it to .spinignore.")
