"""Finding the checkpoints that a new job should start with, and bringing them to its ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from spin.config import Node, fold_names
from spin.core.parallel import Results
from spin.errors import SpinError, combine
from spin.jobs.catalog import Catalog
from spin.jobs.info import JobInfo
from spin.jobs.resume.choice import Earlier, choose
from spin.jobs.resume.transfer import Transfer, end, size_of
from spin.reporter import human_size
from spin.sync.distribution import retrying
from spin.transport.context import Context
from spin_agent.shared import manifest
from spin_agent.shared.jobs import own_folder
from spin_agent.shared.operations import resume


@contextlib.contextmanager
def gathered(
    context: Context,
    catalog: Catalog,
    from_job: str | None,
    ranks: Sequence[Node],
    paths: list[str],
    folder: str | None,
) -> Iterator[Sequence[str]]:
    """Bring what other nodes hold under `paths`: in the workspaces, or where `from_job` ran. Yield those filled so.

    `folder` names the new job's isolated folder. Whatever the job has not moved into it by the end is removed.
    """
    if any(node.name in catalog.errors for node in ranks):  # a spare may start in its place
        ranks = [node for node in dict.fromkeys([*ranks, *context.config.spares]) if node.name not in catalog.errors]
    try:
        yield paths if ranks and _gather(context, catalog, from_job, ranks, paths, folder) else ()
    finally:
        if folder:
            end(context, ranks, unused=folder)


def _gather(
    context: Context,
    catalog: Catalog,
    from_job: str | None,
    ranks: Sequence[Node],
    paths: list[str],
    folder: str | None,
) -> bool:
    """Return False if the ranks hold everything already. Their supervisors then see to it."""
    job = catalog.find(from_job) if from_job else _last_writer(catalog, paths)
    if job and not from_job and job.state == "running":
        context.reporter.warn(
            f"job {job.id} is saving to {', '.join(job.checkpoints)} too, so nothing is taken from it"
        )
        return False
    spec = catalog.specs[job.id] if job else None
    origin = resume.Origin(
        workdir=context.workdir,
        folder=own_folder(spec) if spec and from_job else None,
        spec=spec if spec and spec["checkpoints"] else None,
        paths=paths,
    )
    asked = [node for node in context.members if not (spec and from_job) or node.name in spec["members"]]
    answers = context.connections.call_each(
        [node for node in asked if node.name not in catalog.errors], resume.survey_checkpoints(origin=origin)
    )
    answers.errors.update((node, catalog.errors[node.name]) for node in asked if node.name in catalog.errors)
    surveys = {node.name: survey for node, survey in answers.values.items()}
    _report_absent(context, job, answers, is_required=bool(from_job))

    earlier = None
    own: Sequence[str | None] = [None]
    if job and job.checkpoints:
        ended = job.ended.timestamp() if job.ended else None
        earlier = Earlier(job.checkpoints, [node.name for node in job.nodes], ended)
        if job.saves and job.saves.conflicts:
            own = earlier.last_ranks[: len(ranks)]
    choices = [choose(surveys, earlier, context.connections.clock_offsets(), name) for name in own]
    if choices[0].holders <= {node.name for node in ranks}:
        return False

    shared = [path for path in paths if not folder or manifest.is_within(path, context.config.shared)]
    targets = {folder: [path for path in paths if path not in shared], None: shared}
    targets = {name: chosen for name, chosen in targets.items() if chosen}
    files = retrying(lambda: Transfer(context, origin, surveys).run(choices, ranks, targets))
    what = f"the last safe save of job {job.id}" if job and choices[0].stored_on else ", ".join(paths)
    context.reporter.note(
        f"brought {what} from {fold_names(sorted(choices[0].holders))} to {fold_names(node.name for node in ranks)} "
        f"({len(files):,} file{'s' * (len(files) != 1)}, {human_size(size_of(files))})"
    )
    return True


def _last_writer(catalog: Catalog, paths: Sequence[str]) -> JobInfo | None:
    """The latest job that kept saves under any of these paths in the workspace."""
    for job in catalog.jobs:
        spec = catalog.specs[job.id]
        kept = [path for path in job.checkpoints if not job.isolated or manifest.is_within(path, spec["shared"])]
        overlaps = any(manifest.is_within(one, kept) for one in paths) or any(
            manifest.is_within(one, paths) for one in kept
        )
        if overlaps and (catalog.has_kept_saves(job.id) if job.saves else job.state == "unknown"):
            return job
    return None


def _report_absent(
    context: Context, job: JobInfo | None, answers: Results[Node, resume.Survey], is_required: bool
) -> None:
    """Say so if checkpoints may be out of reach. A save that was safe outlasts the loss of one node."""
    if is_required and job and not answers.values:
        cause = f"no node of job {job.id} can give its checkpoints"
        raise combine([SpinError(cause, "Bring one back, or start without --from."), *answers.errors.values()])
    heard = {node.name for node in answers.values}
    members = [node.name for node in job.nodes] if job else [node.name for node in context.config.nodes]
    is_kept = any(survey["stored"] for survey in answers.values.values())
    if (absent := [name for name in members if name not in heard]) and not is_kept:
        context.reporter.warn(f"checkpoints that are only on {fold_names(absent)} are out of reach, and are left out")
