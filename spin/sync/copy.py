"""Copying a data set or a checkpoint to the nodes. It does not become part of the project's snapshot."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from spin.config import Node
from spin.core.parallel import each
from spin.errors import Refused, SpinError, name_some
from spin.sync.content import Content, LocalContent, NodeContent, SourceChanged
from spin.sync.distribution import Distribution, new_token, retrying
from spin.sync.listing import warn_of_missing_code
from spin.sync.push import report_side_effects
from spin.sync.results import PushResult, summarise
from spin.sync.scan import Hasher, Tree, metadata_of, walk
from spin.transport.context import Context
from spin_agent.shared import manifest
from spin_agent.shared.operations import sync


def copy(
    context: Context,
    path: str,
    source: Node | None,
    nodes: Sequence[Node],
    force: bool,
    job: str | None = None,
    optional: Collection[Node] = (),
) -> PushResult:
    """`source` None is the project. `job` names the isolated folder to copy within, in place of the workspace.

    An `optional` node that cannot take the copy is left out, with a warning.
    """
    connections = context.connections
    if manifest.is_within(path, context.config.shared):  # a job's folder only links to these
        job = None
    if job or optional:
        nodes = _having_folder(context, nodes, job, optional)
    target = _inside(context, job) if job else context
    sent_before = connections.bytes_sent

    def attempt() -> PushResult:
        token = new_token()
        content = _on_node(context, path, source, job, token) if source else _in_project(context, path)
        links = each([node for node in nodes if node != source], connections.link)
        staged, applied = Distribution(target, content, token=token, copy=True, force=force).run(links)
        return summarise(content, staged, applied, connections.bytes_sent - sent_before)

    try:
        result = retrying(attempt, also=SourceChanged)
    finally:
        if source:
            connections.notify(source, sync.withdraw())
    report_side_effects(context.reporter, result)
    return result


def _having_folder(context: Context, nodes: Sequence[Node], job: str | None, optional: Collection[Node]) -> list[Node]:
    """A job's folder is never made here, since a later --from would take it for one that has been partly removed."""
    answers = context.connections.call_each(
        nodes, sync.list_files(workdir=context.workdir, job=job, paths=[], recursive=False)
    )
    for node in optional:
        if error := answers.errors.pop(node, None):
            context.reporter.warn(f"{node.name} is left out: {error.cause}")
    for error in answers.errors.values():
        if isinstance(error, Refused) and error.code == "no-folder":
            error.next_step = "To resume the job there, use `run --from JOB --checkpoints PATH`."
    return list(answers.all())


def _inside(context: Context, job: str) -> Context:
    """To a copy, an isolated job's folder is one more workspace."""
    workdir = f"{context.config.workdir}/{manifest.PRIVATE}/jobs/{job}"
    return context._replace(config=replace(context.config, workdir=workdir))


def _in_project(context: Context, path: str) -> Content:
    root = context.project.root
    if (root / path).is_dir():
        tree = walk(root, None, path)
    elif (root / path).is_symlink():
        raise SpinError(f"{path} is a link, and would lead nowhere on the nodes", "Copy the file that it leads to.")
    elif (root / path).is_file():
        tree = Tree(str(root))
        folder, _, name = path.rpartition("/")
        tree.add(folder, {name: metadata_of(os.lstat(root / path))})
    else:
        raise SpinError(f"{path} is not in the project", "Check the path, or name the node that has it with --from.")
    if tree.special:
        context.reporter.warn(f"skipping what is not a file, folder or link: {name_some(tree.special)}")
    files = Hasher(str(root), path).manifest(tree, context.reporter)
    return LocalContent(str(root), files, context.connections.transport.compresses)


def _on_node(context: Context, path: str, node: Node, job: str | None, token: str) -> Content:
    workdir = context.workdir
    listing = context.connections.call(node, sync.list_files(workdir=workdir, job=job, paths=[path], recursive=True))
    warn_of_missing_code(context, {node: listing})
    if not listing["matched"]:
        if job:
            raise SpinError(
                f"{path} is not in the job's folder", "`spinctl ls --job` shows what is.", nodes=[node.name]
            )
        advice = "`spinctl ls` shows what is. An isolated job's files need --job JOB."
        raise SpinError(f"{path} is not in the workspace", advice, nodes=[node.name])
    paths = [name for name, kind, _ in listing["files"] if kind != "other"]
    link = context.connections.link(node)
    links = [name for name, kind, _ in listing["files"] if kind == "link"]
    offer = link.call(sync.offer(workdir=workdir, job=job, paths=paths, links=links, token=token, live=False))
    for name, why in offer["skipped"].items():
        raise SpinError(f"{name} cannot be copied: {why}", "Try again when it is whole.", nodes=[node.name])
    files = manifest.decompress(offer["payload"])
    if strays := [name for name in files if not _was_asked_for(name, path)]:
        raise SpinError(f"it offered files that were not asked for: {name_some(sorted(strays))}", nodes=[node.name])
    return NodeContent(files, node, link, token)


def _was_asked_for(name: str, pattern: str) -> bool:
    top = "/".join(name.split("/")[: pattern.count("/") + 1])
    return top == pattern or fnmatch.fnmatchcase(top, pattern)
