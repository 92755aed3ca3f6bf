"""Fetching files from nodes, each node's into a folder of its own, or all into one.

A file arrives whole and verified, or not at all. A node's answers are not trusted: no path may leave the folder, and
nothing is written through a link. A local file is replaced only if an earlier pull wrote it.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import itertools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spin.config import Node
from spin.core.cache import CacheFile, key_of
from spin.core.parallel import each
from spin.errors import Refused, SpinError, name_some
from spin.sync.distribution import new_token, retrying
from spin.sync.listing import warn_of_missing_code
from spin.sync.merge import one_of_each
from spin.transport.context import Context, refuse_link
from spin.transport.link import Link
from spin_agent.shared import chunks, manifest
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import Entry, Manifest
from spin_agent.shared.operations import sync
from spin_agent.shared.operations.sync import BEING_WRITTEN, KEPT_OPEN
from spin_agent.shared.paths import runtime_dir
from spin_agent.shared.staging import Staging

_IN_FLIGHT = 4
_DIFFERENT = "a different local file is in the way"


@dataclass
class NodePull:
    name: str
    folder: str
    fetched: list[str] = field(default_factory=list)  # or, in a dry run, would be
    unchanged: int = 0
    bytes_received: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # each path, and why
    moved_aside: dict[str, str] = field(default_factory=dict)
    shared_with: str | None = None  # the node in whose folder its files are, if they share a disk
    error: str | None = None


@dataclass(frozen=True)
class PullResult:
    nodes: list[NodePull]
    dry_run: bool

    @property
    def complete(self) -> bool:
        return not any(node.error or node.skipped for node in self.nodes)


@dataclass(frozen=True)
class PullOptions:
    job: str | None
    destination: Path
    dry_run: bool
    force: bool
    live: bool
    merge: bool = False


def pull(context: Context, nodes: Sequence[Node], paths: Sequence[str] | None, options: PullOptions) -> PullResult:
    """`paths` None means all that jobs wrote. Pulls into one folder take turns."""
    with open(f"{runtime_dir()}/pull-{key_of(os.path.realpath(options.destination))}", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            context.reporter.note(f"waiting for another pull into {options.destination}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        return _pull(context, nodes, paths, options)


def _pull(context: Context, nodes: Sequence[Node], paths: Sequence[str] | None, options: PullOptions) -> PullResult:
    if paths is None:
        request = sync.outputs(workdir=context.workdir, job=options.job, shared=context.config.shared)
    else:
        request = sync.list_files(workdir=context.workdir, job=options.job, paths=paths, recursive=True)
    listings = context.connections.call_each(nodes, request)
    for spare in context.config.spares if listings.values else ():
        if isinstance(error := listings.errors.get(spare), Refused) and error.code == "no-folder":
            context.reporter.warn(f"the spare {spare.name} has no folder of this job")
            del listings.errors[spare]
    warn_of_missing_code(context, listings.values)
    if paths is not None:
        matched = {path for listing in listings.values.values() for path in listing["matched"]}
        if not listings.errors and (absent := [path for path in paths if path not in matched]):
            raise SpinError(
                f"no node has {name_some(absent)}",
                "`spinctl ls` shows what they have. An isolated job's files need --job JOB.",
            )
    if not listings.values:
        listings.all()

    merged = _Folder(options.destination) if options.merge else None
    pullers = {
        node: _Puller(context, node, options, merged or _Folder(options.destination / node.name)) for node in nodes
    }
    if merged:
        listings.values = one_of_each(context, options.job, listings.values)
        if paths and not listings.errors:
            everything = {path for listing in listings.values.values() for path, _, _ in listing["files"]}
            merged.warn_of_leftovers(context, "no node has", paths, everything)
    seen: dict[tuple[object, ...], str] = {}  # the same inode and times on two nodes is one file on a shared disk
    for node, listing in listings.values.items():
        for path, kind, signature in listing["files"]:
            if (first := seen.setdefault((path, *signature), node.name)) != node.name:
                pullers[node].result.shared_with = first
            elif kind != "other":
                if kind == "link" and path in (paths or ()):  # it would have been followed
                    context.reporter.warn(f"{node.name}: {path} is a link that leads nowhere")
                pullers[node].consider(path, kind, list(signature))
        if paths and not merged:
            listed = {path for path, _, _ in listing["files"]}
            pullers[node].folder.warn_of_leftovers(context, f"{node.name} no longer has", paths, listed)

    errors = dict(listings.errors)
    if options.dry_run:
        for puller in pullers.values():
            puller.result.fetched = list(puller.wanted)
    else:
        with context.reporter.progress(
            "fetching", sum(sum(one.wanted.values()) for one in pullers.values())
        ) as advance:
            # In one folder they take turns, or one node could place a link just where another's file is about to go.
            for group in [[node] for node in listings.values] if merged else [list(listings.values)]:
                errors.update(each(group, lambda node: pullers[node].run(advance)).errors)
        with contextlib.suppress(OSError):
            os.rmdir(options.destination / manifest.PRIVATE)
    for node, error in errors.items():
        pullers[node].result.error = error.explanation
    return PullResult([puller.result for puller in pullers.values()], options.dry_run)


class _Folder:
    """A local folder, and what earlier pulls have put in it."""

    def __init__(self, path: Path) -> None:
        self.path = str(path)
        self._cache = CacheFile("pulled", self.path)
        self.pulled: dict[str, Any] = self._cache.read().get("files", {})  # path -> [its signature there, and here]

    def remember(self) -> None:
        self._cache.write({"files": self.pulled})

    def warn_of_leftovers(self, context: Context, who_lacks: str, named: Sequence[str], listed: set[str]) -> None:
        """Warn of pulled files that are gone from where they came from, since two checkpoints' shards could be mixed.

        They are not deleted: they may be the only copies.
        """
        gone = [path for path in self.pulled if listed.isdisjoint([path, *manifest.ancestors(path)])]
        # A path that is itself named was pulled as a link, and is about to be replaced by its folder.
        left = [path for path in gone if path not in named and manifest.is_within(path, named)]
        if left := [path for path in left if os.path.lexists(f"{self.path}/{path}")]:
            context.reporter.warn(f"{who_lacks} {name_some(left)}, which an earlier pull left in {self.path}")


class _Puller:
    def __init__(self, context: Context, node: Node, options: PullOptions, folder: _Folder) -> None:
        self._context, self._node, self._options, self.folder = context, node, options, folder
        stage = options.destination / manifest.PRIVATE / node.name
        for path in (stage.parent, stage) if options.merge else (Path(folder.path), stage.parent, stage):
            refuse_link(path)
        self._folder, self._stage, self._pulled = folder.path, str(stage), folder.pulled
        self._links: set[str] = set()
        self.wanted: dict[str, int] = {}
        self.result = NodePull(node.name, self._folder)

    def consider(self, path: str, kind: sync.FileKind, signature: list[int]) -> None:
        if not manifest.is_safe(path):
            self.result.skipped[path] = "its name would lead out of the folder"
        elif self._pulled.get(path) == [signature, self._local_signature(path)]:
            self.result.unchanged += 1
        elif kind == "link" and self._was_followed(path):
            self._context.reporter.note(f"{self._node.name}: {path} stays as it was fetched; name it to fetch it again")
        else:
            self.wanted[path] = signature[0]
            if kind == "link":
                self._links.add(path)

    def _was_followed(self, link: str) -> bool:
        """Whether an earlier pull brought what this link leads to. The link must not replace that only copy."""
        local = f"{self._folder}/{link}"
        if os.path.islink(local) or not os.path.exists(local):
            return False
        return link in self._pulled or any(path.startswith(f"{link}/") for path in self._pulled)

    def run(self, advance: Callable[[int], None]) -> None:
        if not self.wanted:
            return
        try:
            retrying(lambda: self._fetch_all(advance))
            for _ in range(2):
                changing = [path for path, why in self.result.skipped.items() if why == BEING_WRITTEN]
                self.wanted = dict.fromkeys(changing, 0)
                retrying(lambda: self._fetch_all(lambda _: None))
            shutil.rmtree(self._stage)
        except (OSError, AgentError) as error:
            cause, advice = AgentError.of(error).cause, "Mend that and pull again; what has arrived is kept."
            raise SpinError(f"its files cannot be stored on this machine: {cause}", advice) from None
        finally:
            self.folder.remember()
            self._context.connections.notify(self._node, sync.withdraw())

    def _fetch_all(self, advance: Callable[[int], None]) -> None:
        while batch := list(itertools.islice(self.wanted, KEPT_OPEN)):
            self._fetch(self._context.connections.link(self._node), batch, advance)
            for path in batch:
                del self.wanted[path]

    def _fetch(self, link: Link, paths: list[str], advance: Callable[[int], None]) -> None:
        token = new_token()
        workdir, job, live = self._context.workdir, self._options.job, self._options.live
        links = [path for path in paths if path in self._links]
        offer = link.call(sync.offer(workdir=workdir, job=job, paths=paths, links=links, token=token, live=live))
        offered, signatures = manifest.decompress(offer["payload"]), offer["signatures"]
        files: Manifest = {}
        donors = chunks.ChunkIndex()
        for path in paths:
            self.result.skipped.pop(path, None)
            if path in offered:
                self._remove_own_link_above(path)
            if path not in offered:
                self.result.skipped[path] = str(offer["skipped"].get(path))
            elif (local := self._local_entry(path)) and local.same_bytes(offered[path]):
                self._pulled[path] = [list(signatures[path]), self._local_signature(path)]
                self.result.unchanged += 1
            elif self._obstacle(path) and not self._options.force:
                self.result.skipped[path] = _DIFFERENT
            else:
                files[path] = offered[path]
                if local:
                    donors.add_file(f"{self._folder}/{path}", local)

        staging = Staging(self._stage, files)
        staging.begin(keep_others=True)
        staging.borrow(donors)
        advance(max(sum(self.wanted[path] for path in paths) - staging.missing_bytes, 0))
        self._download(link, token, staging, advance)
        for path, entry in files.items():
            if any(staging.lacks(name) for name, _, _ in entry.chunks()):
                self.result.skipped[path] = BEING_WRITTEN
            else:
                self._place(staging.staged(path), path, entry, list(signatures[path]))

    def _download(self, link: Link, token: str, staging: Staging, advance: Callable[[int], None]) -> None:
        asked: collections.deque[Future[sync.Chunks]] = collections.deque()
        deflate = self._context.connections.transport.compresses

        def receive(down_to: int) -> None:
            while len(asked) > down_to:
                pack, before = asked.popleft().result()["payload"], staging.missing_bytes
                staging.accept(chunks.unpack(pack))
                self.result.bytes_received += len(pack)
                advance(before - staging.missing_bytes)

        for batch in chunks.batches(staging.missing()):
            asked.append(link.send(sync.chunks(token=token, digests=batch, deflate=deflate)))
            receive(down_to=_IN_FLIGHT)
        receive(down_to=0)

    def _place(self, staged: str, path: str, entry: Entry, signature: list[int]) -> None:
        if obstacle := self._obstacle(path):  # again: a link that was placed a moment ago may be above it
            if not self._options.force:
                self.result.skipped[path] = _DIFFERENT
                return
            aside = f"{self._folder}/{obstacle}.local-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
            os.rename(f"{self._folder}/{obstacle}", aside)
            self.result.moved_aside[obstacle] = aside
        if entry.size > manifest.CHUNK_SIZE:  # the node may be given back as soon as this returns
            with open(staged, "rb") as file:
                os.fsync(file.fileno())
        os.utime(staged, ns=(signature[1], signature[1]), follow_symlinks=False)
        os.makedirs(os.path.dirname(f"{self._folder}/{path}"), exist_ok=True)
        os.replace(staged, f"{self._folder}/{path}")
        self._pulled[path] = [signature, self._local_signature(path)]
        self.result.fetched.append(path)

    def _remove_own_link_above(self, path: str) -> None:
        """Remove a link that an earlier pull made, if its folder is now to be fetched in its place."""
        above = self._obstacle(path)
        if above and above != path and os.path.islink(f"{self._folder}/{above}") and self._is_as_pulled(above):
            os.unlink(f"{self._folder}/{above}")
            del self._pulled[above]

    def _is_as_pulled(self, path: str) -> bool:
        return path in self._pulled and self._local_signature(path) == self._pulled[path][1]

    def _obstacle(self, path: str) -> str | None:
        """Return what is in the way: a file or link above the path, or something at it that no pull put there."""
        for folder in reversed(list(manifest.ancestors(path))):
            above = f"{self._folder}/{folder}"
            if os.path.islink(above) or (os.path.lexists(above) and not os.path.isdir(above)):
                return folder
        return path if self._local_signature(path) and not self._is_as_pulled(path) else None

    def _local_signature(self, path: str) -> list[int] | None:
        try:
            return list(manifest.signature(os.lstat(f"{self._folder}/{path}")))
        except OSError:
            return None

    def _local_entry(self, path: str) -> Entry | None:
        if self._obstacle(path) not in (None, path):  # nothing is read through a link either
            return None
        try:
            return manifest.read_entry(f"{self._folder}/{path}")[0]
        except (OSError, AgentError):
            return None
