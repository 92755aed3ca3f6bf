"""Which of a job's nodes a merged pull reads."""

from __future__ import annotations

from collections.abc import Sequence

from spin.config import Node
from spin.jobs.catalog import Catalog
from spin.transport.context import Context
from spin_agent.shared import manifest


def nodes_to_merge(context: Context, job: str, paths: Sequence[str]) -> list[Node]:
    """The last attempt's. A node that was replaced may hold old saves, or a torn one."""
    catalog = Catalog(context, job)
    info = catalog.find(job)
    ranks = {node.name: node.state for node in info.nodes}
    nodes = [node for node in context.members if node.name in ranks]
    if info.saves and info.saves.merged:
        present = [node for node in nodes if ranks[node.name] != "lost" and node.name not in catalog.errors]
        if present and paths and all(manifest.is_within(path, info.checkpoints) for path in paths):
            return present  # each of them has everything
    elif info.checkpoints and not (info.saves and info.saves.shared):
        state = "did not end in order" if info.is_over else "is not over"
        context.reporter.warn(f"job {job} {state}, so the newest save on its nodes may be incomplete")
    return nodes
