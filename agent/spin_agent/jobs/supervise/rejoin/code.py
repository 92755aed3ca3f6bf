"""Offering a job's code to a member that has lost it. As in a push, a peer can ask only for content by its hash."""

from __future__ import annotations

import contextlib
from typing import Sequence

from spin_agent.shared import manifest
from spin_agent.shared.chunks import ChunkIndex, pack
from spin_agent.shared.jobs import Spec
from spin_agent.shared.operations.sync import Chunks
from spin_agent.shared.rpc import Handlers
from spin_agent.sync.workspace import Workspace


class CodeOffer:
    def __init__(self, spec: Spec, workspace: str) -> None:
        self._spec, self._workspace = spec, Workspace(workspace)
        self._index = ChunkIndex()

    def handlers(self) -> Handlers:
        return {"manifest": self._manifest, "chunks": self._chunks}

    def _manifest(self, token: str) -> dict[str, bytes]:
        """The files that the job began with, as they are now, and those that were pushed under `shared:`."""
        workspace, name = self._workspace, self._spec["folder"]
        folder = workspace.folder_of(name)
        sources = {path: f"{folder}/{path}" for path in workspace.inputs_of(name).files}
        for path in workspace.pushed.read().files:
            if manifest.is_within(path, self._spec["shared"]):
                sources[path] = f"{workspace.root}/{path}"
        files = {}
        for path, source in sources.items():
            with contextlib.suppress(FileNotFoundError):  # the job has deleted it
                files[path], _ = manifest.read_entry(source)
                self._index.add_file(source, files[path])
        return {"payload": manifest.compress(files)}

    def _chunks(self, token: str, digests: Sequence[str], deflate: bool) -> Chunks:
        chunks = {name: self._index.read(name) for name in digests}
        absent = [name for name, chunk in chunks.items() if chunk is None]
        return {"more": False, "absent": absent, "payload": pack(list(filter(None, chunks.values())), deflate)}
