"""The declared paths on this node's disk. Nothing outside them is read or written, and no link below them is followed.

A declared path is a *root*. Only under `shared:` may it be a link to another place. Any other link is part of a save
only if it leads to somewhere under the roots, since the script might write through it.
"""

from __future__ import annotations

import contextlib
import copy
import os
import stat
import time
from typing import Callable, Iterable, Iterator, Sequence

from spin_agent.jobs.checkpoints.generation import File, Generation
from spin_agent.shared import manifest
from spin_agent.shared.errors import AgentError
from spin_agent.sync.moving import OWN, move, nearest_folder

_KINDS = (manifest.FILE, manifest.EXECUTABLE, manifest.LINK)


def outermost(paths: Iterable[str]) -> list[str]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(manifest.ancestors(path)))


class Tree:
    def __init__(self, folder: str, roots: Sequence[str], shared: Sequence[str] = ()) -> None:
        self._folder, self._shared = os.path.realpath(folder), shared
        self.places = {root: _with_real_folder(f"{folder}/{root}") for root in roots}
        targets = {root: os.path.realpath(place) for root, place in self.places.items()}
        for root, target in targets.items():
            others = [targets[other] for other in roots if other != root]
            if manifest.is_within(root, shared) and not manifest.is_within(target, others):
                self.places[root] = target

    def only(self, roots: Iterable[str]) -> Tree:
        part = copy.copy(self)
        part.places = {root: place for root, place in self.places.items() if root in roots}
        return part

    def refuse_links_out(self) -> None:
        for root, place in self.places.items():
            target = os.path.realpath(place)
            if not (target.startswith(f"{self._folder}/") or manifest.is_within(root, self._shared)):
                raise AgentError(
                    f"the checkpoint path {root} leads out of the project, to {target}",
                    "List it under `shared:` in spin.yaml, or remove the link.",
                )

    def refuse_stray_links(self) -> None:
        for root, place in self.places.items():
            if os.path.islink(place) and self.link_target(root) is None:
                raise AgentError(
                    f"the checkpoint path {root} is only a link, to {os.readlink(place)}",
                    "Give --checkpoints the folder that holds the saves too.",
                )

    def link_target(self, path: str) -> str | None:
        """Where a link leads, from its own folder, or None if that is not under the roots."""
        folder = os.path.dirname(place := self.locate(path))
        with contextlib.suppress(OSError):
            if self.name(target := _with_real_folder(os.path.join(folder, os.readlink(place)))):
                return os.path.relpath(target, folder)
        return None

    def is_saved(self, path: str, status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) or (stat.S_ISLNK(status.st_mode) and self.link_target(path) is not None)

    def root_of(self, path: str) -> str | None:
        return next((root for root in self.places if path == root or path.startswith(f"{root}/")), None)

    def locate(self, path: str) -> str:
        root = self.root_of(path)
        if root is None or not manifest.is_safe(path):
            raise AgentError(f"{path!r} is not under the job's checkpoint paths")
        return self.places[root] + path[len(root) :]

    def name(self, place: str) -> str | None:
        """The opposite of `locate`."""
        for root, top in self.places.items():
            if (place == top or place.startswith(f"{top}/")) and not os.path.basename(place).startswith(OWN):
                return root + place[len(top) :]
        return None

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.locate(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def scan(
        self, below: str | None = None, entering: Callable[[str], object] = lambda path: None
    ) -> dict[str, os.stat_result]:
        """The files and links. `entering` is called with each folder before it is listed."""
        return {
            path: status for top in ([below] if below else self.places) for path, status in self._walk(top, entering)
        }

    def _walk(self, top: str, entering: Callable[[str], object]) -> Iterator[tuple[str, os.stat_result]]:
        left = [(top, self.locate(top))]
        while left:
            path, place = left.pop()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(place)
                if stat.S_ISDIR(status.st_mode):
                    entering(path)
                    names = [name for name in os.listdir(place) if not name.startswith(OWN)]
                    left += [(f"{path}/{name}", f"{place}/{name}") for name in names]
                elif self.is_saved(path, status):
                    yield path, status

    def check(self, save: Generation) -> None:
        """Refuse a peer's list of files if it could write outside the roots, or lead the script to."""
        for path, versions in save.files.items():
            folder = os.path.dirname(self.locate(path))
            for file in versions.values():
                if file.kind not in _KINDS or (file.kind == manifest.LINK and not self._stays(folder, file.data)):
                    raise AgentError(f"{path!r} would lead out of the job's checkpoint paths")
        manifest.check_paths({path: file.entry for path, file in save.view(None).items()}, save.files)

    def _stays(self, folder: str, target: str) -> bool:
        # A `..` in the middle could follow another link.
        return target == os.path.normpath(target) and bool(self.name(os.path.normpath(os.path.join(folder, target))))

    def install(self, staged: str, path: str, file: File, set_aside: Callable[[str], object]) -> None:
        """Move a staged file into place. Whatever stands where it or one of its folders must be is set aside."""
        root = self.root_of(path) or ""
        os.makedirs(os.path.dirname(self.places[root]), exist_ok=True)
        for folder in reversed([above for above in manifest.ancestors(path) if len(above) >= len(root)]):
            if (status := self.status(folder)) is None or not stat.S_ISDIR(status.st_mode):
                if status:
                    set_aside(folder)
                os.mkdir(self.locate(folder))
        if (status := self.status(path)) and stat.S_ISDIR(status.st_mode):
            set_aside(path)
        if file.kind != manifest.LINK:
            os.chmod(staged, file.mode & 0o777)
        os.utime(staged, ns=(time.time_ns(), file.mtime), follow_symlinks=False)
        move(staged, self.locate(path))

    def remove_empty(self, folders: Iterable[str]) -> list[str]:
        """Return those that were empty."""
        removed = []
        for folder in sorted(folders, reverse=True):
            if self.root_of(folder) not in (None, folder):
                with contextlib.suppress(OSError):
                    os.rmdir(self.locate(folder))
                    removed.append(folder)
        return removed

    def claim_disks(self, token: str, member: str) -> dict[str, str]:
        """For each root, name the first member that called this with the same token on the same disk."""
        owners = {}
        for root, place in self.places.items():
            mark = f"{_marked_folder(place)}/{OWN}disk-{token}"
            with contextlib.suppress(OSError):
                os.symlink(member, mark)
            owners[root] = os.readlink(mark) if os.path.islink(mark) else member
        return owners

    def release_disks(self, token: str) -> None:
        for place in self.places.values():
            with contextlib.suppress(OSError):
                os.unlink(f"{_marked_folder(place)}/{OWN}disk-{token}")


def _marked_folder(place: str) -> str:
    return nearest_folder(os.path.dirname(place) if os.path.islink(place) else place)


def _with_real_folder(place: str) -> str:
    """Follow all links on the way, but not one at the end."""
    folder, name = os.path.split(place.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
