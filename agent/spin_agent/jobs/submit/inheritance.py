"""`--from`: an earlier job's outputs, copied into an isolated job's folder."""

from __future__ import annotations

import os
import shutil
from typing import Sequence

from spin_agent.jobs.folder import all_folders
from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.paths import NodePaths
from spin_agent.sync.frozen import clone, moved_link
from spin_agent.sync.workspace import Workspace


def source_of(workspace: Workspace, job: str, node_paths: NodePaths) -> str | None:
    """The folder that holds an earlier job's outputs, or None if that job never ran here."""
    if os.path.exists(workspace.mark(job)):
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


def copy_outputs(workspace: Workspace, source: str, spec: Spec, pushed: manifest.Manifest, folder: str) -> None:
    if source == workspace.root:
        _inherit_from_workspace(workspace, spec, pushed, folder)
    else:
        _inherit_from_copy(workspace, os.path.basename(source), spec, pushed, folder)


def overtaken() -> AgentError:
    return AgentError("a push changed the workspace while the job was starting", "Run it again.")


def _inherit_from_workspace(workspace: Workspace, spec: Spec, pushed: manifest.Manifest, folder: str) -> None:
    with workspace.apply_lock("a job that is starting"):
        before = workspace.pushed.read().files
        outputs = [path for path, _ in workspace.outputs(None, spec["shared"])]
    outputs = [path for path in outputs if not manifest.is_within(path, spec["carried"])]
    _inherit(workspace.root, outputs, pushed, folder)
    now = workspace.pushed.read().files
    if any(now.get(path) != before.get(path) for path in outputs):
        raise overtaken()


def _inherit_from_copy(workspace: Workspace, job: str, spec: Spec, pushed: manifest.Manifest, folder: str) -> None:
    """Copy an isolated job's outputs, but not over what has been pushed or shared since."""
    source, shared = workspace.job_folder(job), spec["shared"]
    if record := records.read_record(f"{source}.json"):
        began_with, _ = workspace.began_with(record)
        newly_shared = [path for path in shared if path not in record["shared"]]
        outputs = [
            path
            for path, _ in workspace.outputs(job, shared)
            if path not in pushed or pushed[path] == began_with.get(path)
            if not manifest.is_within(path, [*newly_shared, *spec["carried"]])
        ]
        _inherit(source, outputs, pushed, folder)
        if os.path.exists(f"{source}.json"):
            return
    raise AgentError(
        f"{source}, the earlier job's folder, has been partly removed", "`pull --job` fetches what is left."
    )


def _inherit(source: str, outputs: Sequence[str], pushed: manifest.Manifest, folder: str) -> None:
    pushed_folders = manifest.folders_of(pushed)
    for path in outputs:
        if path not in pushed_folders and not any(above in pushed for above in manifest.ancestors(path)):
            _copy_output(source, path, folder)
    if outputs:  # nothing could tell later that a power cut had torn these
        records.sync_disk(folder)


def _copy_output(top: str, path: str, folder: str) -> None:
    source, target = f"{top}/{path}", f"{folder}/{path}"
    os.makedirs(os.path.dirname(target), exist_ok=True)
    records.remove(target)
    if os.path.islink(source):
        os.symlink(moved_link(top, path, is_output=True) or os.readlink(source), target)
    elif os.path.isfile(source):
        clone(source, target)
        shutil.copystat(source, target)
