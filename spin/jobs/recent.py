"""The jobs that this machine has started or listed, for shell completion, which must not wait for a node or log in."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from spin.cache import CacheFile
from spin_agent.jobs.model import Spec

_MOST = 50


class RecentJob(NamedTuple):
    id: str
    name: str | None
    command: str


class RecentJobs:
    def __init__(self, project: str, set_name: str) -> None:
        self._cache = CacheFile("recent", project, set_name)

    def read(self) -> list[RecentJob]:
        """Newest first."""
        return [RecentJob(*fields) for fields in self._cache.read().get("jobs", [])]

    def add(self, spec: Spec) -> None:
        self._cache.write({"jobs": [_brief(spec), *self.read()][:_MOST]})

    def replace(self, specs: Iterable[Spec]) -> None:
        newest = sorted(specs, key=lambda spec: spec["submitted"], reverse=True)[:_MOST]
        self._cache.write({"jobs": [_brief(spec) for spec in newest]})


def _brief(spec: Spec) -> RecentJob:
    return RecentJob(spec["id"], spec["name"], shlex.join(spec["command"])[:60])
