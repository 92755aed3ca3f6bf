"""Giving a job's files back to a node that has lost them. A supervisor runs this as a process of its own.

They come from another member, since the project may have changed since the job started. A workspace that is empty gets
them too, for `setup` and the `shared` paths. The job's folder comes last, so its presence says that all is done.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from typing import Sequence

from spin_agent.jobs.run import setup
from spin_agent.jobs.run.work import Setup
from spin_agent.jobs.submit import isolation
from spin_agent.jobs.troubles import explain
from spin_agent.links import peers
from spin_agent.shared import manifest
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, NodeParams, Spec
from spin_agent.shared.manifest import Manifest
from spin_agent.sync import fetch
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.lock import locked
from spin_agent.sync.transfer import Transfer
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes, shell

_TIMEOUT = 600.0  # the source reads all the files before it answers


def main() -> None:
    try:
        _refill(**json.load(sys.stdin))
    except Exception as error:
        sys.exit(explain(error))


def _refill(spec: Spec, params: NodeParams, root: str, sources: list[Contact], marker: str) -> None:
    source, workspace = _Source(params["pem"], sources, spec), Workspace(root)
    with workspace.transfer_lock("a node that has come back", wait=_TIMEOUT):
        if workspace.pushed.read().snapshot is None:
            source.push_to(workspace, source.files)
    if params["setup"] and setup.is_needed(workspace, params["setup"][0], params["setup"][1:]):
        _set_up(spec, params, Setup(params["setup"][0], params["setup"][1:]), root, marker)

    folder = workspace.job_folder(spec["folder"])
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with locked(f"{folder}.lock", "making a job's folder", wait=float("inf")):
        if os.path.isdir(folder):  # a node that shares the disk has made it
            return
        files = {path: entry for path, entry in source.files.items() if not manifest.is_within(path, spec["shared"])}
        copy = Workspace(f"{folder}.tmp")
        remove_tree(copy.root)
        source.push_to(copy, files)
        isolation.adopt(workspace, spec, params, copy)


class _Source:
    """The first member that has the job's files."""

    def __init__(self, pem: str | None, members: Sequence[Contact], spec: Spec) -> None:
        self._owner, self._token = spec["owner"], spec["token"]
        for contact in members if pem else ():
            self._credentials, self._contact = peers.credentials(pem), contact
            with contextlib.suppress(OSError, AgentError):
                with contextlib.closing(peers.dial(self._credentials, contact, _TIMEOUT)) as channel:
                    self.files = manifest.decompress(channel.call("manifest", token=self._token).payload)
                manifest.check_paths(self.files, self.files)
                return
        raise AgentError("no node that has the job's code answers")

    def push_to(self, workspace: Workspace, files: Manifest) -> None:
        workspace.create()
        transfer = Transfer(workspace, files, manifest.snapshot_id(files), self._owner, [], copy=False)
        if transfer.moves_files_aside():
            raise AgentError(f"other files are in the way in {workspace.root}", "`spinctl push` says which.")
        transfer.stage([])
        fetch.fetch_chunks(self._credentials, [self._contact], self._token, transfer.staging, threading.Event())
        if transfer.staging.missing_bytes:
            raise AgentError("the node that was sending the job's code has stopped, or a file changed meanwhile")
        transfer.apply()


def _set_up(spec: Spec, params: NodeParams, work: Setup, root: str, marker: str) -> None:
    own = {"SPIN_WORKSPACE": root, "SPIN_NODE_NAME": params["name"], processes.MARKER: marker}
    login = shell.activate(None, {**(params["base_env"] or {}), **own}, root, root, params["login"])
    env = {**login.env, **spec["env"], **params["secrets"]}
    env.update(work.variables(env))
    # Its output is dropped, since it may hold secrets, and only a job's log is masked.
    code = subprocess.call(
        work.argv(env),
        env=env,
        cwd=root,
        preexec_fn=login.preexec(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    if code:
        raise AgentError(f"`setup` exited with code {code}", "Any `spinctl run` there runs it again, and shows why.")
