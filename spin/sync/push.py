"""Making the nodes' workspaces match the project."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from spin.config import Node, fold_names
from spin.core.cache import CacheFile
from spin.core.parallel import start
from spin.errors import name_some
from spin.reporter import Reporter
from spin.sync import commits
from spin.sync.advice import Adviser
from spin.sync.content import LocalContent, SourceChanged
from spin.sync.distribution import SPARE_TIMEOUT, Distribution, await_links, new_token, retrying, spares_among
from spin.sync.git import GitFailed
from spin.sync.ignore import Ignore
from spin.sync.manifest_lines import ManifestLines
from spin.sync.scan import Hasher, Tree, walk
from spin.transport.context import Context
from spin.transport.head_start import head_start
from spin.transport.link import Link
from spin_agent.shared.operations import sync

if TYPE_CHECKING:  # its dataclasses are slow to define, and a `run` without a push needs none
    from spin.sync.results import PushResult

_WORTH_READING = 64_000_000  # bytes; the most that is hashed just to learn whether the project has changed
_ABSENT_SPARE_TIMEOUT = 0.3  # seconds, so that --watch stays quick while a spare is away; its login goes on meanwhile


class PreparedPush(NamedTuple):
    """A push for the caller to deliver. Call `finish` once every node has applied it."""

    snapshot: str
    request: sync.SmallPush
    payload: bytes
    finish: Callable[[Mapping[Node, sync.SmallPushResult]], None]


class Pusher:
    """Keeps the hashes and the last manifest in memory between pushes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._root = context.project.root
        self._last_file = CacheFile("last-push", str(self._root), context.config.name)
        self._last_id_file = CacheFile("snapshot", str(self._root), context.config.name)
        self._last: ManifestLines | None = None
        self._overruled_file = CacheFile("overruled", str(self._root))
        self._adviser = Adviser(context.reporter, self._root, context.config.name)
        self._spare_timeout = SPARE_TIMEOUT
        self.tree = Tree(str(self._root))  # as it was last seen
        self.ignore: Ignore | None = None  # the rules that were applied to it

    @functools.cached_property
    def _hasher(self) -> Hasher:
        return Hasher(str(self._root))

    def push(self, nodes: Sequence[Node], *, force: bool = False, dry_run: bool = False) -> PushResult:
        connections = self._context.connections
        sent_before = connections.bytes_sent
        spares, timeout = spares_among(self._context, nodes), self._spare_timeout

        def attempt() -> PushResult:
            token, prescanning = self._begin(nodes)
            connecting = {node: start(self._get_ready, node, token, prescanning) for node in nodes}
            ignore = self._walk()
            content = self._read(ignore, dry_run)
            record_commit = None if dry_run else self._ask_for_commit(content.changed)
            stays = self._staying(ignore)
            distribution = Distribution(
                self._context, content, token=token, force=force, dry_run=dry_run, stays=stays, spare_timeout=timeout
            )
            try:
                staged, applied = distribution.run(await_links(connecting, spares, timeout))
            except SourceChanged as error:
                self._hasher.forget(error.path)
                raise
            from spin.sync.results import summarise

            self._spare_timeout = SPARE_TIMEOUT if spares <= staged.keys() else _ABSENT_SPARE_TIMEOUT
            if record_commit:
                record_commit(content.snapshot)
                self._remember(content)
            ignored = {path: str(rule) for path, rule in sorted(self.tree.ignored.items())} if dry_run else None
            return summarise(content, staged, applied, connections.bytes_sent - sent_before, dry_run, ignored)

        try:
            result = retrying(attempt, also=SourceChanged)
        finally:
            self._adviser.after_push()
        report_side_effects(self._context.reporter, result)
        return result

    def prepare_small(self, nodes: Sequence[Node]) -> PreparedPush | None:
        """Fit the change since the last push into one request, without asking any node. If None, call `push`."""
        if self._last_push() is None:
            return None
        token, _ = self._begin(nodes)
        ignore = self._walk()
        if self._hasher.unread_bytes(self.tree) > _WORTH_READING:
            return None
        content = self._read(ignore, dry_run=False)
        try:
            delta, payload = content.guess(len(nodes))
        except SourceChanged as error:
            self._hasher.forget(error.path)
            return None
        if payload is None:
            return None
        self._ask_for_commit(content.changed)(content.snapshot)
        released = list(filter(self._staying(ignore), delta["removed"] if delta else []))
        request = sync.SmallPush(
            token=token, owner=self._context.owner, snapshot=content.snapshot, delta=delta, released=released
        )

        def finish(results: Mapping[Node, sync.SmallPushResult]) -> None:
            from spin.sync.results import summarise

            self._remember(content)
            self._adviser.after_push()
            report_side_effects(self._context.reporter, summarise(content, results, results, bytes_sent=0))

        return PreparedPush(content.snapshot, request, payload, finish)

    def last_snapshot(self) -> str | None:
        """What this machine last pushed to this set. The nodes may hold something else by now."""
        return self._last_id_file.read().get("snapshot")

    def _begin(self, nodes: Sequence[Node]) -> tuple[str, Collection[Link]]:
        """Return a token for the transfer, and the links whose nodes are already checking their files for it."""
        prescan = head_start.take_prescan(self._context.workdir, (node.name for node in nodes))
        return (prescan.token, prescan.links) if prescan else (new_token(), ())

    def _get_ready(self, node: Node, token: str, prescanning: Collection[Link]) -> Link:
        """Connect, and have the node check its files while the project is read here."""
        link = self._context.connections.link(node, unconfirmed=True)
        if link not in prescanning:
            link.send(sync.prescan(workdir=self._context.workdir, token=token))
        return link

    def _read(self, ignore: Ignore, dry_run: bool) -> LocalContent:
        last = self._last_push()
        changed = (
            self.tree.files
            if last is None
            else [*self._hasher.unread(self.tree), *self._hasher.known.differing_from(last)[0]]
        )
        self._adviser.before_push(self.tree, ignore, changed, last or ManifestLines([]), dry_run)
        files = self._hasher.manifest(self.tree, self._context.reporter)
        return LocalContent(self.tree.root, files, self._context.connections.transport.compresses, last)

    def _staying(self, ignore: Ignore) -> Callable[[str], bool]:
        """A test of whether a path has left the manifest only because it is ignored now. The nodes keep those."""
        removed = self._removed_from_git(ignore)
        return lambda path: path not in removed and ignore.excludes(path) is not None

    def _remember(self, content: LocalContent) -> None:
        if content.files is not self._last or self.last_snapshot() != content.snapshot:
            self._last_file.write({"snapshot": content.snapshot, "lines": content.files.lines})
            self._last_id_file.write({"snapshot": content.snapshot})
        self._last = content.files

    def current_snapshot(self) -> str | None:
        """The project's snapshot now, or None if so much has changed that it is not worth reading."""
        self._walk()
        if self._hasher.unread_bytes(self.tree) > _WORTH_READING:
            return None
        files = self._hasher.manifest(self.tree, Reporter())
        record_commit = self._ask_for_commit(edited=())
        record_commit(files.snapshot)  # what was pushed may have been committed since
        return files.snapshot

    def _walk(self) -> Ignore:
        self.ignore = ignore = Ignore(self._root)
        self.tree = walk(self._root, ignore)
        return ignore

    def _ask_for_commit(self, edited: Collection[str]) -> Callable[[str], None]:
        """Start git. Returns the function that waits for its answer, and records it for the files' snapshot."""
        asking = start(commits.state_of_files, self.tree, edited)

        def record(snapshot: str) -> None:
            try:
                state = asking.result()
            except GitFailed as failure:
                self._adviser.about_commit(failure)
                return
            self._adviser.about_commit(None)
            if state:
                commits.record(self._root, snapshot, state)

        return record

    def _removed_from_git(self, ignore: Ignore) -> set[str]:
        """Deleted files that were sent only because git tracked them. They look ignored now, yet must not stay."""
        before = set(self._overruled_file.read())
        now = set(self.tree.metadata(ignore.overruled))
        removed = {path for path in before - now if not os.path.lexists(self._root / path)}
        if now | removed != before:
            self._overruled_file.write(dict.fromkeys(now | removed))
        return removed

    def _last_push(self) -> ManifestLines | None:
        if self._last is None and (record := self._last_file.read()):
            self._last = ManifestLines(record["lines"], record["snapshot"])
        return self._last


def report_side_effects(reporter: Reporter, result: PushResult) -> None:
    said: dict[str, list[str]] = collections.defaultdict(list)
    for node in result.nodes:
        if node.kept:
            advice = "To have yours again, delete it there and push."
            said[f"keeping the node's own version of {name_some(node.kept)}. {advice}"].append(node.name)
        if node.moved_aside:
            said[f"moved {name_some(node.moved_aside)} aside, to {node.aside}"].append(node.name)
        if node.running_jobs:
            jobs = name_some(node.running_jobs)
            subject = f"job {jobs} is" if len(node.running_jobs) == 1 else f"each of the jobs {jobs} is"
            said[f"{subject} running in this workspace, and sees what is pushed"].append(node.name)
    for text, names in said.items():
        reporter.warn(f"{fold_names(names)}: {text}")
