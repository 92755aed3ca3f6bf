"""An isolated job's folder: its outputs, links to the `shared` paths, and its own copy of frozen code.

`prepare` freezes the code and makes the folder. The code is in it only while the job runs (see sync/job_code.py), so a
job that waits or has ended holds no copy.
"""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Container, Sequence

from spin_agent.jobs.submit import inheritance
from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import NodeParams, Spec
from spin_agent.shared.paths import NodePaths
from spin_agent.sync import incoming, job_code
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.frozen import Base
from spin_agent.sync.job_code import JobCode
from spin_agent.sync.lock import Held
from spin_agent.sync.workspace import Workspace

_NAMED_OUTPUTS = 8
_PARTS = (".lock", ".tmp", "", ".json")  # of a job's folder. One of them is there from its first moment
_STARTING = "a job that is starting"


def prepare(workspace: Workspace, spec: Spec, shared_folders: Sequence[str], node_paths: NodePaths) -> list[str]:
    """Check the snapshot, and make an isolated job's folder. Return the workspace's outputs that it will not see."""
    if not spec["frozen"]:
        _check_workspace(workspace)
    if not spec["isolate"]:
        with workspace.apply_lock(_STARTING):
            _check_snapshot(workspace, spec["snapshot"])
        os.makedirs(os.path.dirname(workspace.mark(spec["id"])), exist_ok=True)
        open(workspace.mark(spec["id"]), "w").close()
        return []

    source = inheritance.source_of(workspace, spec["from_job"], node_paths) if spec["from_job"] else None
    code = JobCode(workspace, spec["folder"])
    os.makedirs(os.path.dirname(code.folder), exist_ok=True)
    with code.lock():
        if not os.path.isdir(code.folder):
            _make(workspace, spec, shared_folders, node_paths.node, source)
        elif not spec["frozen"]:  # a node that shares the disk has made it, or an earlier task of the same command
            with workspace.apply_lock(_STARTING):
                _check_snapshot(workspace, spec["snapshot"])
    if not spec["waits"]:
        job_code.enter(workspace, spec, node_paths.node)
    return [] if spec["frozen"] or source == workspace.root else _unseen(workspace, spec["shared"], code.folder)


def freeze(workspace: Workspace, holder: str, snapshot: str | None, shared: Sequence[str]) -> list[str]:
    """Keep the code for jobs whose `frozen` is `holder`. Return the workspace's outputs that they will not see."""
    if workspace.frozen.held_by(holder) is None:
        _check_workspace(workspace)
        with workspace.apply_lock(_STARTING):
            _check_snapshot(workspace, snapshot)
            workspace.frozen.freeze(workspace.root, workspace.pushed.read(), shared, holder)
    return _unseen(workspace, shared, None)


def unfreeze(workspace: Workspace, holder: str) -> None:
    workspace.frozen.let_go(holder)


def adopt(workspace: Workspace, spec: Spec, params: NodeParams, copy: Workspace) -> None:
    """Make a running job's folder of the code that another node has sent. The caller holds the folder's lock."""
    code = JobCode(workspace, spec["folder"])
    with workspace.apply_lock("a node that has come back"):
        base = workspace.frozen.freeze(copy.root, copy.pushed.read(), spec["shared"], code.holder, relink=False)
    remove_tree(copy.private)
    _link_shared(workspace, spec, params["shared_folders"], copy.root)
    records.sync_disk(copy.root)
    code.add_user(job_code.user_of(spec, params["name"]))
    code.write({**job_code.new_record(base, spec["shared"], spec["members"]), "has_code": True})
    os.rename(copy.root, code.folder)


def discard(workspace: Workspace, job: str) -> int:
    """Remove a job's traces from the workspace. It writes nothing, not even a lock, so it works on a full disk."""
    records.remove(workspace.mark(job))
    # The record goes first: that is how a job that is copying these outputs learns that it lacks some.
    return sum(remove_tree(workspace.job_folder(job) + part) for part in (".json", "", ".users"))


def remove_unused_code(workspace: Workspace) -> int:
    """Remove the frozen code that no job's folder and no sweep has. Return the bytes freed."""

    def is_wanted(holder: str) -> bool:
        name = job_code.folder_of_holder(holder)
        return name is None or any(os.path.lexists(workspace.job_folder(name) + part) for part in _PARTS)

    if not workspace.frozen.exists():
        return 0
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(workspace.apply_lock("a clean-up"))
        except Held:
            return 0
        except OSError as error:  # if there is no space for the lock, nothing is being frozen either
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        return workspace.frozen.remove_unheld(is_wanted)


def _check_workspace(workspace: Workspace) -> None:
    if defect := workspace.defect():
        raise AgentError(f"it has {defect}", "Push again.")


def _check_snapshot(workspace: Workspace, snapshot: str | None) -> None:
    if workspace.pushed.read().snapshot != snapshot or workspace.pushed.is_interrupted():
        raise inheritance.overtaken()


def _unseen(workspace: Workspace, shared: Sequence[str], folder: str | None) -> list[str]:
    unseen: dict[str, None] = {}
    code: Container[str] = ()
    for path, _ in workspace.outputs(None, shared):
        if not code:
            pushed = [name for name in workspace.pushed.read().files if not manifest.is_within(name, shared)]
            code = {"", *pushed, *manifest.folders_of(pushed)}
        above = [name for name in (path, *manifest.ancestors(path)) if name not in code]
        missing = [name for name in above if not (folder and os.path.lexists(f"{folder}/{name}"))]
        if path in missing:
            unseen[missing[-1]] = None
        if len(unseen) >= _NAMED_OUTPUTS:
            break
    return list(unseen)


def _make(workspace: Workspace, spec: Spec, shared_folders: Sequence[str], node: str, source: str | None) -> None:
    code = JobCode(workspace, spec["folder"])
    folder = f"{code.folder}.tmp"
    remove_tree(folder)
    os.makedirs(folder)
    try:
        base = _base(workspace, spec, code.holder)
        for path, text in base.links.items():  # they take no room, and decide where the `shared` paths are
            os.makedirs(os.path.dirname(f"{folder}/{path}"), exist_ok=True)
            os.symlink(text, f"{folder}/{path}")
        # Checkpoints can take minutes, and pushes and other jobs must not wait for them, so no lock is held.
        if source:
            inheritance.copy_outputs(workspace, source, spec, base.pushed, folder)
        incoming.move_in(workspace, spec, node, folder)
        _link_shared(workspace, spec, shared_folders, folder)
        record = job_code.new_record(base, spec["shared"], spec["members"])
        if not spec["waits"]:  # entering would do it, but with two more records to sync
            record = code.copy_in(record, base, job_code.lacking(base, folder, []), folder)
        code.write(record)
        os.rename(folder, code.folder)
    finally:
        remove_tree(folder)


def _base(workspace: Workspace, spec: Spec, holder: str) -> Base:
    if spec["frozen"] is None:
        with workspace.apply_lock(_STARTING):
            _check_snapshot(workspace, spec["snapshot"])
            return workspace.frozen.freeze(workspace.root, workspace.pushed.read(), spec["shared"], holder)
    name = workspace.frozen.held_by(spec["frozen"])
    if name is None:
        raise AgentError(f"the code of {spec['frozen']} is no longer in {workspace.root}", "Submit it again.")
    workspace.frozen.hold(holder, name)
    return workspace.frozen.base(name)


def _link_shared(workspace: Workspace, spec: Spec, shared_folders: Sequence[str], folder: str) -> None:
    for path in sorted(spec["shared"]):
        is_nested = manifest.is_within(path, [other for other in spec["shared"] if other != path])
        is_taken = os.path.lexists(f"{folder}/{path}")  # the earlier job may have replaced its link
        is_outside = not os.path.realpath(f"{folder}/{path}").startswith(f"{os.path.realpath(folder)}/")
        if not (is_nested or is_taken or is_outside):
            _link(f"{workspace.root}/{path}", f"{folder}/{path}", path in shared_folders)


def _link(source: str, target: str, is_folder: bool) -> None:
    # A job can create a file through a dangling link, but not a folder. A name with no suffix is taken for a folder.
    if not os.path.lexists(source):
        os.makedirs(source if is_folder or not os.path.splitext(source)[1] else os.path.dirname(source), exist_ok=True)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.symlink(source, target)
