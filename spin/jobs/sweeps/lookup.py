"""From a sweep's name or id to its trials."""

from __future__ import annotations

from spin.jobs.catalog import Catalog
from spin.jobs.sweeps.trials import SweepTrials, trials_of
from spin.transport.context import Context


def find_trials(context: Context, reference: str | None, catalog: Catalog | None = None) -> SweepTrials | None:
    """None if the reference names a job. With none, it is the owner's latest job or sweep."""
    catalog = catalog or Catalog.matching(context, reference)
    found = catalog.find(reference)
    return trials_of(catalog, found.id) if found.sweep else None
