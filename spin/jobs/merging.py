"""Which of a job's nodes a merged pull reads."""

from __future__ import annotations

from collections.abc import Sequence

from spin.config import Node
from spin.jobs.catalog import Catalog
from spin.transport.context import Context
from spin_agent.shared import manifest
from spin_agent.shared.jobs import own_folder
from spin_agent.shared.operations import resume


def nodes_to_merge(context: Context, job: str, paths: Sequence[str]) -> list[Node]:
    """The last attempt's, since a node that was replaced may hold old saves, or a torn one.

    For checkpoints, those that got the last save when the job ended. Each has all of it, so the others may be gone.
    """
    catalog = Catalog(context, job)
    info, spec = catalog.find(job), catalog.specs[job]
    ranks = [node for node in context.members if node.name in {rank.name for rank in info.nodes}]
    if not info.checkpoints or (info.saves and info.saves.shared):
        return ranks
    origin = resume.Origin(workdir=context.workdir, folder=own_folder(spec), spec=spec, paths=[])
    present = [node for node in context.members if node.name in spec["members"] and node.name not in catalog.errors]
    surveys = context.connections.call_each(present, resume.survey_checkpoints(origin=origin)).values
    whole = [node for node, survey in surveys.items() if survey["stored"] and survey["stored"]["merged"]]
    if not (whole and info.is_over):
        state = "did not end in order" if info.is_over else "is not over"
        context.reporter.warn(f"job {job} {state}, so the newest save on its nodes may be incomplete")
    elif paths and all(manifest.is_within(path, info.checkpoints) for path in paths):
        return [node for node in ranks if node in whole] or whole
    return ranks
