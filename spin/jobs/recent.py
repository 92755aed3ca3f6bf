"""The jobs that this machine has started or listed: for shell completion, and for when none of their nodes answers."""

from __future__ import annotations

from collections.abc import Iterable

from spin.core.cache import CacheFile
from spin_agent.shared.jobs import Spec, upgraded_spec

_MOST = 30


class RecentJobs:
    def __init__(self, project: str, set_name: str) -> None:
        self._cache = CacheFile("recent", project, set_name)

    def read(self) -> list[Spec]:
        """Newest first."""
        return [upgraded_spec(spec) for spec in self._cache.read().get("specs", [])]

    def add(self, spec: Spec) -> None:
        self.replace([spec, *self.read()])

    def replace(self, specs: Iterable[Spec]) -> None:
        self._cache.write({"specs": sorted(specs, key=lambda spec: spec["submitted"], reverse=True)[:_MOST]})
