"""Making one tree of what several nodes hold, as if they had written it to one disk."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from spin.config import Node, fold_names
from spin.errors import name_some
from spin.sync.listing import compare
from spin.transport.context import Context
from spin_agent.shared.operations import sync


def one_of_each(context: Context, job: str | None, listings: Mapping[Node, sync.FileList]) -> dict[Node, sync.FileList]:
    """Leave each path in one node's listing only: that of the node which wrote it last. Warn if the others' differ."""
    clocks, fingerprints = context.connections.clock_offsets(), compare(context, job, listings)
    newest: dict[str, tuple[float, Node]] = {}
    versions: dict[str, set[object]] = collections.defaultdict(set)
    for node, listing in listings.items():
        for path, kind, (size, modified, *_) in listing["files"]:
            versions[path].add((kind, size, fingerprints[node].get(path)))
            written = modified / 1e9 - clocks.get(node.name, 0.0)
            if path not in newest or written > newest[path][0]:
                newest[path] = written, node
    if differing := [path for path in sorted(versions) if len(versions[path]) > 1]:
        winners = fold_names(dict.fromkeys(newest[path][1].name for path in differing))
        context.reporter.warn(f"the nodes hold different {name_some(differing)}; the newest is taken, from {winners}")
    return {
        node: {**listing, "files": [file for file in listing["files"] if newest[file[0]][1] == node]}
        for node, listing in listings.items()
    }
