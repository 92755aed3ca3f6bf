"""Reading what a job that has ended left in a node's store, for a job that resumes it on other nodes."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from spin_agent.jobs.checkpoints import store
from spin_agent.jobs.checkpoints.generation import Generation
from spin_agent.shared.chunks import ChunkIndex
from spin_agent.shared.jobs import Spec, own_folder
from spin_agent.shared.manifest import CHUNK_SIZE, Manifest, is_safe
from spin_agent.sync.workspace import Workspace


class Stored(NamedTuple):
    order: list[int]  # the highest is the newest; empty if this node has chunks but no record
    merged: bool  # the job ended in order, so the files on disk are the truth
    generation: Generation | None
    chunks: ChunkIndex  # what this node can serve

    def files(self, rank: int) -> Manifest:
        return {path: file.entry for path, file in self.generation.view(rank).items()} if self.generation else {}

    def times(self, rank: int) -> dict[str, int]:
        return {path: file.mtime for path, file in self.generation.view(rank).items()} if self.generation else {}


def newest(workspace: Workspace, spec: Spec, node: str) -> Stored | None:
    """Return the last safe save that this node knows of, or else its latest."""
    name = own_folder(spec)
    folder = workspace.job_folder(name) if name else workspace.root
    kept = store.Store(store.location(workspace.root, folder, spec, node))
    latest = kept.newest()
    record = latest if latest and latest.is_final else kept.safe or latest
    index = ChunkIndex()
    for path, file in record.generation.view(record.rank).items() if record else ():
        if is_safe(path):
            index.add_file(f"{folder}/{path}", file.entry)
    names: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        names = os.listdir(kept.chunks)
    for chunk in names:
        index.add(chunk, f"{kept.chunks}/{chunk}", 0, CHUNK_SIZE)
    if record is None:
        return Stored([], False, None, index) if names else None
    return Stored(list(record.generation.order), record.is_final, record.generation, index)
