"""Running a sweep's failed trials again, and letting one that has paused or was stopped go on."""

from __future__ import annotations

from spin.config import fold_names
from spin.core.parallel import each
from spin.errors import SpinError, UsageError
from spin.jobs import secrets, sweep_recovery
from spin.jobs.catalog import Catalog
from spin.jobs.git import git_state_of
from spin.jobs.options import RunOptions
from spin.jobs.placement import Pool
from spin.jobs.sweeps.launch import SweepLaunch
from spin.jobs.sweeps.sweep import Sweep
from spin.sync.push import Pusher
from spin.transport.context import Context
from spin_agent.shared.operations import sweeps
from spin_agent.shared.sweeps import Code, Order


def retry_failed(context: Context, pusher: Pusher, reference: str | None, push: bool) -> Sweep:
    """With `push`, the trials that are still to run get the project as it is now."""
    catalog = Catalog(context) if reference is None else Catalog.matching(context, reference)
    own = (job.id for job in catalog.jobs if job.sweep and job.owner == context.owner)
    found = catalog.find(next(own, None) if reference is None else reference)
    if not found.sweep:
        raise UsageError(f"{found.name or found.id} is a job, and not a sweep", "Name the sweep with --name.")
    view, spec = catalog.sweeps[found.id], catalog.specs[found.id]
    if not (found.sweep.failed or found.sweep.stopped or found.sweep.paused or found.sweep.excluded or view.is_stopped):
        context.reporter.note(f"no trial of {found.name or found.id} has failed")
        return Sweep(context, spec)
    if view.is_stopped and not view.best["at_rest"]:
        raise SpinError(f"sweep {found.id} is still being stopped", "Try again when `spinctl wait` has returned.")

    nodes = [node for node in context.members if node.name in view.summaries]
    values = secrets.resolve(context.project.root, spec["secrets"])
    if values and spec["owner"] != context.owner:
        raise UsageError(f"the sweep has secrets, which only {spec['owner']} can give")
    order = Order(round=view.order["round"] + 1, stop=False, grace=None, code=view.order["code"])
    if push:
        options = RunOptions(spec["command"], secrets=values, waits=True)
        snapshot = SweepLaunch(context, pusher, Pool(nodes, spec["size"]), options).preflight(nodes, push).snapshot
        git = git_state_of(context.project.root, snapshot)
        order["code"] = Code(frozen=f"{found.id}r{order['round']}", snapshot=snapshot, git=git)
        context.connections.call_each(nodes, sweeps.freeze_for_sweep(sweep=found.id, code=order["code"])).all()
        if absent := set(spec["members"]) - view.summaries.keys():
            context.reporter.warn(f"{fold_names(absent)} does not have this code, and gets no more trials")
    sweep_recovery.reconnect(context, found.id, nodes, values).all()
    each(nodes, lambda node: context.connections.call(node, sweeps.order_sweep(sweep=found.id, order=order))).all()
    return Sweep(context, spec)
