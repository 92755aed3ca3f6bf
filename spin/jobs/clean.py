"""Removing what Spin no longer needs from the nodes. A job's outputs go only if the job is named."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from spin.config import Node, fold_names
from spin.core.parallel import each
from spin.errors import SpinError, combine, name_some
from spin.jobs.catalog import Catalog
from spin.jobs.sweeps.cleaning import remove_sweep
from spin.transport.context import Context
from spin_agent.shared.operations import Request
from spin_agent.shared.operations import clean as operations
from spin_agent.shared.operations.clean import Inspection, Step, empty_jobs, inspect_jobs, remove_jobs

S = TypeVar("S", bound=Step)


@dataclass(frozen=True)
class CleanResult:
    removed: list[str]
    kept: list[str]  # old jobs that hold outputs in a folder of their own
    bytes_freed: int
    unreachable: list[str]


def clean(context: Context, older_than: float, named: Sequence[str] | None) -> CleanResult:
    """A job that one node cannot remove keeps its record on all. That is raised once the rest has been done."""
    catalog = Catalog(context)
    nodes = [node for node in context.members if node.name not in catalog.errors]
    chosen = _choose(catalog, older_than, named)
    sweeps = {job: remove_sweep(context, catalog, job, named is None) for job in chosen if job in catalog.sweeps}
    steps = _Steps(context, catalog, nodes, [job for job in chosen if catalog.is_placed(job)])

    inspected = steps.ask(lambda jobs: inspect_jobs(jobs=jobs, workdir=context.workdir, count_outputs=named is None))
    # A record is how outputs are found, so it stays on every node if any node has some.
    with_outputs = {job for reply in inspected.values() for job, files in reply["sizes"].items() if files}
    kept = [job for job in steps.jobs if job in with_outputs]
    steps.jobs = [job for job in steps.jobs if job not in with_outputs]
    needed = steps.needed_folders()
    emptied = steps.ask(lambda jobs: empty_jobs(jobs=jobs, needed=needed))
    removed = steps.ask(lambda jobs: remove_jobs(jobs=jobs), if_it_fails="is gone from the other nodes")
    freed = sum(sum(reply["sizes"].values()) for reply in (*emptied.values(), *removed.values()))
    freed += _remove_leftovers(context, steps, nodes, inspected, older_than)
    if steps.errors:
        raise combine(steps.errors)
    kept += [sweep for sweep, size in sweeps.items() if size is None]
    gone = [job for job in chosen if job in steps.jobs or not (catalog.is_placed(job) or job in kept)]
    return CleanResult(gone, kept, freed + sum(filter(None, sweeps.values())), list(catalog.errors))


def _remove_leftovers(
    context: Context, steps: _Steps, nodes: list[Node], inspected: Mapping[Node, Inspection], older_than: float
) -> int:
    """Return the bytes freed. One node cleans what several share, or the work would grow with their square."""
    call, workdir, needed = context.connections.call, context.workdir, steps.needed_folders()
    answered = {node.name for node in inspected}
    homes, workspaces = _sharers(inspected, "home"), _sharers(inspected, "workspace")

    def remove_agents(node: Node) -> operations.Freed:
        in_use = {other.name: inspected[other]["agents"] for other in homes[node]}
        return call(node, operations.remove_agents(in_use=in_use))

    def remove_copies(node: Node) -> operations.RemovedCopies:
        asked = [name for name in call(node, operations.copy_users(workdir=workdir))["nodes"] if name in answered]
        return call(node, operations.remove_copies(workdir=workdir, older_than=older_than, needed=needed, asked=asked))

    own = context.connections.call_each(nodes, operations.remove_leftovers(workdir=workdir, older_than=older_than))
    agents, copies = each(homes, remove_agents), each(workspaces, remove_copies)
    if strays := {node: reply["strays"] for node, reply in copies.values.items() if reply["strays"]}:
        where = fold_names(other.name for node in strays for other in workspaces[node])
        folders = name_some(dict.fromkeys(path for paths in strays.values() for path in paths))
        context.reporter.note(f"{where}: keeping {folders}, with outputs but no job; delete them by hand")
    steps.errors += [*own.errors.values(), *agents.errors.values(), *copies.errors.values()]
    return sum(reply["freed"] for reply in (*own.values.values(), *agents.values.values(), *copies.values.values()))


def _sharers(inspected: Mapping[Node, Inspection], place: Literal["home", "workspace"]) -> dict[Node, list[Node]]:
    """The nodes that share each such place, by the first of them."""
    groups = collections.defaultdict(list)
    for node, reply in inspected.items():
        groups[reply[place]].append(node)
    return {group[0]: group for group in groups.values()}


def _choose(catalog: Catalog, older_than: float, named: Sequence[str] | None) -> list[str]:
    cutoff = time.time() - older_than
    old = [info for info in catalog.jobs if info.ended and info.ended.timestamp() <= cutoff]
    chosen = {info.id: info for info in (old if named is None else map(catalog.find, named))}
    for info in chosen.values():
        if not info.is_over:
            raise SpinError(f"job {info.id} is {info.state}", "Stop it first.")
    # A record left behind on one node would later tell of a job that lost all the others.
    specs = {**catalog.specs, **{sweep: view.spec for sweep, view in catalog.sweeps.items()}}
    return [job for job in chosen if catalog.errors.keys().isdisjoint(specs[job]["members"])]


class _Steps:
    """Takes jobs through the steps of their removal, with one request to each node for each step."""

    def __init__(self, context: Context, catalog: Catalog, nodes: list[Node], jobs: list[str]) -> None:
        self.jobs, self.nodes = jobs, nodes  # those for which no step has failed
        self.errors: list[SpinError] = []
        self._context, self._specs = context, catalog.specs

    def needed_folders(self) -> list[str]:
        return [self._specs[job]["folder"] for job in self._specs.keys() - self.jobs]

    def ask(
        self, request: Callable[[list[str]], Request[S]], if_it_fails: str = "is kept on every node"
    ) -> dict[Node, S]:
        """`request` is given one node's jobs."""
        theirs: dict[str, list[str]] = {node.name: [] for node in self.nodes}
        for job in self.jobs:
            for name in theirs.keys() & self._specs[job]["members"]:
                theirs[name].append(job)
        answers = each(self.nodes, lambda node: self._context.connections.call(node, request(theirs[node.name])))
        self.errors += answers.errors.values()
        failed = {job for node in answers.errors for job in theirs[node.name]}
        for node, reply in answers.values.items():
            by_problem = collections.defaultdict(list)
            for job, problem in reply["problems"].items():
                by_problem[tuple(problem)].append(job)
            for (cause, next_step), jobs in by_problem.items():
                text, advice = f"cannot remove job {name_some(jobs)}: {cause}", f"{next_step} Its record {if_it_fails}."
                self.errors.append(SpinError(text, advice.strip(), nodes=[node.name]))
            failed.update(reply["problems"])
        self.jobs, self.nodes = [job for job in self.jobs if job not in failed], list(answers.values)
        return answers.values
