"""Finding the jobs that a name or the start of an id may mean, without reading every record each time."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Mapping, NamedTuple

from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.operations.jobs import Search


class _Label(NamedTuple):
    project: str
    name: str | None
    owner: str
    submitted: float
    is_setup: bool


_labels: dict[str, _Label] = {}  # by folder; a spec never changes


def matches(folders: Mapping[str, Callable[[], Spec]], project: str, search: Search) -> list[str]:
    """`folders` reads the spec in each folder. The ids include unreadable records, which a listing names."""
    reference, ids = search["reference"], {folder: os.path.basename(folder) for folder in folders}
    if reference in ids.values():
        return [reference or ""]
    for folder in folders.keys() - _labels.keys():
        with contextlib.suppress(OSError, AgentError):
            spec = folders[folder]()
            is_setup = spec["role"] == "setup"
            _labels[folder] = _Label(spec["project"], spec["name"], spec["owner"], spec["submitted"], is_setup)
    unread = [job for folder, job in ids.items() if folder not in _labels]
    labels = [(ids[folder], label) for folder in folders if (label := _labels.get(folder)) and label.project == project]
    if reference is None:
        own = [(job, label) for job, label in labels if label.owner == search["owner"]]
        latest = max((label.submitted for _, label in own if not label.is_setup), default=0)
        return unread + [job for job, label in own if label.submitted >= latest]
    sweep = reference.rpartition(".")[0] or reference  # as in lr.17
    return unread + [job for job, label in labels if label.name in (reference, sweep) or job.startswith(sweep)]
