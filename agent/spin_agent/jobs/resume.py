"""The requests that bring an earlier job's checkpoints to the nodes of a new one. They need no supervisor."""

from __future__ import annotations

import contextlib
import os
from typing import Sequence

from spin_agent.jobs.checkpoints import stored
from spin_agent.links import peers
from spin_agent.links.session import Session
from spin_agent.shared import manifest
from spin_agent.shared.chunks import ChunkIndex, unpack
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import resume, sync
from spin_agent.shared.operations.resume import Origin
from spin_agent.shared.rpc import Handlers
from spin_agent.sync import fetch, incoming
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.lock import locked
from spin_agent.sync.offer import Files
from spin_agent.sync.relay import Relay
from spin_agent.sync.workspace import Workspace


class ResumeService:
    def __init__(self, session: Session, relay: Relay) -> None:
        self._session = session
        self._relay = relay
        self._offered = session.cleanup.enter_context(contextlib.ExitStack())
        self._locked = session.cleanup.enter_context(contextlib.ExitStack())
        self._current: incoming.Incoming | None = None

    def handlers(self) -> Handlers:
        return {
            **resume.survey_checkpoints.served_by(self._survey),
            **resume.stored_files.served_by(self._stored_files),
            **resume.offer_checkpoints.served_by(self._offer),
            **resume.begin_resume.served_by(self._begin),
            **resume.fetch_resume.served_by(self._fetch),
            **resume.missing_resume.served_by(self._missing),
            **resume.resume_progress.served_by(self._progress),
            **resume.put_resume.served_by(self._put),
            **resume.finish_resume.served_by(self._finish),
            **resume.end_resume.served_by(self._end),
        }

    def _workspace(self, workdir: str) -> Workspace:
        return Workspace(self._session.node_paths.resolve(workdir))

    def _stored(self, origin: Origin) -> stored.Stored | None:
        spec = origin["spec"]
        return stored.newest(self._workspace(origin["workdir"]), spec, self._session.node_paths.node) if spec else None

    # On a node that holds something.

    def _survey(self, origin: Origin) -> resume.Survey:
        files = incoming.written(self._workspace(origin["workdir"]), origin["folder"], origin["paths"])
        save = self._stored(origin)
        return {
            "stored": {"order": list(save.order), "merged": save.merged} if save else None,
            "files": {path: status.st_mtime_ns for path, status in files.items()},
        }

    def _stored_files(self, origin: Origin, rank: int) -> resume.StoredFiles:
        if (save := self._stored(origin)) is None:
            raise AgentError("its copy of the last save has just been removed", "Run it again.")
        return {"payload": manifest.compress(save.files(rank)), "times": save.times(rank)}

    def _offer(self, origin: Origin, files: list[str], token: str) -> sync.Offered:
        self._offered.close()
        folder, save = self._workspace(origin["workdir"]).folder_of(origin["folder"]), self._stored(origin)
        offer = _Offer(Files(folder, self._offered, live=False), save.chunks if save else ChunkIndex())
        offer.files.add(files, {path for path in files if os.path.islink(f"{folder}/{path}")})
        self._offered.enter_context(self._relay.offering(token, offer))
        return {"signatures": {}, "skipped": offer.files.skipped, "payload": manifest.compress(offer.wanted)}

    # On a rank of the new job.

    @property
    def _incoming(self) -> incoming.Incoming:
        if self._current is None:
            raise AgentError("the connection was renewed in mid-transfer", "Try again.", "unstaged")
        return self._current

    def _begin(self, origin: Origin, paths: Sequence[str], folder: str | None, payload: bytes) -> sync.Progress:
        self._locked.close()
        workspace, wanted = self._workspace(origin["workdir"]), manifest.decompress(payload)
        workspace.create()
        # Nodes that share this disk take turns, and the later ones find nothing left to do.
        self._locked.enter_context(locked(f"{workspace.private}/resume.lock", "a resume", wait=float("inf")))
        self._current = incoming.Incoming(workspace, folder, paths, wanted)
        staging = self._current.staging
        staging.begin()
        staging.borrow(
            ChunkIndex(workspace.job_folder(origin["folder"]) if origin["folder"] else workspace.root, wanted)
        )
        if staging.missing_bytes and (save := self._stored(origin)):
            staging.borrow(save.chunks)
        return self._progress()

    def _fetch(self, pem: str, sources: list[peers.Contact], token: str) -> sync.Progress:
        fetch.fetch_chunks(peers.credentials(pem), sources, token, self._incoming.staging, self._session.closed)
        return self._progress()

    def _missing(self) -> sync.Missing:
        return {"chunks": self._incoming.staging.missing()}

    def _progress(self) -> sync.Progress:
        return {"missing_bytes": self._incoming.staging.missing_bytes}

    def _put(self, payload: bytes) -> None:
        self._incoming.staging.accept(unpack(payload))

    def _finish(self, times: dict[str, int]) -> sync.Applied:
        with self._locked:
            return self._incoming.apply(times)

    def _end(self, workdir: str, unused: str | None) -> None:
        self._offered.close()
        self._locked.close()
        self._current = None
        if unused:
            remove_tree(incoming.staged_tree(self._workspace(workdir), unused))


class _Offer:
    """Files on disk, and the chunks of a stored save."""

    def __init__(self, files: Files, saved: ChunkIndex) -> None:
        self.files, self.wanted, self._saved = files, files.wanted, saved

    def read(self, digests: Sequence[str]) -> tuple[list[bytes | None], bool]:
        on_disk, _ = self.files.read(digests)
        return [chunk or self._saved.read(name) for name, chunk in zip(digests, on_disk)], False
