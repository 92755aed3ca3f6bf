"""Advice for a job that died of a missing file which another of its nodes has."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from spin.config import Node, fold_names
from spin.core.parallel import each
from spin.jobs.info import JobInfo
from spin.transport.context import Context
from spin_agent.shared import manifest
from spin_agent.shared.jobs import Spec, own_folder
from spin_agent.shared.operations import sync

_MISSING = re.compile(
    r"(?i)no such file|FileNotFound|not found|(can't|cannot|could not|couldn't|unable to) (find|open)"
    r"|(does not|doesn't) exist|no valid checkpoint|no file named"
)
_WORD = re.compile(r"""'([^']+)'(?!\w)|"([^"]+)"|([\w./=+@%-]+)""")
_MOST_WORDS = 64


def advised(context: Context, spec: Spec, info: JobInfo) -> JobInfo:
    """Only nodes that have just answered are asked, and only if the cause reads like a missing file."""
    cause = info.cause
    if cause is None or cause.kind != "exit" or not (words := suspects([cause.message, *reversed(cause.lines)])):
        return info
    heard = context.connections.clock_offsets()
    nodes = [node for node in context.members if node.name in heard]
    found = _compare(context, spec, nodes, {node.name for node in info.nodes}, words) if len(nodes) > 1 else None
    if found is None or manifest.is_within(found[0], spec["checkpoints"]):
        return info
    path, holders, lacking = found
    text = f"{path} is on {fold_names(holders)}, but not on {fold_names(lacking)}. "
    flag = f"--checkpoints {shlex.quote(_checkpoint_path(path, spec, context.project.subdir))}"
    if info.attempt or spec["from_job"]:
        text += f"With `{flag}`, every node starts with the same files there."
    else:
        text += f"If a job saved it, add `{flag}`. Otherwise `spinctl copy` spreads it."
    return replace(info, cause=replace(cause, next_step=text))


def suspects(lines: Iterable[str]) -> list[str]:
    """The words that might be the missing path, those that look most like one first."""
    lines = [line for line in lines if _MISSING.search(line)]
    words = ["".join(groups).rstrip(".") for line in lines for groups in _WORD.findall(line.replace("n't", "nt"))]
    usable = dict.fromkeys(word for word in words if word and word.isprintable() and not re.search(r"[*?\[]", word))
    return sorted(usable, key=lambda word: ("/" not in word, "." not in word))[:_MOST_WORDS]


def _compare(
    context: Context, spec: Spec, nodes: Sequence[Node], ranks: set[str], words: Sequence[str]
) -> tuple[str, list[str], list[str]] | None:
    """Return a file at or in one of these paths, the nodes that have it, and the ranks that do not."""

    def list_files(paths: Sequence[str]) -> dict[Node, sync.FileList]:
        def ask(node: Node) -> sync.FileList:
            folder = own_folder(spec) if node.name in spec["members"] else spec["from_job"] or own_folder(spec)
            request = sync.list_files(workdir=spec["workdir"], job=folder, paths=paths, recursive=False)
            return context.connections.call(node, request)

        return each(nodes, ask).values

    tops = {listing["folder"] for listing in list_files([]).values()}
    paths = list(filter(None, (_from_top(word, tops, spec["subdir"]) for word in words)))
    held = {node.name: {path for path, _, _ in listing["files"]} for node, listing in list_files(paths).items()}
    everything = sorted(set().union(*held.values()))
    for path in (one for named in paths for one in everything if manifest.is_within(one, [named])):
        if lacking := [name for name, files in held.items() if name in ranks and path not in files]:
            return path, [name for name, files in held.items() if path in files], lacking
    return None


def _from_top(word: str, tops: Iterable[str], subdir: str) -> str | None:
    if word.startswith("/"):
        candidates = [posixpath.relpath(word, top) for top in tops]
    else:
        candidates = [posixpath.normpath(posixpath.join(subdir, word))]
    return next(filter(manifest.is_safe, candidates), None)


def _checkpoint_path(path: str, spec: Spec, here: str) -> str:
    """What the user would type for the outermost folder that is not `shared`, and does not hold the working folder."""
    wide = ("", spec["subdir"], *manifest.ancestors(spec["subdir"]), *spec["shared"])
    folders = [folder for folder in manifest.ancestors(path) if folder not in wide]
    return posixpath.relpath(f"/{folders[-1] if folders else path}", f"/{here}")
