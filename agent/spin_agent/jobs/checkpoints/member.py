"""One member's part: serving the requests of whichever supervisor leads.

Each request has a *turn*: the number of the attempt that it belongs to, or one more at the end of the job. A member
refuses an earlier turn than it has seen, so a leader that was cut off can do no harm when it returns.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from spin_agent.jobs.checkpoints import generation, inventory, store
from spin_agent.jobs.checkpoints.baseline import Baseline
from spin_agent.jobs.checkpoints.calls import UNREACHABLE, Calls, Check, Reply, cancelled
from spin_agent.jobs.checkpoints.capture import capture
from spin_agent.jobs.checkpoints.fetch import fetch
from spin_agent.jobs.checkpoints.generation import File, Order
from spin_agent.jobs.checkpoints.installation import Installation
from spin_agent.jobs.checkpoints.store import Record, Store
from spin_agent.jobs.checkpoints.tree import Tree, outermost
from spin_agent.jobs.checkpoints.watcher import Watcher, is_unchanged
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, Spec, own_folder
from spin_agent.shared.staging import Staging
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.moving import new_aside, private_folder
from spin_agent.sync.workspace import Workspace

_FOR_A_RELAY = 5.0  # seconds to wait for a chunk that this node is itself still fetching
_AFTER_GRACE = 5.0


class Member:
    def __init__(self, spec: Spec, workspace: str, folder: str, calls: Calls) -> None:
        self.watcher: Watcher | None = None  # of the attempt since the last restore
        self._spec, self._workspace, self._folder, self._calls = spec, Workspace(workspace), folder, calls
        self._tree = Tree(folder, [])
        self._turn = 0
        self._lock, self._wanted_by = threading.Lock(), object()
        self._store: Store | None = None
        self._token = ""
        self._baseline = Baseline({}, None)
        self._installation: tuple[Record, Installation] | None = None
        calls.read_chunks = self._chunks
        tasks: dict[str, Callable[..., Reply | None]] = {
            "survey": self._survey,
            "generation": self._generation,
            "inventory": self._inventory,
            "stage": self._stage,
            "apply": self._apply,
            "retire": self._retire,
            "activity": self._activity,
            "capture": self._capture,
            "hold": self._hold,
            "commit": self._commit,
            "release": self._release,
        }
        calls.slow.update((name, functools.partial(self._in_turn, task)) for name, task in tasks.items())

    @property
    def store(self) -> Store:
        if self._store is None:
            raise AgentError("it has not opened its checkpoints yet", code=UNREACHABLE)
        return self._store

    def resolve_paths(self) -> Tree:
        tree = Tree(self._folder, outermost(self._spec["checkpoints"]), self._spec["shared"])
        tree.refuse_links_out()
        return tree

    def watch(self) -> Watcher:
        self.watcher = Watcher(self._tree, self._baseline.files)
        return self.watcher

    def note_activity(self, paths: Iterable[str]) -> None:
        self.store.note_activity({root for root in map(self._tree.root_of, paths) if root})

    def leave(self) -> None:
        """Cancel what is under way and refuse more, so that the process does not exit with files half replaced."""
        self._turn = 1 << 62
        with self._alone(lambda: None):
            if self._store:
                self._tree.release_disks(self._token)
                remove_tree(f"{self._store.data}/stage")
                self._store.unlock()

    def _in_turn(self, task: Callable[..., Reply | None], check: Check, turn: int, **arguments: Any) -> Reply | None:
        if turn < self._turn:
            raise AgentError("it has gone on to a later attempt", code=UNREACHABLE)
        self._turn = turn
        with self._alone(check) as check_both:
            self._open_store()
            return task(check_both, **arguments)

    @contextlib.contextmanager
    def _alone(self, check: Check) -> Iterator[Check]:
        """One task runs at a time. A leader that sends another has given up the one before."""
        me = self._wanted_by = object()

        def check_both() -> None:
            check()
            if self._wanted_by is not me:
                raise cancelled()

        with self._lock:
            yield check_both

    def _open_store(self) -> None:
        if self._store:
            return
        if not os.path.isdir(self._folder):
            raise AgentError("it does not have the job's folder yet", code=UNREACHABLE)
        root, spec, me = self._workspace.root, self._spec, self._calls.me
        self._tree = self.resolve_paths()
        path, places = store.location(root, self._folder, spec, me), list(self._tree.places.values())
        if (earlier := spec["from_job"]) and not spec["carried"]:
            folder = self._workspace.job_folder(earlier)
            store.inherit(store.location(root, folder if os.path.isdir(folder) else root, spec, me), path, places)
        opened = Store(path, places)
        opened.lock()
        self._store = opened
        if (record := opened.newest()) and record.is_final:
            self._baseline = Baseline(record.generation.view(record.rank), None)

    # Restoring.

    def _survey(self, check: Check, token: str) -> Reply:
        if not token.isalnum():
            raise AgentError(f"{token!r} cannot be part of a file's name")
        if self.watcher and not self.watcher.activity["ending"]:
            raise AgentError("its processes have not ended yet", code=UNREACHABLE)
        self._tree.release_disks(self._token)
        self._tree, self._token = self.resolve_paths(), token
        held = {"latest": self.store.latest, "safe": self.store.safe}
        return {
            "records": {name: (one.generation.order, one.generation.job) for name, one in held.items() if one},
            "floor": self.store.floor,
            "disks": self._tree.claim_disks(token, self._calls.me),
        }

    def _generation(self, check: Check, which: str) -> Reply:
        record = self.store.safe if which == "safe" else self.store.latest
        return {"generation": record.generation._asdict() if record else None}

    def _inventory(self, check: Check, roots: list[str], epoch: int | None) -> Reply:
        margin = self._spec["grace"] + _AFTER_GRACE
        changes = inventory.take(self._tree.only(roots), self.store, epoch, margin, check)
        self._baseline = Baseline({**self._baseline.files, **changes.written}, None)
        self.store.hold((0, 1), _chunks_of(changes.written.values()))
        return {"changes": self._as_own(changes), "pushed": inventory.pushed(self._workspace, changes.written)}

    def _stage(
        self,
        check: Check,
        wanted: Mapping[str, Any],
        rank: int | None,
        roots: list[str],
        descends_from: Sequence[int],
        relay: str | None,
        contacts: Mapping[str, Contact],
    ) -> None:
        """`roots` are those that this member is to write; another may do so for a disk that they share."""
        self._tree.release_disks(self._token)
        self._calls.learn(contacts)
        record = Record(generation.load(wanted), rank)
        self._tree.check(record.generation)
        baseline = self._baseline
        baseline.adopt(_order(descends_from), self.watcher)
        if baseline.order and baseline.order > _order(descends_from):
            baseline.order = None  # it has a newer save, which must not be deleted
        tree = self._tree.only(roots)
        files = {path: file for path, file in record.generation.view(rank).items() if tree.root_of(path)}
        logs = self.watcher.writes.logs if self.watcher else set()
        pushed = self._workspace.inputs_of(own_folder(self._spec)).files
        installation = Installation(tree, f"{self.store.data}/stage", files, baseline.files, logs, pushed, check)
        self._installation, staging = (record, installation), installation.staging
        for name, _ in staging.missing():
            check()
            if (data := self.store.read(name) or installation.donors.read(name)) is not None:
                staging.accept([data])

        def sources_of(file: File) -> list[str]:
            holders = file.holders[:: -1 if (rank or 0) % 2 else 1]
            return list(dict.fromkeys([*(one for one in holders if one in contacts), *contacts]))

        lacking = installation.lacking.items()
        fetch(self._calls, lacking, sources_of, staging.lacks, lambda data: staging.accept([data]), check, relay)

    def _apply(self, check: Check, was_interrupted: bool, is_final: bool) -> Reply:
        if self._installation is None:
            raise AgentError("its supervisor has restarted", code=UNREACHABLE)
        (record, installation), self._installation = self._installation, None
        aside = new_aside(private_folder(self._workspace.private, self._tree.places.values()))
        last = self.store.newest()  # an earlier job may have broken off
        was_interrupted = was_interrupted or bool(
            last and not last.is_final and last.generation.job != self._spec["id"]
        )
        moved = installation.apply(aside, self._baseline.files if self._baseline.order else {}, was_interrupted)
        self._tree, self.watcher = self._tree.only(record.generation.roots), None
        self._baseline = Baseline(record.generation.view(record.rank), record.generation.order)
        if is_final and self._baseline.files:
            records.sync_disk(self._folder)  # the next job trusts these files, and the store's copy will go
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            self.store.record(record._replace(is_final=is_final))
        self.note_activity(self._baseline.files)
        return {"moved": len(moved), "first": moved[:1], "aside": aside, "installed": len(installation.lacking)}

    def _retire(self, check: Check, keeps_record: bool) -> None:
        self._tree.release_disks(self._token)
        record = self.store.latest
        self.store.clear(but=["latest.json"] if keeps_record and record and record.is_final else [])

    def _chunks(self, names: list[str], as_relay: bool) -> Iterator[bytes]:
        staging = self._installation[1].staging if self._installation else None
        for name in names if self._store else ():
            if staging and as_relay:
                as_relay = _await_chunk(staging, name)
            if data := self._read(name) or (staging and staging.index.read(name)):
                yield data

    def _read(self, name: str) -> bytes | None:
        return self.store.read(name) or self._baseline.read(name, self._tree, self.store.newest())

    # While an attempt runs.

    def _activity(self, check: Check) -> Reply:
        return {"activity": self._watching().activity}

    def _capture(self, check: Check, since: Sequence[int], only_logs: bool) -> Reply:
        watcher, order = self._watching(), (since[0], since[1] + 1)
        self._baseline.adopt(_order(since), watcher)
        self._baseline.pending = None
        self.store.hold(order, [])
        self.store.collect()
        taken = capture(watcher, self._tree, self.store, self._baseline.files, only_logs, check)
        self._baseline.propose(order, taken)
        self.store.hold(order, _chunks_of(taken.changes.written.values()))
        return {"activity": taken.activity, "changes": self._as_own(taken.changes)}

    def _hold(
        self,
        check: Check,
        order: Sequence[int],
        files: list[tuple[str, Sequence[Any]]],
        keep: list[Sequence[int]],
        contacts: Mapping[str, Contact],
    ) -> None:
        """Store these files. Here a file's `holders` are the members to fetch it from."""
        self._calls.learn(contacts)
        wanted = [(path, File(*fields)) for path, fields in files]
        sizes = {name: size for _, file in wanted for name, _, size in file.entry.chunks()}
        self.store.hold(_order(order), sizes)
        self.store.collect([_order(order), *map(_order, keep)])
        lacking = [name for name in sizes if check() or self.store.lacks(name)]
        try:
            if lacking:
                self.store.check_room(sum(map(sizes.__getitem__, lacking)))
        except AgentError:
            self._give_room_back(_order(order))
            raise
        for name in lacking:
            check()
            if data := self._read(name):
                self.store.accept(data)
        fetch(self._calls, wanted, lambda file: file.holders, self.store.lacks, self.store.accept, check)
        self.store.sync()

    def _give_room_back(self, order: Order) -> None:
        """Training comes first. If it is short of room too, this node's own files must stand in for their copies."""
        self.store.hold(order, [])
        self.store.collect()
        try:
            self.store.check_room(0)
        except AgentError:
            statuses = self._tree.scan()
            intact = (file for path, file in self._baseline.files.items() if is_unchanged(file, statuses.get(path)))
            self.store.discard(_chunks_of(intact))

    def _commit(self, check: Check, wanted: Mapping[str, Any], is_safe: bool) -> None:
        self._tree.check(save := generation.load(wanted))
        self.store.record(Record(save), is_safe)

    def _release(self, check: Check, safe: Sequence[int], deleted: list[str]) -> None:
        """Free what the safe generation does not need. `deleted` are the paths that it no longer has."""
        self.store.raise_floor(_order(safe))
        pending = self._baseline.pending
        self.store.collect([_order(safe), *([pending[0]] if pending else [])])
        if self.watcher:
            self._baseline.follow_deletions(_order(safe), deleted, self.watcher)

    def _watching(self) -> Watcher:
        if self.watcher is None:
            raise AgentError("it is not watching the checkpoints", code=UNREACHABLE)
        return self.watcher

    def _as_own(self, changes: generation.Changes) -> generation.Changes:
        me = [self._calls.me]
        return changes._replace(written={path: file._replace(holders=me) for path, file in changes.written.items()})


def _await_chunk(staging: Staging, name: str) -> bool:
    with staging.progress:
        return staging.progress.wait_for(lambda: not staging.lacks(name), _FOR_A_RELAY)


def _order(pair: Sequence[int]) -> Order:
    return pair[0], pair[1]


def _chunks_of(files: Iterable[File]) -> Iterator[str]:
    return (name for file in files for name, _, _ in file.entry.chunks())
