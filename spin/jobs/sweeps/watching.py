"""Following a sweep, or a job that is queued for any nodes, through outages."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from spin.errors import Gone, SpinError, combine
from spin.jobs import sweep_recovery
from spin.jobs.catalog import Catalog
from spin.transport.connections import retry_pause
from spin.transport.context import Context
from spin_agent.shared.jobs import Spec
from spin_agent.shared.operations.sweeps import await_sweep, order_sweep

_POLL = 1.0
_RETRY_AFTER = 15.0  # seconds; asking a node that is down holds up the news from the others


def catalogs(context: Context, spec: Spec, deadline: float | None = None) -> Iterator[Catalog]:
    """Yield what the nodes say of it: now, every second, and at once when it ends or is placed."""
    members = [node for node in context.members if node.name in spec["members"]]
    resting: dict[str, float] = {}  # until when a node is left alone
    while True:
        nodes = [node for node in members if resting.get(node.name, 0) <= time.monotonic()] or members
        catalog = Catalog(context, spec["id"], nodes)
        for name, error in catalog.errors.items():
            if name not in resting:
                context.reporter.warn(f"{name}: {error.cause}; trying again")
            resting[name] = time.monotonic() + max(_RETRY_AFTER, retry_pause(error, _POLL))
        if len(catalog.errors) < len(nodes):
            yield catalog
        elif all(isinstance(error, Gone) for error in catalog.errors.values()):
            raise combine(catalog.errors.values())
        wait = _POLL if deadline is None else min(_POLL, deadline - time.monotonic())
        if wait <= 0:
            return
        if view := catalog.sweeps.get(spec["id"]):
            node = next(node for node in nodes if node.name == view.freshest)
            with contextlib.suppress(SpinError):
                context.connections.call(node, await_sweep(sweep=spec["id"], wait=wait))
        else:
            time.sleep(max([wait, *(retry_pause(error, _POLL) for error in catalog.errors.values())]))


def order_stop(context: Context, spec: Spec, grace: float | None) -> Catalog:
    """Tell every member that answers, and return what they had said before."""
    members = [node for node in context.members if node.name in spec["members"]]
    catalog = Catalog(context, spec["id"], members)
    if not (view := catalog.sweeps.get(spec["id"])):
        catalog.find(spec["id"])  # raises, unless it has become an ordinary job
        return catalog
    if not view.best["at_rest"] or view.best["paused"]:
        nodes = [node for node in members if node.name in view.summaries]
        if view.best["at_rest"]:  # its agents may have gone since, and the new ones listen elsewhere
            sweep_recovery.reconnect(context, spec["id"], nodes, None)
        request = order_sweep(sweep=spec["id"], order={**view.order, "stop": True, "grace": grace})
        told = context.connections.call_each(nodes, request)
        if not told.values:
            raise combine(told.errors.values())
    return catalog
