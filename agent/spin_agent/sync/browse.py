"""The requests that read a workspace: for `ls`, `pull`, and the source of a `copy`."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
from typing import Iterable, Iterator, Sequence

from spin_agent.links.session import Session
from spin_agent.shared import manifest
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import PRIVATE
from spin_agent.shared.operations import sync
from spin_agent.shared.rpc import Handlers
from spin_agent.sync.disk_scan import walk
from spin_agent.sync.fingerprint import fingerprint
from spin_agent.sync.job_code import JobCode
from spin_agent.sync.offer import Files
from spin_agent.sync.relay import Relay
from spin_agent.sync.workspace import Workspace

_KINDS: dict[int, sync.FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class BrowseService:
    def __init__(self, session: Session, relay: Relay) -> None:
        self._session = session
        self._relay = relay
        self._held = session.cleanup.enter_context(contextlib.ExitStack())
        self._visit = session.cleanup.enter_context(contextlib.ExitStack())

    def handlers(self) -> Handlers:
        return {
            **sync.list_files.served_by(self._list),
            **sync.fingerprints.served_by(self._fingerprints),
            **sync.outputs.served_by(self._outputs),
            **sync.offer.served_by(self._offer),
            **sync.withdraw.served_by(self._held.close),
        }

    def _workspace(self, workdir: str) -> Workspace:
        return Workspace(self._session.node_paths.resolve(workdir))

    def _list(self, workdir: str, job: str | None, paths: Sequence[str], recursive: bool) -> sync.FileList:
        workspace = self._workspace(workdir)
        folder = workspace.folder_of(job)
        lacks_code = job is not None and not self._bring_back_code(JobCode(workspace, job), paths)
        found: dict[str, os.stat_result] = {}
        matched, followed = [], []
        for pattern in paths:
            for path in _expand(folder, pattern):
                matched.append(pattern)
                found.update(_contents(folder, path, recursive))
                if recursive and os.path.islink(f"{folder}/{path}"):
                    followed.append(path)
        for path in followed:  # its folder may be named too, and list it as a link
            found.pop(path, None)
            found.update(_contents(folder, path, recursive))
        return {**_listing(folder, found.items(), matched), "lacks_code": lacks_code}

    def _bring_back_code(self, code: JobCode, paths: Sequence[str]) -> bool:
        """A job that has ended keeps only its outputs, but source files that are asked for by name are still found."""
        if away := next(filter(code.has_away, filter(None, paths)), None):
            self._visit.close()  # one at a time, or a pull of a sweep would leave a copy in each trial's folder
            self._visit.enter_context(code.visit())
        return not (away and code.has_away(away))

    def _fingerprints(self, workdir: str, job: str | None, paths: Sequence[str]) -> sync.Fingerprints:
        folder = self._workspace(workdir).folder_of(job)
        return {"fingerprints": {path: fingerprint(folder, path) for path in paths if manifest.is_safe(path)}}

    def _outputs(self, workdir: str, job: str | None, shared: Sequence[str]) -> sync.FileList:
        workspace = self._workspace(workdir)
        return _listing(workspace.folder_of(job), workspace.outputs(job, shared, copies=False), [])

    def _offer(
        self, workdir: str, job: str | None, paths: list[str], links: list[str], token: str, live: bool
    ) -> sync.Offered:
        self._held.close()
        workspace = self._workspace(workdir)
        files = Files(workspace.folder_of(job), self._held, live)
        files.skipped = dict.fromkeys(workspace.torn(job, paths), "the node's restart has damaged it")
        files.add([path for path in paths if path not in files.skipped], set(links))
        self._held.enter_context(self._relay.offering(token, files))
        return {"signatures": files.signatures, "skipped": files.skipped, "payload": manifest.compress(files.wanted)}


def _expand(folder: str, pattern: str) -> list[str]:
    if pattern and not manifest.is_safe(pattern):
        raise AgentError(f"{pattern!r} is not a path inside the workspace")
    if os.path.lexists(f"{folder}/{pattern}"):
        return [pattern]
    return [path[len(folder) + 1 :] for path in sorted(glob.glob(f"{glob.escape(folder)}/{pattern}"))]


def _contents(folder: str, path: str, recursive: bool) -> Iterator[tuple[str, os.stat_result]]:
    """A link that is named outright is followed, be it `latest.pt` or a `shared` folder. Links below it are not."""
    if not os.path.isdir(f"{folder}/{path}"):
        with contextlib.suppress(FileNotFoundError):
            yield path, os.stat(f"{folder}/{path}", follow_symlinks=os.path.exists(f"{folder}/{path}"))
    elif recursive:
        yield from walk(folder, path, [PRIVATE])
    else:
        for name in sorted(os.listdir(f"{folder}/{path}")):
            if (inner := f"{path}/{name}" if path else name) != PRIVATE:
                with contextlib.suppress(FileNotFoundError):
                    yield inner, os.lstat(f"{folder}/{inner}")


def _listing(folder: str, found: Iterable[tuple[str, os.stat_result]], matched: list[str]) -> sync.FileList:
    files = [
        (path, _KINDS.get(stat.S_IFMT(status.st_mode), "other"), manifest.signature(status)) for path, status in found
    ]
    return {"files": files, "folder": folder, "matched": matched, "lacks_code": False}
