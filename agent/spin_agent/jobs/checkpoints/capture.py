"""Copying files into the store before the script can overwrite them. Training is never paused for it.

The files are first *pinned* by hard links, which keep them if the script renames or deletes them. A write in place
still shows, in the size or time that is checked after every chunk, and the capture is then given up.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from typing import Container, Mapping, NamedTuple

from spin_agent.jobs.checkpoints.calls import Check, in_parallel
from spin_agent.jobs.checkpoints.generation import Changes, File, Files
from spin_agent.jobs.checkpoints.judge import Activity
from spin_agent.jobs.checkpoints.store import Store
from spin_agent.jobs.checkpoints.tree import Tree
from spin_agent.jobs.checkpoints.watcher import Watcher, is_unchanged, stamp
from spin_agent.shared import manifest
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import CHUNK_SIZE
from spin_agent.sync.disk_scan import remove_tree

CHANGED = "changed"
_FOR_A_PAUSE = 1.0  # seconds to wait for a moment in which nothing is being written
_THREADS = min(os.cpu_count() or 1, 4)


class Source(NamedTuple):
    place: str
    status: os.stat_result
    is_log: bool
    target: str | None  # of a link


class Capture(NamedTuple):
    activity: Activity
    changes: Changes
    moves_seen: int


def capture(watcher: Watcher, tree: Tree, store: Store, baseline: Files, only_logs: bool, check: Check) -> Capture:
    """Store what differs from `baseline`."""
    if not only_logs:
        tree.refuse_stray_links()
    pins, deadline = f"{store.data}/pins", time.monotonic() + _FOR_A_PAUSE
    try:
        with watcher.changed:
            while not (pinned := _pin(watcher, tree, pins, baseline, only_logs)):
                if time.monotonic() >= deadline or watcher.activity["ending"]:
                    raise _changed(watcher.activity["unfinished"] or "a file")
                watcher.changed.wait(0.02)
        empty, sources = pinned
        return empty._replace(changes=empty.changes._replace(written=read_files(sources, store, check)))
    finally:
        remove_tree(pins)


def _pin(
    watcher: Watcher, tree: Tree, pins: str, baseline: Files, only_logs: bool
) -> tuple[Capture, dict[str, Source]] | None:
    """Return a capture that lacks its files, and where to read them. None if the script is writing."""
    watcher.look(at_once=True)
    activity, logs = watcher.activity, watcher.writes.logs
    if activity["unfinished"] and not only_logs:
        return None
    remove_tree(pins)
    with contextlib.suppress(OSError):
        os.mkdir(pins, 0o700)
    sources: dict[str, Source] = {}
    for path, status in watcher.files.items():
        if not is_unchanged(baseline.get(path), status) and (path in logs or not only_logs):
            place = f"{pins}/{len(sources)}"
            try:
                os.link(tree.locate(path), place, follow_symlinks=False)
            except OSError:  # it is on another file system, or the disk is full
                place = tree.locate(path)
            sources[path] = _source(tree, path, status, logs)._replace(place=place)
    if only_logs:
        return Capture(activity, Changes({}), 0), sources
    moved = [(old, new) for old, new in watcher.moves if tree.status(old) is None]
    found = Capture(activity, Changes({}, sorted(baseline.keys() - watcher.files.keys()), moved), len(watcher.moves))
    watcher.look(at_once=True)
    return (found, sources) if watcher.activity["changes"] == activity["changes"] else None


def sources_in_place(tree: Tree, statuses: Mapping[str, os.stat_result], logs: Container[str]) -> dict[str, Source]:
    return {path: _source(tree, path, status, logs) for path, status in statuses.items()}


def _source(tree: Tree, path: str, status: os.stat_result, logs: Container[str]) -> Source:
    target = tree.link_target(path) if stat.S_ISLNK(status.st_mode) else None
    return Source(tree.locate(path), status, path in logs, target)


def read_files(sources: Mapping[str, Source], store: Store, check: Check) -> Files:
    """Hash the files, and store them while there is room. If there is none, peers can still read them in place."""
    store.reserve = max(store.reserve, sum(source.status.st_size for source in sources.values()))
    digests: dict[tuple[str, int], str] = {}
    gone: set[str] = set()
    is_full = False

    def read(part: tuple[str, int]) -> None:
        nonlocal is_full
        check()
        if (data := _read_part(sources[part[0]], part[1])) is None:
            if not sources[part[0]].is_log:
                raise _changed(part[0])
            gone.add(part[0])  # it was rotated
            return
        name = digests[part] = manifest.digest(data)
        if not is_full and store.lacks(name):
            try:
                store.put(name, data)
            except (OSError, AgentError):  # the leader hears why when it asks this node to hold them
                is_full = True

    regular = {path: source.status for path, source in sources.items() if stat.S_ISREG(source.status.st_mode)}
    by_size = sorted(regular, key=lambda path: regular[path].st_size)  # small files are the soonest to be rewritten
    in_parallel(((path, at) for path in by_size for at in range(0, regular[path].st_size, CHUNK_SIZE)), read, _THREADS)
    files = {}
    for path in sources.keys() - gone:
        _, status, is_log, target = sources[path]
        if path in regular:
            kind = manifest.EXECUTABLE if status.st_mode & stat.S_IXUSR else manifest.FILE
            data = "".join(digests[path, at] for at in range(0, status.st_size, CHUNK_SIZE))
        elif target:
            kind, data = manifest.LINK, target
        else:
            raise _changed(path)
        size, mtime = stamp(status)
        files[path] = File(kind, size, data, stat.S_IMODE(status.st_mode), mtime, is_log)
    return files


def _read_part(source: Source, offset: int) -> bytes | None:
    """Return one chunk, or None if the file has changed."""
    size = min(CHUNK_SIZE, source.status.st_size - offset)
    try:
        descriptor = os.open(source.place, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        data = os.pread(descriptor, size, offset)
        is_intact = source.is_log or stamp(os.fstat(descriptor)) == stamp(source.status)
    finally:
        os.close(descriptor)
    return data if is_intact and len(data) == size else None


def _changed(path: str) -> AgentError:
    return AgentError(f"{path} is written again before it can be copied", "Save less often, or to new names.", CHANGED)
