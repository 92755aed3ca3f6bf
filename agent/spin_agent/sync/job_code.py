"""The code in an isolated job's folder, which is there only while somebody uses the folder.

The first user copies it in from the frozen base. The last removes what is still as it was, so the outputs stay, and
with them any source file that the job has changed. The users are the job on each node that shares the disk, the other
tasks of its command, and visitors such as `shell`; each has a file in `<folder>.users/`.
A `FolderRecord` says how far that has got.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import stat
import time
from typing import ContextManager, Iterator, Sequence

from spin_agent.shared import manifest, records
from spin_agent.shared.jobs import Spec
from spin_agent.sync.disk_scan import TORN, DiskScan, remove_tree
from spin_agent.sync.frozen import Base
from spin_agent.sync.ledger import EMPTY
from spin_agent.sync.lock import locked
from spin_agent.sync.workspace import FolderRecord, Workspace
from spin_agent.system import processes

STILL_THERE = "its copy of the code could not be removed"
_FORMAT = 2
_HOLDER = "folder-"
_SECOND = 1_000_000_000


def enter(workspace: Workspace, spec: Spec, node: str) -> None:
    """Put the code in the folder of a job that is about to run on this node."""
    if spec["isolate"]:
        JobCode(workspace, spec["folder"]).enter(user_of(spec, node))


def return_to(workspace: Workspace, spec: Spec, node: str) -> None:
    """As `enter`, for a node that comes back. A power cut may have torn the code, which is not synced."""
    if spec["isolate"]:
        code = JobCode(workspace, spec["folder"])
        with _unless_the_disk_is_full():  # on_end must run even then
            code.enter(user_of(spec, node))
            code.mend()


def leave(workspace: Workspace, spec: Spec, node: str) -> None:
    """The job is over on this node. If nobody else uses its folder, only the outputs stay."""
    if spec["isolate"]:
        JobCode(workspace, spec["folder"]).leave(user_of(spec, node))


def visit(workspace: Workspace, folder: str | None) -> ContextManager[None]:
    """Have the code in an isolated job's folder for a while, whatever the job's state."""
    return JobCode(workspace, folder).visit() if folder else contextlib.nullcontext()


def user_of(spec: Spec, node: str) -> str:
    return f"{spec['id']}-{manifest.digest(node.encode())[:8]}"


class JobCode:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self.folder = workspace.job_folder(name)
        self.holder = _HOLDER + name
        self._users = f"{self.folder}.users"

    def lock(self) -> ContextManager[None]:
        return locked(f"{self.folder}.lock", "making a job's folder", wait=float("inf"))

    def enter(self, user: str) -> None:
        self._workspace.folder_of(self._name)
        with self.lock():
            record = self._read()
            if record is None:
                return
            self.add_user(user)
            if not record["has_code"]:
                base = self._workspace.frozen.base(record["base"])
                paths = record["copying"] or lacking(base, self.folder, record["deleted"])
                self.write({**record, "copying": paths})
                self.write(self.copy_in(record, base, paths, self.folder))

    def leave(self, user: str) -> None:
        if not os.path.exists(f"{self._users}/{user}"):
            return
        records.remove(f"{self._users}/{user}")  # before the lock, which a full disk may have no room for
        with self.lock():
            try:
                os.rmdir(self._users)
            except OSError:  # others are left, or one of them has just done this
                return
            if (record := self._read()) and os.path.isdir(self.folder):
                self._remove_code(record)

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        """On a full disk the visitor finds only the outputs, which it may have come to fetch or to delete."""
        user = f"visitor-{os.urandom(4).hex()}"
        try:
            with _unless_the_disk_is_full():
                try:
                    self.enter(user)
                except OSError:
                    self.leave(user)  # some of the code may be there, and one file only in part
                    raise
            yield
        finally:
            with _unless_the_disk_is_full():
                self.leave(user)

    def mend(self) -> None:
        with self.lock():
            if record := self._read():
                base = self._workspace.frozen.base(record["base"])
                if torn := self._workspace.torn(self._name, base.files):
                    signatures = self.copy_in(record, base, torn, self.folder)["signatures"]
                    self.write({**record, "signatures": {**record.get("signatures", {}), **signatures}})

    def has_away(self, pattern: str) -> bool:
        """Whether a path or glob names code that is not in the folder just now."""
        record = self._read()
        if record is None or record["has_code"]:
            return False
        files = self._workspace.frozen.base(record["base"]).files
        paths = {*files, *manifest.folders_of(files)}
        return os.path.islink(f"{self.folder}/{pattern}") or pattern in paths or bool(fnmatch.filter(paths, pattern))

    def add_user(self, user: str) -> None:
        os.makedirs(self._users, exist_ok=True)
        open(f"{self._users}/{user}", "w").close()

    def copy_in(self, record: FolderRecord, base: Base, paths: list[str], folder: str) -> FolderRecord:
        """Return the record as it is afterwards."""
        signatures: dict[str, Sequence[int]] = {}
        for path, status in self._workspace.frozen.copy_out(base, paths, folder).items():
            is_racy = status.st_mtime_ns % _SECOND == 0 and time.time_ns() - status.st_mtime_ns < manifest.RACY_NS
            if not is_racy and base.is_as_pushed(path):
                signatures[path] = manifest.signature(status)
        return {**record, "has_code": True, "copying": [], "signatures": signatures, "boots": [processes.boot_id()]}

    def write(self, record: FolderRecord) -> None:
        records.write_record(f"{self.folder}.json", {**record, "format": _FORMAT})

    def _read(self) -> FolderRecord | None:
        record: FolderRecord | None = records.read_record(f"{self.folder}.json")
        return record if record and "base" in record else None

    def _remove_code(self, record: FolderRecord) -> None:
        spare = record["copying"]
        if record["has_code"]:
            base = self._workspace.frozen.base(record["base"])
            scan = DiskScan(self.folder, self._workspace.inputs_of(self._name), {}, {})
            scan.look_at(base.files)
            spare = [path for path in base.files if path in scan.found and self._is_spare(base, path, scan)]
            # The record goes first, or after a crash the files that have gone would pass for deleted by the job.
            deleted = [path for path in base.files if path not in scan.found]
            self.write({**record, "has_code": False, "deleted": deleted, "signatures": {}})
        for path in spare:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # the job has made its folder read-only
                os.unlink(f"{self.folder}/{path}")
        for parent in sorted({"", *manifest.folders_of(spare)}, reverse=True):
            with contextlib.suppress(OSError):
                remove_tree(os.path.join(self.folder, parent, "__pycache__"))
                if parent:
                    os.rmdir(f"{self.folder}/{parent}")

    def _is_spare(self, base: Base, path: str, scan: DiskScan) -> bool:
        """Whether the base can give this file back exactly. A later task may rely on a `chmod` or a `touch`."""
        status, file = os.lstat(f"{self.folder}/{path}"), base.files[path]
        is_untouched = (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (file.mode, file.mtime)
        is_same = scan.found[path] is TORN or scan.found[path].same_bytes(base.pushed[path])
        return is_untouched and is_same and base.is_as_pushed(path)


@contextlib.contextmanager
def _unless_the_disk_is_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def folder_of_holder(holder: str) -> str | None:
    """The job's folder that a hold on frozen code is for; None for a sweep's."""
    return holder[len(_HOLDER) :] if holder.startswith(_HOLDER) else None


def new_record(base: Base, shared: list[str], members: list[str]) -> FolderRecord:
    return {"base": base.name, "has_code": False, "deleted": [], "copying": [], "shared": shared, "members": members}


def lacking(base: Base, folder: str, deleted: list[str]) -> list[str]:
    """The base's files that belong in a folder: those in whose way there is nothing. No link is followed."""
    scan = DiskScan(folder, EMPTY, {}, {})
    scan.look_at(base.files)
    taken = {*deleted, *scan.found}
    return [
        path
        for path in base.files
        if taken.isdisjoint([path, *manifest.ancestors(path)]) and not os.path.isdir(f"{folder}/{path}")
    ]
