"""Removing what interrupted starts and transfers have left on a node. A job's outputs are never removed."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import os
import time
from typing import Callable, Collection

from spin_agent.jobs.folder import all_folders
from spin_agent.jobs.submit import isolation
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths, is_listening
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.lock import Held, is_held
from spin_agent.sync.workspace import Workspace

_PARTS = ("", ".json", ".lock", ".users")
_LONGEST_RECORDING, _LONGEST_START = 60.0, 3600.0  # seconds


def age(path: str) -> float:
    """Seconds since a path changed; 0 if it has just gone."""
    try:
        return max(time.time() - os.lstat(path).st_mtime, 0.0)
    except FileNotFoundError:
        return 0.0


def claimed_folders(node_paths: NodePaths, but: Collection[str] = ()) -> Callable[[str], bool]:
    """Return a test of whether any job with a record in this home, other than `but`, may use an isolated folder."""

    @functools.lru_cache(maxsize=None)
    def claims(everyones: bool) -> set[str | None]:
        """None stands for a record that cannot be read, and so may claim any."""
        names: set[str | None] = set()
        for node in node_paths.neighbours() if everyones else [node_paths]:
            for folder in all_folders(node):
                if os.path.basename(folder.path) not in but:
                    try:
                        names.add(folder.spec()["folder"])
                    except AgentError as error:
                        if error.code != "unknown-job":
                            names.add(None)
        return names

    # This node's records first, since a home can hold those of a thousand others.
    return lambda name: any(not claims(everyones).isdisjoint([name, None]) for everyones in (False, True))


def remove_unstarted(node_paths: NodePaths, older_than: float) -> int:
    """Remove the records of jobs that were prepared and never started."""
    freed = 0
    for folder in all_folders(node_paths):
        with contextlib.suppress(AgentError):  # an unreadable record stays, and every listing names it
            if folder.state() is None and age(folder.path) >= min(older_than, _LONGEST_RECORDING):
                records.read_record(f"{folder.path}/spec.json")
                if not is_listening(node_paths.socket(os.path.basename(folder.path))):
                    freed += remove_tree(folder.path)
    return freed


def copy_users(node_paths: NodePaths, workspace: Workspace) -> list[str]:
    """The members of the isolated folders that have no job here. One of them may have it."""
    names, claimed = set(), claimed_folders(node_paths)
    for name in _isolated_folders(workspace):
        record = f"{workspace.job_folder(name)}.json"
        if os.path.exists(record) and not claimed(name):
            with contextlib.suppress(AgentError):  # `remove_copies` reports it
                names.update((records.read_record(record) or {}).get("members", ()))
    return sorted(names)


def _isolated_folders(workspace: Workspace) -> list[str]:
    present = glob.glob(f"{glob.escape(workspace.private)}/jobs/*")
    return sorted({os.path.basename(path).partition(".")[0] for path in present})


def remove_copies(
    node_paths: NodePaths, workspace: Workspace, older_than: float, asked: Collection[str], needed: Collection[str]
) -> tuple[int, list[str]]:
    """Remove isolated folders that are half made or belong to no job. Return the bytes, and those kept for outputs."""
    freed, strays = 0, []
    claimed = claimed_folders(node_paths)
    for name in _isolated_folders(workspace):
        folder = workspace.job_folder(name)
        if is_held(f"{folder}.lock"):
            continue
        if not is_held(f"{workspace.private}/apply.lock"):  # an earlier release copies under this one
            freed += remove_tree(f"{folder}.tmp")
        if name in needed or not any(os.path.lexists(folder + part) for part in _PARTS) or claimed(name):
            continue
        record = records.read_record(f"{folder}.json") or {}
        if not set(record.get("members", ())) <= set(asked):  # a node that was not asked may be running it
            continue
        if record and age(f"{folder}.json") < (min(older_than, _LONGEST_START) if "members" in record else older_than):
            continue
        if os.path.isdir(folder) and any(workspace.outputs(name, record.get("shared", []))):
            strays.append(folder)
        else:
            freed += isolation.discard(workspace, name) + remove_tree(f"{folder}.lock")
    return freed, strays


def clear_stage(workspace: Workspace) -> int:
    """Remove staged files, unless a transfer is going on."""
    stage, freed = f"{workspace.private}/stage", 0
    staged = glob.glob(f"{glob.escape(stage)}/*/*")
    while os.path.isdir(stage):
        try:
            with workspace.transfer_lock("a clean-up", wait=0):
                return freed + remove_tree(stage)
        except Held:
            break
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if not staged:
                break
            freed += remove_tree(staged.pop())  # there is no space for the lock, so nobody has it
    return freed
