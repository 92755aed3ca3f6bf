"""What one node's paths held as of a generation. Its next capture is the difference from that."""

from __future__ import annotations

from typing import Iterable

from spin_agent.jobs.checkpoints.capture import Capture
from spin_agent.jobs.checkpoints.generation import Files, Order
from spin_agent.jobs.checkpoints.store import Record
from spin_agent.jobs.checkpoints.tree import Tree
from spin_agent.jobs.checkpoints.watcher import Watcher
from spin_agent.shared import manifest
from spin_agent.shared.chunks import ChunkIndex


class Baseline:
    def __init__(self, files: Files, order: Order | None) -> None:
        """Without an `order`, the files are known but may be newer than the generation that is to be restored."""
        self.files, self.order = files, order
        self.pending: tuple[Order, Capture] | None = None  # a capture that may become part of that generation
        self._deleted_elsewhere: Files = {}  # still here, though a shared disk would no longer have them
        self._index: ChunkIndex | None = None

    def propose(self, order: Order, taken: Capture) -> None:
        self.pending, self._index = (order, taken), None

    def adopt(self, order: Order, watcher: Watcher | None) -> Files:
        """If the pending capture has become part of this generation, count from there. Return what it had written."""
        if not (self.pending and self.pending[0] == order and watcher):
            return {}
        _, (_, changes, moves_seen) = self.pending
        deleted = set(changes.deleted)
        self.files = {**{path: file for path, file in self.files.items() if path not in deleted}, **changes.written}
        self.order, self.pending = order, None
        with watcher.changed:
            del watcher.moves[:moves_seen]
        return changes.written

    def follow_deletions(self, safe: Order, deleted: Iterable[str], watcher: Watcher) -> None:
        """Often only rank 0 deletes old saves, and the other nodes' disks would fill.

        Such files stay until this rank has saved once more, since its own script may be about to delete them.
        """
        if not all(file.is_log for file in self.adopt(safe, watcher).values()):
            old, self._deleted_elsewhere = self._deleted_elsewhere, {}
            with watcher.changed:
                watcher.delete(old)
            self.files = {path: file for path, file in self.files.items() if file != old.get(path)}
        self._deleted_elsewhere.update((path, self.files[path]) for path in deleted if path in self.files)

    def read(self, name: str, tree: Tree, record: Record | None) -> bytes | None:
        """Read a chunk from a file under the paths that had it."""
        if (index := self._index) is None:
            index, recorded = ChunkIndex(), record.generation.view(record.rank) if record else {}
            for files in (recorded, self.files, self.pending[1].changes.written if self.pending else {}):
                for path, file in files.items():
                    if tree.root_of(path) and manifest.is_safe(path):
                        index.add_file(tree.locate(path), file.entry)
            self._index = index
        return index.read(name)
