"""Saying which of an earlier job's outputs `--from` will not bring."""

from __future__ import annotations

from collections.abc import Sequence

from spin.config import Node, fold_names
from spin.errors import name_some
from spin.jobs.catalog import Catalog
from spin.jobs.options import RunOptions
from spin.transport.context import Context


def warn_of_missing_outputs(
    context: Context, catalog: Catalog, job: str, ranks: Sequence[Node], options: RunOptions
) -> None:
    earlier = catalog.find(job)
    warn, theirs = context.reporter.warn, {node.name for node in earlier.nodes}
    if not earlier.is_over:
        warn(f"job {earlier.id} is not over; its outputs are copied as they are now")
    shared_then = catalog.specs[earlier.id]["shared"]
    if not earlier.isolated:
        warn(f"job {earlier.id} was not isolated, so its outputs are whatever its workspace holds now")
    elif newly_shared := [path for path in context.config.shared if path not in shared_then]:
        warn(
            f"{name_some(newly_shared)} became `shared` after job {earlier.id}, so what that job wrote there is "
            f"not copied; `pull --job {earlier.id}` fetches it"
        )
    others = [node.name for node in ranks if node.name not in theirs]
    members = catalog.specs[earlier.id]["members"] if earlier.attempt else ()
    outputs = "outputs other than its checkpoints" if options.checkpoints else "outputs"
    remedy = "" if options.checkpoints else "; `--checkpoints PATH` brings a path along"
    if replaced := [name for name in others if name in members]:
        where = fold_names(replaced)
        warn(f"the last attempt of job {earlier.id} was not on {where}, so its {outputs} may be old there{remedy}")
    if strangers := [name for name in others if name not in members]:
        warn(f"job {earlier.id} did not run on {fold_names(strangers)}, so its {outputs} are not there{remedy}")
