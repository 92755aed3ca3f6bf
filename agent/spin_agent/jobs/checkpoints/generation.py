"""A generation is one whole save: what the paths would hold on a shared disk. This module does no I/O.

A path has one version for each rank that has written it in this attempt. If those differ, the path is in *conflict*,
and each of these ranks keeps its own.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple, Sequence, Tuple

from spin_agent.shared import manifest
from spin_agent.shared.manifest import Entry

EVERYONE = -1  # the writer of a version that all ranks were given when the attempt began

Order = Tuple[int, int]  # the restore that a generation descends from, then its number


class File(NamedTuple):
    kind: str
    size: int
    data: str
    mode: int
    mtime: int  # nanoseconds; scripts pick their newest save by it
    is_log: bool
    holders: Sequence[str] = ()  # the members that store its chunks

    @property
    def entry(self) -> Entry:
        return Entry(self.kind, self.size, self.data)


Files = Dict[str, File]


class Changes(NamedTuple):
    """What one rank has done since the last generation."""

    written: Files
    deleted: Sequence[str] = ()
    moved: Sequence[tuple[str, str | None]] = ()  # folders that are gone, in order, each with its new name if any


class Generation(NamedTuple):
    order: Order
    job: str
    roots: list[str]  # the declared paths that are not on a shared disk
    time: float | None  # None until there is a save
    files: dict[str, dict[int, File]]  # by path, then by the rank that wrote it
    told: list[str]  # the families in conflict of which the user knows
    writes: Sequence[tuple[int, str, int]] = ()  # how often each rank had written each series; see judge.py

    def view(self, rank: int | None) -> Files:
        """The files that a rank is to have."""
        return {
            path: versions[rank if rank is not None and rank in versions else min(versions)]
            for path, versions in self.files.items()
        }

    def versions(self) -> Iterator[File]:
        return itertools.chain.from_iterable(versions.values() for versions in self.files.values())

    def conflicts(self) -> list[str]:
        return sorted(path for path, versions in self.files.items() if _differ(versions))

    def copies(self) -> int:
        return min((len(file.holders) for file in self.versions()), default=0)


def load_files(stored: Mapping[str, Sequence[Any]]) -> Files:
    return {path: File(*fields) for path, fields in stored.items()}


def load_changes(stored: Sequence[Any]) -> Changes:
    return Changes(load_files(stored[0]), stored[1], [(old, new) for old, new in stored[2]])


def load(stored: Mapping[str, Any]) -> Generation:
    files = {path: {int(rank): File(*file) for rank, file in by.items()} for path, by in stored["files"].items()}
    return Generation(**{**stored, "order": tuple(stored["order"]), "files": files})


def merge(base: Generation, changes: Mapping[int, Changes]) -> Generation:
    """Apply the ranks' changes as if they had been made on one disk."""
    # Each node has only its own part of a folder, so what one does to the folder must be done to the others' parts.
    moves: dict[str, tuple[int, str | None]] = {}
    for rank, change in changes.items():
        for old, new in change.moved:
            moves.pop(old, None)
            moves[old] = (rank, new)
    files = {path: dict(versions) for path, versions in base.files.items()}
    for rank, change in changes.items():
        for path in change.deleted:
            if versions := files.pop(path, None):
                own = versions.get(rank) or versions[min(versions)]
                files[path] = {other: file for other, file in versions.items() if file.data != own.data}
    if moves:
        moved = {path: _moved(path, moves) for path in files}
        by_age = sorted(files, key=lambda path: moved[path] != path)  # what is moved replaces what was there
        files = {target: files[path] for path in by_age if (target := moved[path])}
    written = set()
    for rank, change in changes.items():
        for path, file in change.written.items():
            if target := _moved(path, moves, but=rank):
                files.setdefault(target, {}).pop(EVERYONE, None)
                files[target][rank] = file
                written.add(target)
    files = {path: versions for path, versions in files.items() if versions}
    return base._replace(order=(base.order[0], base.order[1] + 1), files=_without_clashes(files, written))


def without_versions(base: Generation, is_stale: Callable[[str, int], bool]) -> Generation:
    """End conflicts. `is_stale` is asked about a path and a rank that has its own version, but one always stays."""
    files = dict(base.files)
    for path in base.conflicts():
        files[path] = {rank: file for rank, file in files[path].items() if not is_stale(path, rank)} or files[path]
    return base._replace(files=files)


def for_new_attempt(base: Generation, epoch: int) -> Generation:
    """Once all ranks have been given a file, a later write by one of them replaces it for all."""
    files = {
        path: versions if _differ(versions) else {EVERYONE: versions[min(versions)]}
        for path, versions in base.files.items()
    }
    return base._replace(order=(epoch, base.order[1]), files=files)


def place(base: Generation, disks: Mapping[str, str]) -> Generation:
    """Give each file holders on two disks, if there are two. `disks` names that of each member that can hold copies.

    The second is the next in the ring, so each stores about as much as it writes, and has the last save's chunks.
    """
    members = list(disks)
    if not members:
        return base
    partner: dict[str, list[str]] = {}
    following: list[str] = []
    ring = members * 2
    for member, after in reversed(list(zip(ring, ring[1:]))):
        following = [after] if disks[after] != disks[member] else following
        partner[member] = following

    def placed(file: File) -> File:
        holders = list({disks[member]: member for member in file.holders if member in disks}.values()) or members[:1]
        return file._replace(holders=holders[:2] if len(holders) > 1 else holders + partner[holders[0]])

    files = {path: {rank: placed(file) for rank, file in by.items()} for path, by in base.files.items()}
    return base._replace(files=files)


def _differ(versions: Mapping[int, File]) -> bool:
    return len({file.data for file in versions.values()}) > 1


def _moved(path: str, moves: Mapping[str, tuple[int, str | None]], but: int | None = None) -> str | None:
    """Where a file is after the folders have been moved, or None if its folder was deleted."""
    if moves.keys().isdisjoint(manifest.ancestors(path)):
        return path
    for old, (rank, new) in moves.items():
        if rank != but and path.startswith(f"{old}/"):
            if new is None:
                return None
            path = new + path[len(old) :]
    return path


def _without_clashes(files: dict[str, dict[int, File]], written: set[str]) -> dict[str, dict[int, File]]:
    """A path cannot be both a file and a folder. The folder stays, unless only the file is new."""
    clashes = manifest.folders_of(files) & files.keys()
    if not clashes:
        return files
    new_files = list(clashes & written - manifest.folders_of(written))
    return {
        path: versions
        for path, versions in files.items()
        if path in new_files or not (path in clashes or manifest.is_within(path, new_files))
    }
