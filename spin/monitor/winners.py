"""`pull` for a sweep: every trial, or the best, each into a folder that its parameters name."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spin.config.arguments import NodeChoice, chosen_members
from spin.errors import SpinError, UsageError, combine, name_some
from spin.jobs.catalog import Catalog
from spin.jobs.job import Job
from spin.jobs.sweeps.sweep import Sweep
from spin.jobs.sweeps.trials import SweepTrials, Trial, trials_of
from spin.monitor import results
from spin.sync.pull import NodePull, PullResult
from spin.transport.context import Context, refuse_link

_LONGEST_NAME = 200  # bytes


def pull_job(context: Context, job: Job, paths: Sequence[str], **options: Any) -> PullResult:
    if not isinstance(job, Sweep):
        return job.pull(*paths, **options)
    sweep = job.trials()
    return pull_trials(context, sweep, sweep.trials, paths, **options)


def pull_best(
    context: Context, reference: str | None, paths: Sequence[str], by: str | None, maximize: bool, **options: Any
) -> PullResult:
    """With no reference, the first path may be the sweep's name; otherwise it is the owner's latest."""
    catalog = Catalog(context) if reference is None else Catalog.matching(context, reference)
    sweeps = [job for job in catalog.jobs if job.sweep]
    if reference is None and paths and any(paths[0] in (job.id, job.name) for job in sweeps):
        reference, paths = paths[0], paths[1:]
    found = catalog.find(reference or next((job.id for job in sweeps if job.owner == context.owner), None))
    if not found.sweep:
        raise UsageError(f"{found.name or found.id} is a job, and --best is for a sweep", "Name one with --job.")
    sweep = trials_of(catalog, found.id)
    ranked = results.judge(context, [sweep], [], by, maximize)
    if ranked.by is None:
        raise UsageError("it is not clear which metric to judge the trials by", "Name one with --by.")
    if (best := ranked.best) is None:
        raise SpinError(f"no trial has a number for {ranked.by}", "`spinctl results` shows what they have.")
    context.reporter.note(f"the best is {best.name}, with {ranked.by} {best.metrics[ranked.by]:g}")
    if best.state != "succeeded":
        context.reporter.warn(f"its state is {best.state}, so that may not be its final value")
    if not found.is_over:
        context.reporter.warn("the sweep is not over, and another trial may yet win")
    return pull_trials(context, sweep, [trial for trial in sweep.trials if trial.job == best.job], paths, **options)


def pull_trials(
    context: Context,
    sweep: SweepTrials,
    trials: Sequence[Trial],
    paths: Sequence[str],
    nodes: NodeChoice,
    to: str | Path | None,
    merge: bool,
    **options: bool,
) -> PullResult:
    """A trial that cannot be fetched does not hold up the rest. One that ran on one node gets no folder for that."""
    chosen = {node.name for node in chosen_members(context.config, nodes)}
    started = {trial.job: trial for trial in trials if trial.job and (nodes is None or chosen & {*trial.nodes})}
    if not started:
        raise SpinError(f"no trial of {sweep.name or sweep.id} has started{'' if nodes is None else ' there'}")
    catalog, names = Catalog(context, only=list(started)), folder_names(sweep.trials)
    top = context.destination(to, sweep.id)
    pulled: list[NodePull] = []
    lacking: dict[str, SpinError] = {}
    for job, trial in started.items():
        refuse_link(folder := top / names[trial.index])
        if job not in catalog.specs:
            why = next((catalog.errors[node].explanation for node in trial.nodes if node in catalog.errors), None)
            node = trial.nodes[0] if trial.nodes else ""
            pulled.append(NodePull(node, str(folder), error=why or f"it has no record of trial {trial.index}"))
            continue
        handle, is_alone = Job(context, catalog.specs[job]), len(catalog.specs[job]["members"]) == 1
        try:
            result = handle.pull(
                *paths, nodes="all" if is_alone else nodes, to=folder, merge=merge or is_alone, **options
            )
        except UsageError:
            raise
        except SpinError as error:
            lacking[str(trial.index)] = error
        else:
            pulled += result.nodes
    if not pulled:
        raise combine(lacking.values())
    for cause in {error.cause for error in lacking.values()}:
        context.reporter.warn(f"trial {name_some(one for one in lacking if lacking[one].cause == cause)}: {cause}")
    return PullResult(pulled, options["dry_run"])


def folder_names(trials: Sequence[Trial]) -> dict[int, str]:
    """Like `lr=1e-4,seed=1`. Trials whose names would be alike, also on a disk that ignores case, get their numbers."""
    names = {trial.index: _folder_name(trial.params) for trial in trials}
    uses = collections.Counter(name.casefold() for name in names.values())
    return {index: f"{name},trial={index}" if uses[name.casefold()] > 1 else name for index, name in names.items()}


def _folder_name(params: Mapping[str, str]) -> str:
    text = ",".join("=".join(re.sub(r"[^\w.+-]", "_", part) for part in pair) for pair in params.items())
    return text.encode()[:_LONGEST_NAME].decode(errors="ignore") or "trial"
