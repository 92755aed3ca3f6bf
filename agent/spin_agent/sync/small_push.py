"""A push that is whole in one request, so that it can travel with a job's submission.

It handles the common case only. For anything else it raises an error with the code "outdated" before it has touched the
workspace's files, and the controller makes an ordinary push, which can wait, send more, and explain.
"""

from __future__ import annotations

import contextlib
from typing import Iterator

from spin_agent.shared.chunks import unpack
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations.sync import Applied, SmallPush, SmallPushResult, Staged
from spin_agent.shared.paths import NodePaths
from spin_agent.sync import prescan
from spin_agent.sync.lock import Held
from spin_agent.sync.service import JobsIn, find_manifest, reserve, running_jobs
from spin_agent.sync.transfer import Transfer
from spin_agent.sync.workspace import Workspace


class StagedPush:
    def __init__(self, staged: Staged, transfer: Transfer | None, lock: contextlib.ExitStack) -> None:
        self.shared = transfer is None  # another node has the same disk, and the files are new once it has applied
        self._staged = staged
        self._transfer = transfer
        self._lock = lock

    def apply(self) -> SmallPushResult:
        """Call this once every node has staged. It releases the lock."""
        with self._lock:
            transfer = self._transfer
            applied = transfer.apply() if transfer and not transfer.is_idle() else Applied(moved=[], aside=None)
        return {**self._staged, **applied}


@contextlib.contextmanager
def staged(
    node_paths: NodePaths, workdir: str, push: SmallPush, payload: bytes, jobs_in: JobsIn
) -> Iterator[StagedPush]:
    workspace = Workspace(node_paths.resolve(workdir))
    scanned = prescan.take(push["token"])
    if workspace.pushed.read().snapshot is None:  # first, since taking the lock creates the workspace
        raise _outdated("nothing has been pushed here")
    with contextlib.ExitStack() as lock:
        try:
            shared_with = reserve(lock, workspace, node_paths.node, push["token"], push["owner"], wait=0)
        except Held as held:
            raise _outdated(held.cause) from None
        transfer = None if shared_with else _stage(workspace, push, payload, scanned)
        plan = transfer.describe() if transfer else None
        reply = Staged(shared_with=shared_with, plan=plan, running_jobs=running_jobs(jobs_in, workspace))
        yield StagedPush(reply, transfer, lock)


def _stage(workspace: Workspace, push: SmallPush, payload: bytes, scanned: prescan.Prescan | None) -> Transfer:
    wanted = find_manifest(workspace.pushed.read(), push["snapshot"], push["delta"], None)
    if wanted is None:
        raise _outdated("the workspace holds another snapshot")
    transfer = Transfer(
        workspace, wanted, push["snapshot"], push["owner"], push["released"], copy=False, prescan=scanned
    )
    if transfer.moves_files_aside():
        raise _outdated("files in the workspace are in the way, or someone else's")
    if not set(transfer.dropped).issubset(push["delta"]["removed"] if push["delta"] else ()):
        raise _outdated("an interrupted push has left files behind")
    transfer.stage(unpack(payload) if payload else [])
    if transfer.staging.missing_bytes:
        raise _outdated("the workspace lacks content")
    return transfer


def _outdated(cause: str) -> AgentError:
    return AgentError(cause, "Push, and try again.", "outdated")
