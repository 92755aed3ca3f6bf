"""From the way a user names a job to its handle, or to the place where it ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from spin.config import Node, SetConfig, fold_names
from spin.config.arguments import NodeChoice, chosen_nodes
from spin.core.parallel import each
from spin.errors import name_some
from spin.jobs.catalog import Catalog, JobList
from spin.jobs.conditions import Progress
from spin.jobs.job import Job
from spin.jobs.missing_files import advised
from spin.transport.context import Context
from spin_agent.shared.jobs import own_folder


class Place(NamedTuple):
    nodes: Sequence[Node]
    folder: str | None  # the job's own, if it is isolated
    optional: Sequence[Node] = ()  # those of the nodes that had no rank in the last attempt, and may well be gone


def find_job(context: Context, reference: str | None) -> Job:
    catalog = Catalog(context)
    return Job(context, catalog.specs[catalog.find(reference).id])


def find_job_to_stop(context: Context, reference: str | None) -> Job:
    catalog = Catalog(context)
    return Job(context, catalog.specs[catalog.find_to_stop(reference).id])


def list_jobs(context: Context, reference: str | None) -> JobList:
    """With the progress of those that run. Only for a job that is named are its ranks asked, and advice sought."""
    catalog = Catalog(context)
    listing = catalog.listing(reference)

    def progress_of(job: str) -> Progress:
        from spin.jobs.ranks import examine_nodes

        names = {node.name for node in running[job].nodes} - catalog.errors.keys()
        nodes = [node for node in context.members if node.name in names]
        found = examine_nodes(context, job, nodes, "known" if reference is None else "entries")
        steps = [rank.step for rank in found.ranks if rank.step]
        return Progress(sorted(steps)[len(steps) // 2] if steps else None, found.quiet, found.finding)

    running = {job.id: job for job in listing.jobs if job.state == "running" and not job.waiting_for}
    progress = each(running, progress_of).values
    jobs = [replace(job, progress=progress.get(job.id)) for job in listing.jobs]
    if reference is not None:
        jobs = [advised(context, catalog.specs[job.id], job) for job in jobs]
    return replace(listing, jobs=jobs)


def find_place(context: Context, job: str | None, nodes: NodeChoice) -> tuple[Sequence[Node], str | None]:
    """The nodes to look at, by default the job's own, and the job's folder if it is isolated."""
    if job is None:
        return chosen_nodes(context.config, nodes), None
    catalog = Catalog(context)
    found = catalog.find(job)
    folder = own_folder(catalog.specs[found.id])
    if nodes is None:
        return [chosen_nodes(context.config, node.name)[0] for node in found.nodes], folder
    return chosen_nodes(context.config, nodes), folder


def find_files(context: Context, job: str | None, nodes: NodeChoice) -> Place:
    """As `find_place`, but with the nodes of the job's earlier attempts, which hold files of it too."""
    if job is None or nodes is not None:
        return Place(*find_place(context, job, nodes))
    catalog = Catalog(context)
    found = catalog.find(job)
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
