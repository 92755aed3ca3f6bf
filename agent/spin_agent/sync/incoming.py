"""Checkpoints that come from other nodes, for a job that is about to resume.

They replace what is under their paths in the workspace. An isolated job has no folder yet, so its checkpoints wait in
a staged tree until the folder is made.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterator, Mapping, Sequence

from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.manifest import Entry, Manifest
from spin_agent.shared.operations.sync import Applied
from spin_agent.shared.staging import Staging
from spin_agent.sync.disk_scan import TORN, DiskScan, remove_tree, walk
from spin_agent.sync.moving import OWN, move, new_aside, private_folder
from spin_agent.sync.workspace import Workspace


class Incoming:
    def __init__(self, workspace: Workspace, folder: str | None, paths: Sequence[str], wanted: Manifest) -> None:
        manifest.check_paths(wanted, wanted)
        if strays := [path for path in wanted if not manifest.is_within(path, paths)]:
            raise AgentError(f"{strays[0]!r} is not under the job's checkpoint paths")
        self._workspace, self._folder, self._paths, self._wanted = workspace, folder, paths, wanted
        self._root = staged_tree(workspace, folder) if folder else workspace.root
        self._lacking = {path: entry for path, entry in wanted.items() if not _holds(f"{self._root}/{path}", entry)}
        self._private = private_folder(workspace.private, [f"{self._root}/{path}" for path in paths])
        self.staging = Staging(f"{self._private}/stage/resume", self._lacking)

    def apply(self, times: Mapping[str, int]) -> Applied:
        """Files keep their times, since some scripts take the newest file for the last save."""
        if self.staging.missing_bytes:
            raise AgentError("content is still missing", "Run it again.")
        os.makedirs(self._root, exist_ok=True)
        aside = new_aside(self._private)
        present = {} if self._folder else written(self._workspace, None, self._paths)
        moved = [path for path in present if path in self._lacking or path not in self._wanted]
        for path in moved:
            move(f"{self._root}/{path}", f"{aside}/{path}")
        for folder in sorted(manifest.folders_of(moved), key=len, reverse=True):  # an empty one could pass for a save
            with contextlib.suppress(OSError):
                os.rmdir(f"{self._root}/{folder}")
        for path in self._lacking:
            if path in times:
                os.utime(self.staging.staged(path), ns=(times[path], times[path]), follow_symlinks=False)
            move(self.staging.staged(path), f"{self._root}/{path}")
        if self._lacking:
            records.sync_disk(self._root)
        return {"moved": moved, "aside": aside if moved else None}


def written(workspace: Workspace, job: str | None, paths: Sequence[str]) -> dict[str, os.stat_result]:
    """What is under these paths in a job's folder, apart from pushed files that nobody has changed."""
    folder, inputs = workspace.folder_of(job), workspace.inputs_of(job)
    found = {path: status for top in paths for path, status in _under(folder, top) if f"/{OWN}" not in path}
    scan = DiskScan(folder, inputs, {}, {})
    scan.look_at(path for path in found if path in inputs.files)
    pushed = {path for path, entry in scan.found.items() if entry is TORN or entry.same_bytes(inputs.files.get(path))}
    return {path: status for path, status in found.items() if path not in pushed}


def staged_tree(workspace: Workspace, folder: str) -> str:
    if not folder.isalnum():
        raise AgentError(f"{folder!r} does not name a job's folder")
    return f"{workspace.private}/stage/for-{folder}"


def move_in(workspace: Workspace, spec: Spec, node: str, folder: str) -> list[str]:
    """Move the checkpoints that were brought for an isolated job into `folder`. Return their paths."""
    own = [path for path in spec["carried"] if not manifest.is_within(path, spec["shared"])]
    if not own:
        return []
    tree = staged_tree(workspace, spec["folder"])
    if not os.path.isdir(tree) and spec["checkpoints"] and node in spec["members"][: spec["size"]]:
        raise AgentError("the checkpoints that were brought for this job are not here", "Run it again.")
    paths = [path for path, _ in walk(tree, "")]
    for path in paths:
        move(f"{tree}/{path}", f"{folder}/{path}")
    remove_tree(tree)
    return paths


def _under(folder: str, path: str) -> Iterator[tuple[str, os.stat_result]]:
    if os.path.isdir(f"{folder}/{path}"):
        yield from walk(folder, path)
    elif os.path.lexists(f"{folder}/{path}"):
        yield path, os.lstat(f"{folder}/{path}")


def _holds(path: str, entry: Entry) -> bool:
    try:
        may_match = entry.kind == manifest.LINK or os.lstat(path).st_size == entry.size
        return may_match and manifest.read_entry(path)[0].same_bytes(entry)
    except (OSError, AgentError):
        return False
