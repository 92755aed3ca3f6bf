"""From the way a user names a job to its handle, or to the place where it ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from spin.config import Node, SetConfig, fold_names
from spin.config.arguments import Duration, NodeChoice, chosen_nodes
from spin.core.parallel import each
from spin.errors import name_some
from spin.jobs import tasks
from spin.jobs.catalog import Catalog, JobList
from spin.jobs.conditions import Progress
from spin.jobs.info import JobInfo
from spin.jobs.job import Job
from spin.jobs.missing_files import advised
from spin.transport.context import Context
from spin_agent.shared.jobs import own_folder


class Place(NamedTuple):
    nodes: Sequence[Node]
    folder: str | None  # the job's own, if it is isolated
    optional: Sequence[Node] = ()  # those of the nodes that had no rank in the last attempt, and may well be gone


def find_job(context: Context, reference: str | None) -> Job:
    catalog = Catalog.matching(context, reference)
    return _handle(context, catalog, catalog.find(reference))


def stop_job(context: Context, reference: str | None, grace: Duration | None) -> JobInfo:
    """The tasks that were started along with it end too: all if none is named, and else those that only it needs."""
    catalog = Catalog(context) if reference is None else Catalog.matching(context, reference)
    found = catalog.find_to_stop(reference)
    spec = catalog.specs[found.id]
    if reference is not None and spec["task"]:
        catalog = Catalog(context)
    live = {job.id: catalog.specs[job.id] for job in catalog.jobs if not job.is_over}
    chain = [job for job in live if live[job]["folder"] == spec["folder"] and job != found.id]
    stopped = _handle(context, catalog, found).stop(grace)
    for job in chain if reference is None else tasks.left_unneeded(spec, live, chain):
        context.reporter.note(f"stopping task {live[job]['task']} (job {job}) too")
        Job(context, live[job]).stop(grace)
    return stopped


def _handle(context: Context, catalog: Catalog, found: JobInfo) -> Job:
    spec = catalog.specs[found.id]
    is_only_remembered = spec["frozen"] == found.id and not spec["master_port"]  # as submitted; no node answers
    if catalog.is_placed(found.id) and not is_only_remembered:
        return Job(context, spec)
    from spin.jobs.sweeps.sweep import Sweep
    from spin.jobs.sweeps.unplaced import UnplacedJob

    return (Sweep if found.sweep else UnplacedJob)(context, spec)


def list_jobs(context: Context, reference: str | None) -> JobList:
    """With the progress of those that run. Only for a job that is named are its ranks asked, and advice sought."""
    catalog = Catalog(context) if reference is None else Catalog.matching(context, reference)
    listing = catalog.listing(reference)

    def progress_of(job: str) -> Progress:
        from spin.jobs.ranks import examine_nodes

        names = {node.name for node in running[job].nodes} - catalog.errors.keys()
        nodes = [node for node in context.members if node.name in names]
        found = examine_nodes(context, job, nodes, "known" if reference is None else "entries")
        steps = [rank.step for rank in found.ranks if rank.step]
        return Progress(sorted(steps)[len(steps) // 2] if steps else None, found.quiet, found.finding)

    running = {job.id: job for job in listing.jobs if job.state == "running" and not (job.waiting_for or job.sweep)}
    progress = each(running, progress_of).values
    jobs = [replace(job, progress=progress.get(job.id)) for job in listing.jobs]
    if reference is not None:
        jobs = [advised(context, catalog.specs[job.id], job) if catalog.is_placed(job.id) else job for job in jobs]
    return replace(listing, jobs=jobs)


def find_place(context: Context, job: str | None, nodes: NodeChoice) -> tuple[Sequence[Node], str | None]:
    """The nodes to look at, by default the job's own, and the job's folder if it is isolated."""
    if job is None:
        return chosen_nodes(context.config, nodes), None
    catalog = Catalog.matching(context, job)
    found = catalog.find_placed(job)
    folder = own_folder(catalog.specs[found.id])
    if nodes is None:
        return [chosen_nodes(context.config, node.name)[0] for node in found.nodes], folder
    return chosen_nodes(context.config, nodes), folder


def find_files(context: Context, job: str | None, nodes: NodeChoice) -> Place:
    """As `find_place`, but with the nodes of the job's earlier attempts, which hold files of it too."""
    if job is None or nodes is not None:
        return Place(*find_place(context, job, nodes))
    catalog = Catalog.matching(context, job)
    found = catalog.find_placed(job)
    spec, last = catalog.specs[found.id], [node.name for node in found.nodes]
    earlier = [name for name in spec["members"] if found.attempt and name not in last]
    by_name = {node.name: node for node in context.members}
    if gone := [name for name in (*last, *earlier) if name not in by_name]:
        context.reporter.warn(f"job {found.id} also ran on {fold_names(gone)}, which the set no longer has")
    ranks, others = ([by_name[name] for name in names if name in by_name] for names in (last, earlier))
    return Place([*ranks, *others], own_folder(spec), others)


def report_outputs_elsewhere(context: Context, nodes: Sequence[Node]) -> None:
    """Say what a pull of the workspaces' outputs will not fetch."""
    if isolated := [job.id for job in Catalog(context, nodes=nodes).jobs if job.isolated]:
        context.reporter.warn(
            f"isolated jobs have folders of their own: {name_some(isolated)}. `pull --job JOB` fetches one."
        )
    if shared := [path for path in context.config.shared if path not in SetConfig.shared]:
        context.reporter.note(f"`shared` paths come only if they are named: {name_some(shared)}")
