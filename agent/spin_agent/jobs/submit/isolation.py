"""An isolated job's own copy of the snapshot, which later pushes do not reach."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from typing import Any, Sequence

from spin_agent.jobs.folder import all_folders
from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.paths import NodePaths
from spin_agent.sync import incoming
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.lock import locked
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes

_NAMED_OUTPUTS = 8
_SECOND = 1_000_000_000


def prepare(workspace: Workspace, spec: Spec, shared_folders: Sequence[str], node_paths: NodePaths) -> list[str]:
    """Check the snapshot, and copy it if the job is isolated. Return the workspace's outputs that it will not see."""
    if defect := workspace.defect():
        raise AgentError(f"it has {defect}", "Push again.")
    if not spec["isolate"]:
        with workspace.apply_lock("a job that is starting"):
            _check_snapshot(workspace, spec)
        os.makedirs(os.path.dirname(_mark(workspace, spec["id"])), exist_ok=True)
        open(_mark(workspace, spec["id"]), "w").close()
        return []

    source = _source(workspace, spec["from_job"], node_paths) if spec["from_job"] else None
    folder = workspace.job_folder(spec["folder"])
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with locked(f"{folder}.lock", "making a job's folder", wait=float("inf")):
        if os.path.isdir(folder):  # a node that shares the disk has made it, or an earlier task of the same command
            with workspace.apply_lock("a job that is starting"):
                _check_snapshot(workspace, spec)
        else:
            try:
                _fill(workspace, spec, shared_folders, node_paths.node, source, f"{folder}.tmp")
                os.rename(f"{folder}.tmp", folder)
            finally:
                remove_tree(f"{folder}.tmp")
    return [] if source == workspace.root else _unseen(workspace, spec["shared"], folder)


def discard(workspace: Workspace, job: str) -> int:
    """Remove a job's traces from the workspace. It writes nothing, not even a lock, so it works on a full disk."""
    records.remove(_mark(workspace, job))
    # The record goes first: that is how a job that is copying these outputs learns that it lacks some.
    return remove_tree(f"{workspace.job_folder(job)}.json") + remove_tree(workspace.job_folder(job))


def _mark(workspace: Workspace, job: str) -> str:
    """Tells all nodes that share the disk that a job ran in this workspace, though only one may have its record."""
    return f"{workspace.private}/ran/{job}"


def _check_snapshot(workspace: Workspace, spec: Spec) -> None:
    if workspace.pushed.read().snapshot != spec["snapshot"] or workspace.pushed.is_interrupted():
        raise _overtaken()


def _overtaken() -> AgentError:
    return AgentError("a push changed the workspace while the job was starting", "Run it again.")


def _source(workspace: Workspace, job: str, node_paths: NodePaths) -> str | None:
    """The folder that holds an earlier job's outputs, or None if that job never ran here."""
    if os.path.exists(_mark(workspace, job)):
        return workspace.root
    if os.path.isdir(workspace.job_folder(job)):
        return workspace.job_folder(job)
    for record in all_folders(node_paths):
        try:
            earlier, state = record.spec(), record.state()
        except AgentError:  # the controller could not have found the job by an unreadable record
            continue
        if job in (earlier["id"], earlier["folder"]) and state and record.attempts():
            if not earlier["isolate"] and state["workspace"] == workspace.root:
                return workspace.root
            raise AgentError(
                f"job {earlier['id']} ran here, but its outputs are no longer in {workspace.root}",
                "If `workdir:` has changed, change it back. Otherwise start without --from.",
            )
    return None


def _unseen(workspace: Workspace, shared: Sequence[str], folder: str) -> list[str]:
    unseen: dict[str, None] = {}
    for path, _ in workspace.outputs(None, shared):
        if not os.path.lexists(f"{folder}/{path}"):
            missing = [name for name in (path, *manifest.ancestors(path)) if not os.path.lexists(f"{folder}/{name}")]
            unseen[missing[-1]] = None
        if len(unseen) >= _NAMED_OUTPUTS:
            break
    return list(unseen)


def _fill(
    workspace: Workspace, spec: Spec, shared_folders: Sequence[str], node: str, source: str | None, folder: str
) -> None:
    remove_tree(folder)
    os.makedirs(folder)
    with workspace.apply_lock("a job that is starting"):
        _check_snapshot(workspace, spec)
        pushed = workspace.pushed.read().files
        files = {path: entry for path, entry in pushed.items() if not manifest.is_within(path, spec["shared"])}
        record = _copy_snapshot(workspace, files, folder)
        outputs = [path for path, _ in workspace.outputs(None, spec["shared"])] if source == workspace.root else []
        outputs = [path for path in outputs if not manifest.is_within(path, spec["carried"])]
    # Checkpoints can take minutes, and pushes and other jobs must not wait for them.
    if source == workspace.root:
        _inherit(source, outputs, files, folder)
        now = workspace.pushed.read().files
        if any(now.get(path) != pushed.get(path) for path in outputs):
            raise _overtaken()
    elif source:
        outputs = _inherit_from_copy(workspace, os.path.basename(source), spec, files, folder)
    outputs += incoming.move_in(workspace, spec, node, folder)
    for path in outputs:
        record["signatures"].pop(path, None)
    link_shared(workspace, spec, shared_folders, folder)
    record.update(shared=spec["shared"], members=spec["members"])
    records.write_record(f"{workspace.job_folder(spec['folder'])}.json", record)


def link_shared(workspace: Workspace, spec: Spec, shared_folders: Sequence[str], folder: str) -> None:
    for path in sorted(spec["shared"]):
        is_nested = manifest.is_within(path, [other for other in spec["shared"] if other != path])
        is_taken = os.path.lexists(f"{folder}/{path}")  # the earlier job may have replaced its link
        is_outside = not os.path.realpath(f"{folder}/{path}").startswith(f"{os.path.realpath(folder)}/")
        if not (is_nested or is_taken or is_outside):
            _link(f"{workspace.root}/{path}", f"{folder}/{path}", path in shared_folders)


def _copy_snapshot(workspace: Workspace, files: manifest.Manifest, folder: str) -> dict[str, Any]:
    """Return the copy's record. Its signatures tell a file that a power cut tore from one that the job wrote."""
    relinked, signatures = {}, {}
    unchanged = workspace.pushed.read().signatures
    for path in files:
        with contextlib.suppress(FileNotFoundError):  # a job has deleted it from the workspace
            if text := _copy(workspace.root, path, folder):
                relinked[path] = manifest.Entry(manifest.LINK, 0, text)
            status = os.lstat(f"{folder}/{path}")
            is_racy = status.st_mtime_ns % _SECOND == 0 and time.time_ns() - status.st_mtime_ns < manifest.RACY_NS
            if not is_racy and manifest.signature(os.lstat(f"{workspace.root}/{path}")) == unchanged.get(path):
                signatures[path] = manifest.signature(status)
    return {"files": files, "relinked": relinked, "signatures": signatures, "boots": [processes.boot_id()]}


def _inherit_from_copy(workspace: Workspace, job: str, spec: Spec, pushed: manifest.Manifest, folder: str) -> list[str]:
    """Copy an isolated job's outputs, but not over what has been pushed or shared since. Return their paths."""
    source, shared = workspace.job_folder(job), spec["shared"]
    if record := records.read_record(f"{source}.json"):
        began_with = manifest.load(record["files"])
        newly_shared = [path for path in shared if path not in record["shared"]]
        outputs = [
            path
            for path, _ in workspace.outputs(job, shared)
            if path not in pushed or pushed[path] == began_with.get(path)
            if not manifest.is_within(path, [*newly_shared, *spec["carried"]])
        ]
        _inherit(source, outputs, pushed, folder)
        if os.path.exists(f"{source}.json"):
            return outputs
    raise AgentError(
        f"{source}, the earlier job's folder, has been partly removed", "`pull --job` fetches what is left."
    )


def _inherit(source: str, outputs: Sequence[str], pushed: manifest.Manifest, folder: str) -> None:
    pushed_folders = manifest.folders_of(pushed)
    for path in outputs:
        if path not in pushed_folders and not any(above in pushed for above in manifest.ancestors(path)):
            _copy(source, path, folder, is_output=True)
    if outputs:  # nothing could tell later that a power cut had torn these
        records.sync_disk(folder)


def _copy(top: str, path: str, folder: str, is_output: bool = False) -> str | None:
    """Copy `path` from `top` into `folder`. If it is a link that had to be rewritten, return what it says now."""
    source, target = f"{top}/{path}", f"{folder}/{path}"
    os.makedirs(os.path.dirname(target), exist_ok=True)
    records.remove(target)
    if os.path.islink(source) and (text := _moved_link(top, path, is_output)):
        os.symlink(text, target)
        return text
    if os.path.islink(source) or os.path.isfile(source):
        shutil.copy2(source, target, follow_symlinks=False)  # no hard link, since either may be written in place
    return None


def _moved_link(top: str, path: str, is_output: bool) -> str | None:
    """What a link must say in the copy to mean what it meant in `top`, unless it says that already."""
    text, parent, real_top = os.readlink(f"{top}/{path}"), os.path.dirname(path), os.path.realpath(top)
    is_absolute = os.path.isabs(text)
    leaves_top = os.path.normpath(os.path.join(parent, text)).partition("/")[0] == ".."
    if not (leaves_top or (is_absolute and is_output)):
        return None
    # Left as it is, `last.pt -> $PWD/9.pt` would have the new job write over the earlier one's checkpoint.
    destination = os.path.normpath(os.path.join(real_top, parent, text))
    for inner in (os.path.relpath(destination, spelling) for spelling in (top, real_top)):
        if inner.partition("/")[0] not in ("..", manifest.PRIVATE):
            return os.path.relpath(f"{top}/{inner}", f"{top}/{parent}")
    return None if is_absolute else destination


def _link(source: str, target: str, is_folder: bool) -> None:
    # A job can create a file through a dangling link, but not a folder. A name with no suffix is taken for a folder.
    if not os.path.lexists(source):
        os.makedirs(source if is_folder or not os.path.splitext(source)[1] else os.path.dirname(source), exist_ok=True)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.symlink(source, target)
