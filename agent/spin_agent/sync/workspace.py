"""A project's folder on a node, and Spin's own folder inside it.

.spin/pushed.json, copied.json   ledgers
.spin/stage/                     files being assembled; here, so that they can be renamed into place
.spin/aside/<time>/              what --force moved away
.spin/jobs/<id>/, <id>.json      an isolated job's folder, and what it started with; see job_code.py
.spin/frozen/                    the code of isolated jobs; see frozen.py
.spin/ran/<id>                   marks a job that ran in the workspace itself
.spin/*.lock                     one push or copy at a time; and no job starts while one applies
"""

from __future__ import annotations

import contextlib
import os
from typing import ContextManager, Iterable, Iterator, Sequence, TypedDict

from spin_agent.shared import manifest, records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import PRIVATE, Manifest
from spin_agent.sync.disk_scan import TORN, DiskScan, walk
from spin_agent.sync.frozen import Frozen
from spin_agent.sync.ledger import EMPTY, Ledger, LedgerFile
from spin_agent.sync.lock import is_held, locked

_NAMED_FILES = 3


class FolderRecord(TypedDict, total=False):
    """What is stored beside an isolated job's folder."""

    shared: list[str]
    members: list[str]
    base: str  # the frozen code
    has_code: bool  # whether the code is in the folder
    deleted: list[str]  # the files that a job has deleted, which do not come back
    copying: list[str]  # the files that are on their way in. If it stays, they may be partial
    signatures: dict[str, Sequence[int]]  # as copied in, to tell a file that a power cut tore from one that a job wrote
    boots: list[str]  # those in which the signatures hold
    # Format 1 has these instead of a base, and its folder keeps the code for good.
    files: dict[str, Sequence[object]]
    relinked: dict[str, Sequence[object]]


class Workspace:
    def __init__(self, root: str) -> None:
        self.root = root
        self.private = f"{root}/{PRIVATE}"
        self.pushed = LedgerFile(f"{self.private}/pushed.json")
        self.copied = LedgerFile(f"{self.private}/copied.json")
        self.frozen = Frozen(root)

    def create(self) -> None:
        os.makedirs(self.private, exist_ok=True)

    def apply_lock(self, purpose: str) -> ContextManager[None]:
        """Held while pushed files are renamed into place, and by whoever must not see that half done."""
        self.create()
        return locked(f"{self.private}/apply.lock", purpose, wait=120)

    def transfer_lock(self, purpose: str, wait: float, token: str = "", node: str = "") -> ContextManager[None]:
        """Held for the whole of a push or a copy."""
        self.create()
        is_held(f"{self.private}/apply.lock")  # so that a dead holder's two locks expire together
        return locked(f"{self.private}/transfer.lock", purpose, wait, token, node)

    def defect(self) -> str | None:
        """Why the files are not the snapshot that the ledger names, in words that follow "node0 has"."""
        while not self.is_interrupted():
            ledger = self.pushed.read()
            if ledger.snapshot is None or ledger.is_verified():
                return None
            found = _scan(self.root, ledger, ledger.files).found  # it reads every file, so it holds no lock
            damaged = [path for path in ledger.files if found.get(path, TORN) is TORN]
            if self._note_verification(ledger, is_whole=not damaged):
                more = f" and {len(damaged) - _NAMED_FILES} more" if len(damaged) > _NAMED_FILES else ""
                names = ", ".join(damaged[:_NAMED_FILES]) + more
                return f"files that are damaged or missing after a restart ({names})" if damaged else None
        return "an interrupted push"

    def _note_verification(self, ledger: Ledger, is_whole: bool) -> bool:
        """Return False if a push has overtaken it."""
        # On a full or read-only disk the finding still holds, and is made again the next time.
        with contextlib.suppress(OSError), self.apply_lock("a check after a restart"):
            now = self.pushed.read()
            if self.pushed.is_interrupted() or not now.has_same_files(ledger):
                return False
            # Any node that shares the disk may take the next push, so none may go on trusting damaged files.
            self.pushed.write(now.verified() if is_whole else now._replace(boots=[]))
        return True

    def is_interrupted(self) -> bool:
        """Whether a push broke off while applying. One that is applying now is waited for."""
        if not self.pushed.is_interrupted():
            return False
        with self.apply_lock("a look at it"):
            return self.pushed.is_interrupted()

    def mark(self, job: str) -> str:
        """Tells all nodes that share the disk that a job ran in this workspace, though only one may have its record."""
        return f"{self.private}/ran/{job}"

    def job_folder(self, job: str) -> str:
        return f"{self.private}/jobs/{job}"

    def folder_of(self, job: str | None) -> str:
        """An isolated job's own copy; for None, the workspace."""
        if job is None:
            return self.root
        if not os.path.isdir(self.job_folder(job)):
            raise AgentError(
                f"the job's own folder is missing: {self.job_folder(job)}",
                "The job did not run on this node, or its folder was removed, or `workdir:` has changed.",
                "no-folder",
            )
        return self.job_folder(job)

    def inputs_of(self, job: str | None) -> Ledger:
        """What Spin put in a job's folder: the pushed files, and in an isolated copy some links rewritten."""
        if job is None:
            return self.pushed.read()
        record = records.read_record(f"{self.job_folder(job)}.json")
        if record is None:
            return EMPTY
        pushed, relinked = self.began_with(record)
        return EMPTY._replace(
            files={**pushed, **relinked},
            signatures={path: tuple(value) for path, value in record.get("signatures", {}).items()},
            boots=record.get("boots", []),
        )

    def began_with(self, record: FolderRecord) -> tuple[Manifest, Manifest]:
        """From the record of a job's folder: the pushed files, and the links that were rewritten."""
        if "base" not in record:
            return manifest.load(record["files"]), manifest.load(record.get("relinked", {}))
        base = self.frozen.base(record["base"])
        return base.pushed, base.relinked

    def torn(self, job: str | None, paths: Iterable[str]) -> list[str]:
        """Those of these paths that Spin wrote and a power cut has damaged."""
        ledger = self.inputs_of(job)
        doubted = [] if ledger.is_verified() else [path for path in paths if path in ledger.files]
        found = _scan(self.folder_of(job), ledger, doubted).found
        return [path for path in doubted if found.get(path) is TORN]

    def outputs(
        self, job: str | None, shared: Sequence[str], copies: bool = True
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield what is in a job's folder that was not put there by a push, or that someone has changed since.

        What `copy` put there counts too, if `copies`.
        """
        folder, ledgers = self.folder_of(job), [self.inputs_of(job)]
        if job:
            shared = [path for path in shared if os.path.islink(f"{folder}/{path}")]  # a job may have replaced its link
        elif not copies:
            copied = self.copied.read()
            ledgers.append(copied._replace(files=copied.written()))
        inputs: set[str] = set()
        for ledger in ledgers:
            found = _scan(folder, ledger, ledger.files).found
            inputs.update(path for path, one in found.items() if one is TORN or one.same_bytes(ledger.files.get(path)))
            if job:  # its code may be on its way in just now
                inputs.update(path for path in ledger.files if path not in found)
                inputs.update((records.read_record(f"{folder}.json") or {}).get("copying", ()))
        return ((path, status) for path, status in walk(folder, "", [PRIVATE, *shared]) if path not in inputs)


def _scan(folder: str, ledger: Ledger, paths: Iterable[str]) -> DiskScan:
    scan = DiskScan(folder, ledger, {}, {})
    scan.look_at(paths)
    return scan
