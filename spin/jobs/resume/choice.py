"""Which files a job resumes from: a pure function of what the nodes hold.

1. After a job with checkpoints that ended in order, the files on its last ranks.
2. After one that did not, or whose last ranks are gone, its newest stored save. The disks may hold a torn one.
3. Where no job has kept saves, the files on all nodes together.

Files that were written after that job's end count in any case. Of two files at one path, the newer wins.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spin_agent.shared import manifest
from spin_agent.shared.operations.resume import Survey

_CLOCK_ERROR = 2.0  # seconds


class Earlier(NamedTuple):
    """The last job that kept saves under the paths."""

    paths: Sequence[str]
    last_ranks: Sequence[str]
    ended: float | None


class Choice(NamedTuple):
    stored_on: str | None  # the node whose stored save is the basis, if one is
    files: dict[str, str]  # each path that comes from a disk, and that node
    holders: set[str]  # all nodes that have something which counts


def choose(
    surveys: Mapping[str, Survey], earlier: Earlier | None, clocks: Mapping[str, float], own: str | None = None
) -> Choice:
    """`clocks` says how far ahead of ours each node's is. `own` is a last rank whose versions beat the others'."""
    saves = {name: save for name, survey in surveys.items() if (save := survey["stored"])}
    newest = max((name for name in saves if saves[name]["order"]), key=lambda name: saves[name]["order"], default=None)
    trusted: Sequence[str] = list(surveys)
    if earlier and newest:
        trusted = [name for name in earlier.last_ranks if name in saves and saves[name]["merged"]]
    stored_on = None if trusted else newest

    best: dict[str, tuple[tuple[bool, bool, float], str]] = {}
    holders = set(saves) if stored_on else set()
    for name, survey in surveys.items():
        for path, modified in survey["files"].items():
            written = modified / 1e9 - clocks.get(name, 0.0)
            is_later = bool(earlier and earlier.ended and written > earlier.ended + _CLOCK_ERROR)
            if name in trusted or is_later or not (earlier and manifest.is_within(path, earlier.paths)):
                holders.add(name)
                candidate = (is_later, name == own, written), name
                best[path] = max(best.get(path, candidate), candidate)
    return Choice(stored_on, {path: name for path, (_, name) in best.items()}, holders)
