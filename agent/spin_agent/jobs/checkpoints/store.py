"""What one node keeps of a job's checkpoints, in `.spin/saves/<paths>/<node>/`.

latest.json       the newest generation that this node has heard of
safe.json         the newest that is on two disks
floor.json        the order of that one. Every holder has this, so that a restore knows if it lacks the newest records
active            lists the roots that have had files here. Its time is when the job last wrote under them
data/             a folder, or a link to one on the paths' disk if that is not the workspace's
  chunks/<digest> content that the script cannot overwrite: this node's own files, and its copies of another's
  pins/, stage/   hard links to files that are being captured, and files that are being restored

When a job ends in order only latest.json stays, and tells the next job which files are stale copies.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import threading
from typing import Any, Collection, Iterable, NamedTuple, cast

from spin_agent.jobs.checkpoints import generation
from spin_agent.jobs.checkpoints.generation import Generation, Order
from spin_agent.jobs.checkpoints.tree import outermost
from spin_agent.shared import manifest, records
from spin_agent.shared.chunks import read_chunk
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.moving import nearest_folder, private_folder

IN_USE = "in-use"
_LARGEST_MARGIN = 1 << 30
_UNKNOWN: Order = (0, 0)  # holds the chunks that an earlier supervisor left


class Record(NamedTuple):
    generation: Generation
    rank: int | None = None  # this node's, when it was given the generation's files
    is_final: bool = False  # it was given them at the end of a job


def location(workspace: str, folder: str, spec: Spec, node: str) -> str:
    """Jobs that write the same files have the same store. `folder` is the one that the job runs in."""
    roots = outermost(spec["checkpoints"])
    top = workspace if all(manifest.is_within(root, spec["shared"]) for root in roots) else folder
    return f"{top}/{manifest.PRIVATE}/saves/{manifest.digest(os.fsencode(chr(0).join(roots)))[:12]}/{node}"


class Store:
    def __init__(self, path: str, places: Collection[str] = ()) -> None:
        """`places` are those of the checkpoint paths."""
        self.path, self.data, self.chunks = path, f"{path}/data", f"{path}/data/chunks"
        self._places = places
        self.reserve = 0  # bytes to leave free for the script's next save
        self.latest, self.safe = self._read("latest"), self._read("safe")
        floor = self._read_plain("floor")
        self.floor: Order | None = tuple(floor["order"]) if floor else None
        self._present = set(os.listdir(self.chunks)) if os.path.isdir(self.chunks) else set()
        self._verified: set[str] = set()  # written or read by this process, so not torn by a power cut
        self._unsynced: list[str] = []
        self._holdings: dict[Order, set[str]] = {_UNKNOWN: set(self._present)}
        self._lock: int | None = None

    def lock(self) -> None:
        """Held until this process ends. On a full disk, or one without locks, the job goes on without."""
        try:
            self.make_folders()
            self._lock = os.open(f"{self.path}/lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AgentError(
                "another job here has the same checkpoint paths", "Give each its own, or use --isolate.", IN_USE
            ) from None
        except OSError:
            pass

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def make_folders(self) -> None:
        if not os.path.isdir(self.data):
            os.makedirs(self.path, exist_ok=True)
            records.remove(self.data)
            os.makedirs(folder := private_folder(self.data, self._places), 0o700, exist_ok=True)
            if folder != self.data:
                os.symlink(folder, self.data)
        os.makedirs(self.chunks, 0o700, exist_ok=True)

    # Chunks.

    def lacks(self, name: str) -> bool:
        return name not in self._verified and self.read(name) is None

    def read(self, name: str) -> bytes | None:
        if name not in self._present:
            return None
        if name in self._verified:
            with contextlib.suppress(OSError), open(f"{self.chunks}/{name}", "rb", buffering=0) as file:
                return file.read()
        elif (data := read_chunk(name, f"{self.chunks}/{name}", 0, manifest.CHUNK_SIZE)) is not None:
            self._verified.add(name)
            return data
        self._verified.discard(name)
        return None

    def accept(self, data: bytes | memoryview) -> None:
        self.put(manifest.digest(data), data)

    def put(self, name: str, data: bytes | memoryview) -> None:
        """`name` must be the digest of the data."""
        self.check_room(len(data))
        temporary = f"{self.chunks}/{threading.get_ident()}.tmp"
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                if hasattr(os, "posix_fadvise"):  # this starts the writing to disk, so that `sync` has little left
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.replace(temporary, f"{self.chunks}/{name}")
        except OSError as error:
            records.remove(temporary)
            error.filename = self.chunks
            raise
        self._present.add(name)
        self._verified.add(name)
        self._unsynced.append(name)

    def check_room(self, size: int) -> None:
        total, _, free = shutil.disk_usage(folder := nearest_folder(self.chunks))
        if free - size < self.reserve + min(total // 100, _LARGEST_MARGIN):
            raise AgentError(
                f"its disk has {free / 1e6:,.0f} MB free, too little for a copy beside what training needs",
                f"Free some space under {os.path.realpath(folder).partition('/' + manifest.PRIVATE)[0]}.",
                "no-room",
            )

    def sync(self) -> None:
        """Make the new chunks survive a power cut. Syncing the whole disk would wait for the script's files too."""
        names, self._unsynced = self._unsynced, []
        for name in [*names, "."] if names else []:
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(f"{self.chunks}/{name}", os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                except OSError as error:
                    if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                        self.discard(names)
                        raise
                finally:
                    os.close(descriptor)

    def hold(self, order: Order, names: Iterable[str]) -> None:
        """Keep these chunks, in place of any that were kept for the same generation."""
        self._holdings[order] = set(names)

    def collect(self, keep: Collection[Order] | None = None) -> None:
        """Delete the chunks that no generation needs, or none of those in `keep`."""
        if keep is not None:
            self._holdings = {order: held for order, held in self._holdings.items() if order in (*keep, _UNKNOWN)}
        self.discard(self._present.difference(*self._holdings.values()))
        if not os.path.isdir(self.chunks):  # someone has deleted the store
            self._present, self._verified = set(), set()
            with contextlib.suppress(OSError):
                self.make_folders()

    def discard(self, names: Iterable[str]) -> None:
        for name in self._present.intersection(names):
            self._present.discard(name)
            self._verified.discard(name)
            records.remove(f"{self.chunks}/{name}")

    # Records.

    def record(self, record: Record, is_safe: bool = False) -> None:
        """If this raises, the record still lasts as long as this process."""
        self.latest = record
        self.safe = record if is_safe else self.safe
        stored = {**record._asdict(), "generation": record.generation._asdict()}
        records.write_record(f"{self.path}/{'safe' if is_safe else 'latest'}.json", stored)

    def raise_floor(self, order: Order) -> None:
        self.floor = order
        self._holdings.pop(_UNKNOWN, None)
        with contextlib.suppress(OSError):
            records.write_record(f"{self.path}/floor.json", {"order": order}, durable=False)

    def newest(self) -> Record | None:
        return max(filter(None, (self.latest, self.safe)), key=lambda record: record.generation.order, default=None)

    def note_activity(self, roots: Collection[str]) -> None:
        with contextlib.suppress(OSError):
            records.write_record(f"{self.path}/active", {"roots": sorted(roots)}, durable=False)

    def last_activity(self) -> tuple[float, list[str]]:
        """When the job last wrote under the roots or made a record, and which roots had files."""
        times, roots = [0.0], []
        for name in ("active", "latest.json", "safe.json"):
            with contextlib.suppress(OSError):
                times.append(os.stat(f"{self.path}/{name}").st_mtime)
        with contextlib.suppress(AgentError):
            roots = (records.read_record(f"{self.path}/active") or {"roots": []})["roots"]
        return max(times), roots

    def clear(self, but: Collection[str] = ()) -> None:
        remove_tree(os.path.realpath(self.data))
        for name in {"safe.json", "floor.json", "latest.json", "active", "data"}.difference(but):
            records.remove(f"{self.path}/{name}")
        self.safe = self.floor = None
        self.latest = self.latest if "latest.json" in but else None
        self._present, self._verified = set(), set()

    def _read(self, name: str) -> Record | None:
        stored = self._read_plain(name)
        return Record(generation.load(stored["generation"]), stored["rank"], stored["is_final"]) if stored else None

    def _read_plain(self, name: str) -> dict[str, Any] | None:
        try:
            return cast("dict[str, Any] | None", records.read_record(f"{self.path}/{name}.json"))
        except AgentError as error:
            if error.code != "damaged":
                raise
            return None  # other nodes have it


def inherit(source: str, target: str, places: Collection[str]) -> None:
    """Give a job the store of the one that it resumes. Nothing in a store is changed in place, so links will do."""
    if os.path.isdir(source) and not os.path.isdir(target):
        with contextlib.suppress(OSError):
            shutil.copytree(source, target, copy_function=os.link, ignore=shutil.ignore_patterns("lock", "data"))
            store = Store(target, places)
            store.make_folders()
            shutil.copytree(Store(source).chunks, store.chunks, copy_function=os.link, dirs_exist_ok=True)
