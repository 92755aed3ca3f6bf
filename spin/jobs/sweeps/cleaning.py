"""Removing sweeps with their trials. As with a job, outputs go only if the sweep is named."""

from __future__ import annotations

from spin.jobs.catalog import Catalog
from spin.transport.context import Context
from spin_agent.shared.operations import sweeps


def remove_sweep(context: Context, catalog: Catalog, sweep: str, keep_outputs: bool) -> int | None:
    """Return the bytes freed, or None if it is kept. Each step is finished on all nodes before the next."""
    view, call_each = catalog.sweeps[sweep], context.connections.call_each
    nodes = [node for node in context.members if node.name in view.spec["members"]]
    workdir = view.spec["workdir"]
    looks = call_each(nodes, sweeps.empty_sweep(sweep=sweep, workdir=workdir, only_look=True)).all()
    if keep_outputs and any(reply["has_outputs"] for reply in looks.values()):
        return None
    steps = (sweeps.empty_sweep(sweep=sweep, workdir=workdir, only_look=False), sweeps.remove_sweep(sweep=sweep))
    return sum(reply["freed"] for step in steps for reply in call_each(nodes, step).all().values())
