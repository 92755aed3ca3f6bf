"""The requests of a push or a copy: reserve, stage, fill (put or fetch), then apply or release."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Sequence

from spin_agent.links import peers
from spin_agent.links.session import Session
from spin_agent.shared import manifest
from spin_agent.shared.chunks import unpack
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import Manifest
from spin_agent.shared.operations import sync
from spin_agent.shared.operations.jobs import RunningJob
from spin_agent.shared.rpc import Handlers
from spin_agent.sync import fetch, prescan
from spin_agent.sync.ledger import Ledger
from spin_agent.sync.lock import Held
from spin_agent.sync.relay import Relay
from spin_agent.sync.transfer import Transfer
from spin_agent.sync.workspace import Workspace

JobsIn = Callable[[str], Sequence[RunningJob]]  # the unfinished jobs in a workspace


class SyncService:
    def __init__(self, session: Session, relay: Relay, jobs_in: JobsIn) -> None:
        self._session = session
        self._relay = relay
        self._jobs_in = jobs_in
        self._held = session.cleanup.enter_context(contextlib.ExitStack())
        self._prescan_token = ""
        session.cleanup.callback(lambda: prescan.discard(self._prescan_token))
        self._releasing = threading.Lock()
        self._token: str | None = None
        self._reserved = False
        self._given: Manifest | None = None
        self._current: Transfer | None = None

    def handlers(self) -> Handlers:
        return {
            **sync.prescan.served_by(self._prescan),
            **sync.reserve.served_by(self._reserve),
            **sync.give_manifest.served_by(self._give_manifest),
            **sync.fetch_manifest.served_by(self._fetch_manifest),
            **sync.stage.served_by(self._stage),
            **sync.missing.served_by(self._missing),
            **sync.put.served_by(self._put),
            **sync.fetch.served_by(self._fetch),
            **sync.expect.served_by(self._expect),
            **sync.progress.served_by(self._progress),
            **sync.apply.served_by(self._apply),
            **sync.release.served_by(self._release),
        }

    def _workspace(self, workdir: str) -> Workspace:
        return Workspace(self._session.node_paths.resolve(workdir))

    @property
    def _transfer(self) -> Transfer:
        if self._current is None:
            raise AgentError("the connection was renewed in mid-transfer", "Try again.", "unstaged")
        return self._current

    def _prescan(self, workdir: str, token: str) -> None:
        prescan.discard(self._prescan_token)
        self._prescan_token = token
        prescan.make(self._workspace(workdir), token)

    def _reserve(self, workdir: str, token: str, owner: str, wait: float) -> sync.Reserved:
        self._begin(token)
        shared_with = None
        if not self._reserved:
            node = self._session.node_paths.node
            shared_with = reserve(self._held, self._workspace(workdir), node, token, owner, wait)
            self._reserved = not shared_with
        return {"shared_with": shared_with}

    def _begin(self, token: str) -> None:
        if self._token != token:
            self._release()
            self._token = token

    def _give_manifest(self, payload: bytes) -> None:
        self._given = manifest.decompress(payload)

    def _fetch_manifest(self, pem: str, sources: list[peers.Contact], token: str) -> sync.Fetched:
        self._given = fetch.fetch_manifest(peers.credentials(pem), sources, token)
        return {"fetched": self._given is not None}

    def _stage(
        self,
        workdir: str,
        token: str,
        owner: str,
        snapshot: str,
        delta: sync.Delta | None,
        released: list[str],
        copy: bool,
        force: bool,
        dry_run: bool,
        payload: bytes = b"",
    ) -> sync.Staged:
        self._begin(token)
        workspace = self._workspace(workdir)
        shared_with = None if dry_run else self._reserve(workdir, token, owner, wait=0)["shared_with"]
        jobs = [] if copy else running_jobs(self._jobs_in, workspace)  # new data disturbs no job
        scanned = prescan.take(token)
        if shared_with or (wanted := find_manifest(workspace.pushed.read(), snapshot, delta, self._given)) is None:
            return {"shared_with": shared_with, "plan": None, "running_jobs": jobs}
        transfer = self._current = Transfer(workspace, wanted, snapshot, owner, released, copy, scanned)
        self._held.enter_context(self._relay.offering(token, transfer))
        if not dry_run and (force or not (transfer.plan.conflicts or transfer.other_owner)):
            transfer.stage(unpack(payload) if payload else [])
        return {"shared_with": None, "plan": transfer.describe(dry_run), "running_jobs": jobs}

    def _missing(self) -> sync.Missing:
        return {"chunks": self._transfer.staging.missing()}

    def _put(self, payload: bytes) -> None:
        self._transfer.staging.accept(unpack(payload))

    def _fetch(self, pem: str, sources: list[peers.Contact], token: str) -> sync.Progress:
        transfer = self._transfer
        try:
            fetch.fetch_chunks(peers.credentials(pem), sources, token, transfer.staging, self._session.closed)
        finally:
            transfer.expecting = False  # or the nodes that fetch from this one would wait for ever
        return self._progress()

    def _expect(self) -> None:
        self._transfer.expecting = True

    def _progress(self) -> sync.Progress:
        return {"missing_bytes": self._transfer.staging.missing_bytes}

    def _apply(self) -> sync.Applied:
        try:
            return self._transfer.apply()
        finally:
            self._release()

    def _release(self, token: str | None = None) -> None:
        """The controller does not wait for this, so it may arrive during its next transfer: hence the token."""
        with self._releasing:
            if token in (None, self._token):
                self._held.close()
                self._token = self._current = self._given = None
                self._reserved = False


def reserve(
    held: contextlib.ExitStack, workspace: Workspace, node: str, token: str, owner: str, wait: float
) -> str | None:
    """Add the transfer lock to `held`. If another node has it for the same transfer, they share a disk: name it."""
    try:
        held.enter_context(workspace.transfer_lock(f"a transfer by {owner}", wait, token, node))
    except Held as error:
        if error.holder["token"] != token or error.holder["node"] == node:
            raise
        return error.holder["node"]
    return None


def find_manifest(ledger: Ledger, snapshot: str, delta: sync.Delta | None, given: Manifest | None) -> Manifest | None:
    """The snapshot's manifest, if it is the ledger's, follows from that by the delta, or is the given one."""
    if ledger.snapshot == snapshot:
        return ledger.files
    if delta and ledger.snapshot == delta["base"]:
        wanted = ledger.files.copy()
        wanted.update(received := manifest.load(delta["changed"]))
        for path in delta["removed"]:
            del wanted[path]
    elif given is not None and manifest.snapshot_id(given) == snapshot:  # it may come from a peer
        wanted = received = given
    else:
        return None
    if new := [path for path in received if path not in ledger.files]:
        manifest.check_paths(wanted, new)
    return wanted


def running_jobs(jobs_in: JobsIn, workspace: Workspace) -> list[str]:
    return sorted(job["id"] for job in jobs_in(workspace.root) if not job["isolated"])
