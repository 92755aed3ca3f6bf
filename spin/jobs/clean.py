"""Removing what Spin no longer needs from the nodes. A job's outputs go only if the job is named."""

from __future__ import annotations

import time
from dataclasses import dataclass

from spin.config import Node
from spin.errors import SpinError
from spin.jobs.catalog import Catalog
from spin.target import Target
from spin.transport.fleet import each


@dataclass(frozen=True)
class CleanResult:
    removed: list[str]
    kept: list[str]  # old jobs that hold outputs in a folder of their own
    bytes_freed: int
    unreachable: list[str]


def clean(target: Target, older_than: float, job: str | None) -> CleanResult:
    catalog = Catalog(target)
    if job is None:
        cutoff = time.time() - older_than
        doomed = [info.id for info in catalog.jobs if info.ended and info.ended.timestamp() <= cutoff]
    elif (named := catalog.find(job)).is_over:
        doomed = [named.id]
    else:
        raise SpinError(f"job {named.id} is {named.state}", "Stop it first.")
    # A record left behind on one node would later tell of a job that lost all the others.
    doomed = [one for one in doomed if catalog.errors.keys().isdisjoint(catalog.specs[one]["members"])]
    nodes = [node for node in target.members if node.name not in catalog.errors]

    def on_members(ids: list[str], op: str) -> dict[Node, dict[str, int]]:
        def ask(node: Node) -> dict[str, int]:
            mine = [one for one in ids if node.name in catalog.specs[one]["members"]]
            return {one: target.fleet.call(node, op, job=one)["size"] for one in mine}

        return each(nodes, ask).all()

    # A record is how outputs are found, so it stays on every node if any node has some.
    holdings = on_members(doomed, "count_outputs").values() if job is None else ()
    kept = [one for one in doomed if any(counts.get(one) for counts in holdings)]
    removed = [one for one in doomed if one not in kept]
    freed = sum(sum(sizes.values()) for sizes in on_members(removed, "remove_job").values())
    staged = target.fleet.call_each(nodes, "clear_stage", workdir=target.workdir).all()
    return CleanResult(removed, kept, freed + sum(reply["freed"] for reply in staged.values()), list(catalog.errors))
