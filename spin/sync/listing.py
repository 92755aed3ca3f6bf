"""What the workspaces hold."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from spin.config import Node, fold_names
from spin.core.parallel import each
from spin.errors import SpinError
from spin.transport.context import Context
from spin_agent.shared.operations import sync

_MOST_COMPARED = 2000  # paths


@dataclass(frozen=True)
class RemoteFile:
    path: str  # from the top of the workspace
    kind: sync.FileKind
    size: int
    modified: float
    fingerprint: str | None = None  # of sampled content, if other nodes have something of this name and size


@dataclass(frozen=True)
class NodeListing:
    name: str
    folder: str | None
    files: list[RemoteFile]
    error: str | None


@dataclass(frozen=True)
class Listing:
    nodes: list[NodeListing]


def warn_of_missing_code(context: Context, listings: Mapping[Node, sync.FileList]) -> None:
    if full := [node.name for node, listing in listings.items() if listing["lacks_code"]]:
        context.reporter.warn(
            f"the disk of {fold_names(full)} is full, so the job's code is left out; `spinctl clean` frees space"
        )


def list_files(
    context: Context,
    nodes: Sequence[Node],
    path: str,
    recursive: bool,
    job: str | None,
    optional: Collection[Node] = (),
) -> Listing:
    """An `optional` node that fails is left out, with a warning."""
    answers = context.connections.call_each(
        nodes, sync.list_files(workdir=context.workdir, job=job, paths=[path], recursive=recursive)
    )
    for node in optional:
        if error := answers.errors.pop(node, None):
            context.reporter.warn(f"{node.name} is left out: {error.cause}")
    warn_of_missing_code(context, answers.values)
    if not any(answer["matched"] for answer in answers.values.values()):
        answers.all()
        raise SpinError(f"no node has {path or 'a workspace'}", "Check the path, and that the project is pushed.")
    listed = {node: NodeListing(node.name, None, [], error.explanation) for node, error in answers.errors.items()}
    compared = compare(context, job, answers.values)
    for node, answer in answers.values.items():
        files = [
            RemoteFile(name, kind, size, modified / 1e9, compared[node].get(name))
            for name, kind, (size, modified, *_) in answer["files"]
        ]
        listed[node] = NodeListing(node.name, answer["folder"], files, None)
    return Listing([listed[node] for node in nodes if node in listed])


def compare(context: Context, job: str | None, listings: Mapping[Node, sync.FileList]) -> dict[Node, dict[str, str]]:
    """Return each node's fingerprints of the files and folders that the listings alone cannot tell apart."""
    holders: dict[tuple[str, int], list[Node]] = collections.defaultdict(list)
    for node, listing in listings.items():
        for path, kind, (size, *_) in listing["files"]:
            if kind in ("file", "folder"):
                holders[path, size if kind == "file" else -1].append(node)
    asked: dict[Node, list[str]] = collections.defaultdict(list)
    alike = [key for key, nodes in holders.items() if len(nodes) > 1]
    for path, size in sorted(alike, key=lambda key: (key[1] >= 0, -key[1], key[0]))[:_MOST_COMPARED]:  # the large first
        for node in holders[path, size]:
            asked[node].append(path)

    def ask(node: Node) -> dict[str, str]:
        request = sync.fingerprints(workdir=context.workdir, job=job, paths=asked[node])
        return context.connections.call(node, request)["fingerprints"]

    found = each(asked, ask).all()
    return {node: found.get(node, {}) for node in listings}
