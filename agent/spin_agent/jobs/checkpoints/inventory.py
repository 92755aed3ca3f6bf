"""What a node brings to a job that is starting: the files under the paths that no earlier generation accounts for."""

from __future__ import annotations

import os
from typing import Collection, Mapping

from spin_agent.jobs.checkpoints import names
from spin_agent.jobs.checkpoints.calls import Check
from spin_agent.jobs.checkpoints.capture import read_files, sources_in_place
from spin_agent.jobs.checkpoints.generation import Changes, Files
from spin_agent.jobs.checkpoints.store import Store
from spin_agent.jobs.checkpoints.tree import Tree
from spin_agent.jobs.checkpoints.watcher import is_unchanged
from spin_agent.sync.workspace import Workspace

_ONE_SAVE_NS = 120 * 10**9  # the ranks finish one save within this time, by their own clocks


def take(tree: Tree, store: Store, epoch: int | None, margin: float, check: Check) -> Changes:
    """Return the changes since this node's own record, or all files if there is no generation to start from.

    That one has the `epoch`. `margin` is how long a job can go on writing after its supervisor has died.
    """
    found, record = tree.scan(), store.newest()
    if record is None or epoch is None:
        return Changes(_read(tree, store, found, check))
    # A node that missed later saves can only have deleted what is out of date.
    is_current = record.generation.order[0] == epoch
    if record.is_final:
        given = {path: file for path, file in record.generation.view(record.rank).items() if tree.root_of(path)}
        differing = {path: status for path, status in found.items() if not is_unchanged(given.get(path), status)}
        written = _read(tree, store, differing, check)
        edited = {path: file for path, file in written.items() if path not in given or given[path].data != file.data}
        return Changes(edited, sorted(given.keys() - found.keys()) if is_current else [])
    # The earlier job broke off. What it wrote after its last generation may be torn; what came later is the user's.
    ended, had_files = store.last_activity()
    later = {path: status for path, status in found.items() if status.st_mtime > ended + margin}
    emptied = set(had_files).intersection(tree.places).difference(map(tree.root_of, found)) if is_current else set()
    return Changes(_read(tree, store, later, check), sorted(emptied), [(root, None) for root in emptied])


def pushed(workspace: Workspace, files: Files) -> list[str]:
    """Those of these files that a push or a `copy` put here. Another node's own version of one is the newer."""
    ledgers = [workspace.pushed.read().files, workspace.copied.read().written()]
    return [path for path, file in files.items() if any(file.entry.same_bytes(one.get(path)) for one in ledgers)]


def without_stale_copies(changes: Mapping[int, Changes], pushed: Mapping[int, Collection[str]]) -> dict[int, Changes]:
    """Of several files at one path, keep those that a job wrote last. Ranks that saved together each keep their own."""
    newest: dict[str, tuple[bool, int]] = {}
    for rank, change in changes.items():
        for path, file in change.written.items():
            newest[path] = max(newest.get(path, (False, 0)), (path not in pushed[rank], file.mtime))

    def current(rank: int) -> Files:
        files = changes[rank].written.items()
        return {
            path: one for path, one in files if (path not in pushed[rank], one.mtime + _ONE_SAVE_NS) >= newest[path]
        }

    return {rank: change._replace(written=current(rank)) for rank, change in changes.items()}


def _read(tree: Tree, store: Store, statuses: Mapping[str, os.stat_result], check: Check) -> Files:
    reserve = store.reserve
    try:
        return read_files(sources_in_place(tree, statuses, set(filter(names.is_log, statuses))), store, check)
    finally:
        store.reserve = reserve  # these are many saves, and say nothing of the size of the next
