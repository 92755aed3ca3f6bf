"""Making the nodes' workspaces match the project."""

from __future__ import annotations

import collections
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from spin.cache import CacheFile
from spin.config import Node, fold_names
from spin.errors import name_some
from spin.reporter import Reporter, human_size
from spin.sync.content import LocalContent, SourceChanged
from spin.sync.ignore import Ignore
from spin.sync.results import PushResult, summarise
from spin.sync.scan import Hasher, Tree, walk
from spin.sync.spread import Spread, new_token, retrying
from spin.target import Target
from spin.transport.fleet import start_each
from spin.transport.link import Link
from spin_agent.sync import manifest
from spin_agent.sync.manifest import Manifest

_LARGE = 100_000_000  # bytes of new files; beyond this, the largest folders are named first
_WORTH_READING = 64_000_000  # to learn whether the project has changed


class Pusher:
    """Keeps the hashes and the last manifest in memory between pushes."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._root = target.project.root
        self._hasher = Hasher(str(self._root))
        self._last_file = CacheFile("pushed", str(self._root), target.config.name)
        self._last: tuple[str, Manifest] | None = None
        self.tree = Tree(str(self._root))  # as it was last seen

    def push(self, nodes: Sequence[Node], *, force: bool = False, dry_run: bool = False) -> PushResult:
        fleet = self._target.fleet
        sent_before = fleet.bytes_sent
        advised = False

        def attempt() -> PushResult:
            nonlocal advised
            token = new_token()
            connecting = start_each(nodes, lambda node: self._get_ready(node, token))  # while the project is read
            ignore = Ignore(self._root)
            self.tree = walk(self._root, ignore)
            last = self._last_push()
            if not advised:
                _advise(self._target.reporter, self.tree, ignore, last[1] if last else {})
                advised = True
            files = self._hasher.manifest(self.tree, self._target.reporter)
            content = LocalContent(self.tree.root, files, fleet.transport.compresses, last)

            def stays(path: str) -> bool:
                return ignore.excludes(path) is not None

            spread = Spread(self._target, content, token=token, force=force, dry_run=dry_run, stays=stays)
            try:
                replies = spread.run(connecting())
            except SourceChanged as error:
                self._hasher.forget(error.path)
                raise
            if not dry_run and (last is None or last[0] != content.snapshot):
                self._last = (content.snapshot, files)
                entries = {path: tuple(entry) for path, entry in files.items()}
                self._last_file.write({"snapshot": content.snapshot, "files": entries})
            ignored = {path: str(rule) for path, rule in sorted(self.tree.ignored.items())} if dry_run else None
            return summarise(content, replies, fleet.bytes_sent - sent_before, dry_run, ignored)

        result = retrying(attempt, also=SourceChanged)
        report_side_effects(self._target.reporter, result)
        return result

    def _get_ready(self, node: Node, token: str) -> Link:
        link = self._target.fleet.link(node)
        link.send("glance", workdir=self._target.workdir, token=token)
        return link

    def current_snapshot(self) -> str | None:
        """The project's snapshot now, or None if so much has changed that it is not worth reading."""
        self.tree = walk(self._root, Ignore(self._root))
        if self._hasher.unread_bytes(self.tree) > _WORTH_READING:
            return None
        return manifest.snapshot_id(self._hasher.manifest(self.tree, Reporter()))

    def _last_push(self) -> tuple[str, Manifest] | None:
        if self._last is None and (record := self._last_file.read()):
            self._last = (record["snapshot"], manifest.load(record["files"]))
        return self._last


def _advise(reporter: Reporter, tree: Tree, ignore: Ignore, last: Manifest) -> None:
    """Say what the user may not have meant to send, before it is read."""
    if tree.special:
        reporter.warn(f"skipping what is not a file, folder or link: {name_some(sorted(tree.special))}")
    new = sorted(tree.files.keys() - last.keys())
    sizes: collections.Counter[str] = collections.Counter()
    for path in new:
        top, slash, _ = path.partition("/")
        sizes[top + slash] += tree.files[path].st_size
    if sizes.total() > _LARGE:
        largest = ", ".join(f"{top} ({human_size(size)})" for top, size in sizes.most_common(3))
        reporter.warn(
            f"sending {human_size(sizes.total())} of new files. Largest: {largest}. .spinignore leaves paths out."
        )
    if strays := [path for path in new if stat.S_ISLNK(tree.files[path].st_mode) and _leads_out(tree.root, path)]:
        reporter.warn(
            f"sending links that lead out of the project, and not what they lead to: {name_some(strays)}. "
            "An ignore rule matches a link only if it does not end in /."
        )
    if new and ignore.filename == ".spinignore":
        git = Ignore(Path(tree.root), ".gitignore")
        hidden = [path for path in new if (rule := git.excludes(path)) and rule.source != "built-in"]
        if hidden:
            reporter.warn(f"sending files that git ignores: {name_some(hidden, 10)}")


def _leads_out(root: str, link: str) -> bool:
    return not Path(os.path.realpath(f"{root}/{link}")).is_relative_to(root)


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
