"""The declared paths on this node's disk. Nothing outside them is read or written, and no link below them is followed.

A declared path is a *root*. It may itself be a link, as those under `shared:` are. Only the controller and the job can
make it one, since a peer may not put a link in a root's place.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import time
from typing import Callable, Iterable, Iterator, Mapping, Sequence

from spin_agent.jobs.checkpoints.generation import File
from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError

_OWN = ".spin-"  # starts the names of Spin's temporary files among the user's
_KINDS = (manifest.FILE, manifest.EXECUTABLE, manifest.LINK)


def outermost(paths: Iterable[str]) -> list[str]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(manifest.ancestors(path)))


class Tree:
    def __init__(self, folder: str, roots: Sequence[str]) -> None:
        self.folder = folder
        self.places = {root: os.path.realpath(f"{folder}/{root}") for root in roots}

    def only(self, roots: Iterable[str]) -> Tree:
        return Tree(self.folder, [root for root in self.places if root in roots])

    def refuse_links_out(self, shared: Sequence[str]) -> None:
        for root, place in self.places.items():
            if not (place.startswith(f"{os.path.realpath(self.folder)}/") or manifest.is_within(root, shared)):
                raise AgentError(
                    f"the checkpoint path {root} leads out of the project, to {place}",
                    "List it under `shared:` in spin.yaml, or remove the link.",
                )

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
            if (place == top or place.startswith(f"{top}/")) and not os.path.basename(place).startswith(_OWN):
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
                    names = [name for name in os.listdir(place) if not name.startswith(_OWN)]
                    left += [(f"{path}/{name}", f"{place}/{name}") for name in names]
                elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield path, status

    def check(self, files: Mapping[str, File]) -> None:
        """Refuse a peer's list of files if it could write outside the roots."""
        for path, file in files.items():
            self.locate(path)
            if file.kind not in _KINDS or (file.kind == manifest.LINK and path in self.places):
                raise AgentError(f"{path!r} cannot be replaced by a link")
        manifest.check_paths({path: file.entry for path, file in files.items()}, files)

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

    def remove_empty(self, folders: Iterable[str]) -> None:
        for folder in sorted(folders, reverse=True):
            if self.root_of(folder) not in (None, folder):
                with contextlib.suppress(OSError):
                    os.rmdir(self.locate(folder))

    def claim_disks(self, token: str, member: str) -> dict[str, str]:
        """For each root, name the first member that called this with the same token on the same disk."""
        owners = {}
        for root, place in self.places.items():
            mark = f"{nearest_folder(place)}/{_OWN}disk-{token}"
            with contextlib.suppress(OSError):
                os.symlink(member, mark)
            owners[root] = os.readlink(mark) if os.path.islink(mark) else member
        return owners

    def release_disks(self, token: str) -> None:
        for place in self.places.values():
            with contextlib.suppress(OSError):
                os.unlink(f"{nearest_folder(place)}/{_OWN}disk-{token}")


def nearest_folder(place: str) -> str:
    while not os.path.isdir(place):
        place = os.path.dirname(place)
    return place


def move(source: str, target: str) -> None:
    """Rename, or else copy to another file system, so that `target` is never seen half written."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        temporary = f"{os.path.dirname(target)}/{_OWN}moving"
        records.remove(temporary)
        shutil.move(source, temporary)
        os.replace(temporary, target)
