"""The requests that read a workspace: for `ls`, `pull`, and the source of a `copy`."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
from typing import Any, Iterable, Iterator, Sequence

from ..channel import Handlers
from ..protocol import Frame
from ..refusal import Refusal
from ..relay import Relay
from ..session import Session
from . import manifest
from .chunks import ChunkIndex
from .manifest import PRIVATE, Entry, Manifest, Unsteady
from .survey import walk
from .workspace import Workspace

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Files:
    """Files that are whole already, as an offer to peers or the controller."""

    def __init__(self) -> None:
        self.wanted: Manifest = {}
        self.index = ChunkIndex()

    def read(self, digests: Sequence[str]) -> tuple[list[bytes | None], bool]:
        return [self.index.read(name) for name in digests], False


class BrowseService:
    def __init__(self, session: Session, relay: Relay) -> None:
        self._session = session
        self._relay = relay
        self._held = session.cleanup.enter_context(contextlib.ExitStack())

    def handlers(self) -> Handlers:
        return {"list": self._list, "outputs": self._outputs, "offer": self._offer, "withdraw": self._held.close}

    def _workspace(self, workdir: str) -> Workspace:
        return Workspace(self._session.places.resolve(workdir))

    def _list(self, workdir: str, job: str | None, paths: list[str], recursive: bool) -> dict[str, Any]:
        folder = self._workspace(workdir).folder_of(job)
        found: dict[str, os.stat_result] = {}
        matched = []
        for pattern in paths:
            for path in _expand(folder, pattern):
                matched.append(pattern)
                found.update(_contents(folder, path, recursive))
        return {**_listing(folder, found.items()), "matched": matched}

    def _outputs(self, workdir: str, job: str | None, shared: list[str]) -> dict[str, Any]:
        workspace = self._workspace(workdir)
        return _listing(workspace.folder_of(job), workspace.outputs(job, shared))

    def _offer(self, workdir: str, job: str | None, paths: list[str], token: str, live: bool) -> Frame:
        """Describe one whole version of each file, and offer its chunks under `token` until the next offer."""
        self._held.close()
        folder = self._workspace(workdir).folder_of(job)
        files = Files()
        busy = set() if live else _being_rewritten()
        signatures, skipped = {}, {}
        for number, path in enumerate(paths):
            try:
                # An open file stays whole when a newer checkpoint is renamed over it. Descriptors are few, though.
                entry, status, source = self._open(f"{folder}/{path}", busy, keep_open=number < 256)
            except (OSError, Refusal) as error:
                skipped[path] = error.strerror if isinstance(error, OSError) else "it is being written"
                continue
            files.wanted[path], signatures[path] = entry, manifest.signature(status)
            files.index.add_file(source, entry)
        self._held.enter_context(self._relay.offering(token, files))
        return Frame({"signatures": signatures, "skipped": skipped}, manifest.compress(files.wanted))

    def _open(self, path: str, busy: set[tuple[int, int]], keep_open: bool) -> tuple[Entry, os.stat_result, str]:
        if os.path.islink(path):
            return (*manifest.read_entry(path), path)
        with contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if (status.st_dev, status.st_ino) in busy:
                raise Unsteady(path)
            entry, status = _read_whole_or_grown(descriptor, path)
            if keep_open:
                self._held.enter_context(stack.pop_all())
            return entry, status, f"/dev/fd/{descriptor}" if keep_open else path


def _read_whole_or_grown(descriptor: int, path: str) -> tuple[Entry, os.stat_result]:
    try:
        return manifest.read_open_file(descriptor, path)
    except Unsteady:
        # A log that only grows is never still, but its beginning is a version that it really had.
        status = os.fstat(descriptor)
        entry = manifest.hash_prefix(descriptor, status)
        if os.fstat(descriptor).st_size <= status.st_size or entry != manifest.hash_prefix(descriptor, status):
            raise
        return entry, status


def _being_rewritten() -> set[tuple[int, int]]:
    """The files that some process holds open for writing, other than to append."""
    busy = set()
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and stat.S_ISREG((status := os.stat(link)).st_mode):
                with open(link.replace("/fd/", "/fdinfo/")) as info:
                    flags = int(info.read().partition("flags:")[2].split()[0], 8)
                if not flags & os.O_APPEND:
                    busy.add((status.st_dev, status.st_ino))
    return busy


def _expand(folder: str, pattern: str) -> list[str]:
    if pattern and not manifest.is_safe(pattern):
        raise Refusal(f"{pattern!r} is not a path inside the workspace")
    if os.path.lexists(f"{folder}/{pattern}"):
        return [pattern]
    return [path[len(folder) + 1 :] for path in sorted(glob.glob(f"{glob.escape(folder)}/{pattern}"))]


def _contents(folder: str, path: str, recursive: bool) -> Iterator[tuple[str, os.stat_result]]:
    """A link that is named outright is followed into its folder, as for `shared` paths; links below it are not."""
    if not os.path.isdir(f"{folder}/{path}"):
        yield path, os.lstat(f"{folder}/{path}")
    elif recursive:
        yield from walk(folder, path, [PRIVATE])
    else:
        for name in sorted(os.listdir(f"{folder}/{path}")):
            if (inner := f"{path}/{name}" if path else name) != PRIVATE:
                with contextlib.suppress(FileNotFoundError):
                    yield inner, os.lstat(f"{folder}/{inner}")


def _listing(folder: str, found: Iterable[tuple[str, os.stat_result]]) -> dict[str, Any]:
    files = [
        (path, _KINDS.get(stat.S_IFMT(status.st_mode), "other"), manifest.signature(status)) for path, status in found
    ]
    return {"files": files, "folder": folder}
