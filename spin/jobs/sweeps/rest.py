"""The trials that `--rest-of` runs: those of an earlier sweep that have no result."""

from __future__ import annotations

from spin.errors import UsageError
from spin.jobs.catalog import Catalog
from spin.jobs.sweeps.trials import trials_of
from spin.transport.context import Context


def rest_of(context: Context, reference: str) -> list[dict[str, str]]:
    catalog = Catalog.matching(context, reference)
    found = catalog.find(reference)
    if not found.sweep:
        raise UsageError(f"{reference} is a job, and not a sweep", "Name a sweep.")
    if not found.is_over:
        raise UsageError(f"sweep {reference} is not over, so its trials would run twice", "Stop it first.")
    trials = trials_of(catalog, found.id).trials
    if rest := [trial.params for trial in trials if not (trial.state == "succeeded" or trial.stopped_early)]:
        return rest
    raise UsageError(f"every trial of {reference} has its result", "`spinctl results` lists them.")
