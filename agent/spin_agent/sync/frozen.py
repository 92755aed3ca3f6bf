"""Frozen code: a snapshot's files as they were in the workspace, which later pushes do not reach.

.spin/frozen/bases/<name>.json   a base: what one snapshot held
.spin/frozen/files/<digest>      content, stored once however many bases have it, and never written again
.spin/frozen/holds/<holder>      a link that names the base of a job's folder or a sweep. `clean` removes unheld bases
.spin/frozen/boots/<id>          says that the content was checked in that boot, since it is not synced file by file
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import stat
from typing import Callable, NamedTuple, Sequence

from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import LINK, PRIVATE, Entry, Manifest
from spin_agent.sync.disk_scan import DiskScan, remove_tree
from spin_agent.sync.ledger import Ledger
from spin_agent.system import processes

_FICLONE = 0x40049409  # Linux's request for a reflink


class File(NamedTuple):
    content: str  # its name in files/
    mode: int
    mtime: int


class Base(NamedTuple):
    name: str
    pushed: Manifest  # the snapshot, but for the `shared` paths
    files: dict[str, File]  # as they were in the workspace, where a job may have changed or deleted some
    links: dict[str, str]  # what each must say in a copy
    relinked: Manifest  # the links for which that differs from the workspace

    def is_as_pushed(self, path: str) -> bool:
        return self.files[path].content == content_name(self.pushed[path])


class Frozen:
    def __init__(self, root: str) -> None:
        self._root, self._top = root, f"{root}/{PRIVATE}/frozen"

    def exists(self) -> bool:
        return os.path.isdir(self._top)

    def freeze(self, source: str, ledger: Ledger, shared: Sequence[str], holder: str, relink: bool = True) -> Base:
        """Freeze the ledger's files as they are in `source`. The caller holds the workspace's apply lock."""
        for part in ("bases", "files", "holds", "boots"):
            os.makedirs(f"{self._top}/{part}", exist_ok=True)
        self._check_after_a_boot()
        pushed = {path: entry for path, entry in ledger.files.items() if not manifest.is_within(path, shared)}
        scan = DiskScan(source, ledger, {}, {})
        scan.look_at(pushed)
        stored = set(os.listdir(f"{self._top}/files"))
        base = Base("", pushed, {}, {}, {})
        for path, entry in pushed.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # a job has deleted it from the workspace
                status = os.lstat(f"{source}/{path}")
                if stat.S_ISLNK(status.st_mode):
                    moved = moved_link(source, path, is_output=False) if relink else None
                    base.links[path] = moved or os.readlink(f"{source}/{path}")
                    base.relinked.update({path: Entry(LINK, 0, moved)} if moved else {})
                elif stat.S_ISREG(status.st_mode):
                    seen = scan.signatures.get(path) if entry.same_bytes(scan.found.get(path)) else None
                    content = content_name(entry)
                    if seen != manifest.signature(status) or content not in stored:
                        content = self._store(f"{source}/{path}", content, seen)
                    base.files[path] = File(content, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
        record = {"pushed": pushed, "files": base.files, "links": base.links, "relinked": base.relinked}
        base = base._replace(name=manifest.digest(json.dumps(record, sort_keys=True).encode())[:16])
        if not os.path.exists(self._record(base.name)):
            records.write_record(self._record(base.name), record)
        self.hold(holder, base.name)
        return base

    def base(self, name: str) -> Base:
        record = records.read_record(self._record(name))
        if record is None:
            raise self._gone(f"its list, {self._record(name)}, is missing")
        files = {path: File._make(file) for path, file in record["files"].items()}
        return Base(name, manifest.load(record["pushed"]), files, record["links"], manifest.load(record["relinked"]))

    def hold(self, holder: str, base: str) -> None:
        self.let_go(holder)
        os.symlink(base, f"{self._top}/holds/{holder}")

    def held_by(self, holder: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(f"{self._top}/holds/{holder}")
        return None

    def let_go(self, holder: str) -> None:
        records.remove(f"{self._top}/holds/{holder}")

    def copy_out(self, base: Base, paths: Sequence[str], folder: str) -> dict[str, os.stat_result]:
        """Give a job files of its own. A hard link would not do, since a job may write a file in place."""
        self._check_after_a_boot()
        for parent in sorted(manifest.folders_of(paths)):
            os.makedirs(f"{folder}/{parent}", exist_ok=True)
        made = {}
        for path in paths:
            file, target = base.files[path], f"{folder}/{path}"
            source = f"{self._top}/files/{file.content}"
            if not os.path.exists(source):
                self._mend(path, file)
            records.remove(target)
            clone(source, target)
            os.chmod(target, file.mode)
            os.utime(target, ns=(file.mtime, file.mtime))
            made[path] = os.lstat(target)
        return made

    def remove_unheld(self, is_wanted: Callable[[str], bool]) -> int:
        """Drop the holders that are not wanted, then all that nobody holds. Return the bytes freed."""
        for holder in self._names("holds"):
            if not is_wanted(holder):
                self.let_go(holder)
        held = {f"{self.held_by(holder)}.json" for holder in self._names("holds")}
        if not held:
            return remove_tree(self._top)
        bases = set(self._names("bases"))
        used = {file.content for name in bases & held for file in self.base(name[: -len(".json")]).files.values()}
        unused = [f"bases/{name}" for name in bases - held]
        unused += [f"files/{name}" for name in self._names("files") if name not in used]
        return sum(remove_tree(f"{self._top}/{path}") for path in unused)

    def _record(self, name: str) -> str:
        return f"{self._top}/bases/{name}.json"

    def _names(self, part: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(f"{self._top}/{part}")
        return []

    def _store(self, source: str, expected: str, seen: manifest.Signature | None) -> str:
        """Return the content's name. It is `expected` if the file still has the signature at which it was `seen` so."""
        temporary = f"{self._top}/files/{os.urandom(8).hex()}.tmp"
        try:
            clone(source, temporary)
            is_steady = manifest.signature(os.lstat(source)) == seen
            name = expected if is_steady else content_name(manifest.read_entry(temporary)[0])
            os.rename(temporary, f"{self._top}/files/{name}")
        finally:
            records.remove(temporary)
        return name

    def _check_after_a_boot(self) -> None:
        """Remove the content that a power cut has torn."""
        mark = f"{self._top}/boots/{manifest.digest(processes.boot_id().encode())}"
        if os.path.exists(mark):
            return
        for name in self._names("files"):
            with contextlib.suppress(FileNotFoundError):
                path = f"{self._top}/files/{name}"
                if not name.endswith(".tmp") and content_name(manifest.read_entry(path)[0]) != name:
                    os.unlink(path)
        os.makedirs(os.path.dirname(mark), exist_ok=True)
        open(mark, "w").close()

    def _mend(self, path: str, file: File) -> None:
        source = f"{self._root}/{path}"
        if not os.path.isfile(source) or self._store(source, file.content, None) != file.content:
            raise self._gone(f"its {path} is damaged or missing, and the workspace's has changed since")

    def _gone(self, how: str) -> AgentError:
        return AgentError(f"the job's frozen code is lost: {how}", "Submit the job again.", "no-folder")


def content_name(entry: Entry) -> str:
    return manifest.digest(os.fsencode(entry.data))


def clone(source: str, target: str) -> None:
    """Copy a file's bytes to a new file: by reflink where the disk can, as XFS and Btrfs can."""
    with open(source, "rb", 0) as old, open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as new:
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError:
            shutil.copyfileobj(old, new, manifest.CHUNK_SIZE)


def moved_link(top: str, path: str, is_output: bool) -> str | None:
    """What a link must say in a copy to mean what it meant in `top`, unless it says that already."""
    text, parent, real_top = os.readlink(f"{top}/{path}"), os.path.dirname(path), os.path.realpath(top)
    is_absolute = os.path.isabs(text)
    leaves_top = os.path.normpath(os.path.join(parent, text)).partition("/")[0] == ".."
    if not (leaves_top or (is_absolute and is_output)):
        return None
    # Left as it is, `last.pt -> $PWD/9.pt` would have the new job write over the earlier one's checkpoint.
    destination = os.path.normpath(os.path.join(real_top, parent, text))
    for inner in (os.path.relpath(destination, spelling) for spelling in (top, real_top)):
        if inner.partition("/")[0] not in ("..", PRIVATE):
            return os.path.relpath(f"{top}/{inner}", f"{top}/{parent}")
    return None if is_absolute else destination
