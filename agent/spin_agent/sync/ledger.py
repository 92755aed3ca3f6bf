"""What Spin has written into a workspace, and so may overwrite.

Two records: the ledger itself, and, only while files are being renamed into place, the intent. An intent that is still
there marks an interrupted push, and says which half-applied files are Spin's own.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from .. import processes, records
from . import manifest
from .manifest import Entry, Manifest, Signature


class Ledger(NamedTuple):
    snapshot: str | None
    owner: str | None
    files: Manifest
    signatures: dict[str, Signature]  # of files that were seen to match `files`
    boots: list[str]  # those in which the files were verified; several, if nodes share the disk

    def is_verified(self) -> bool:
        """Whether the signatures can be trusted. After a reboot they cannot: files are not synced one by one."""
        return processes.boot_id() in self.boots


class LedgerFile:
    _loaded: dict[str, tuple[Signature, Ledger]] = {}  # noqa: RUF012  (shared on purpose: parsing is the slow part)

    def __init__(self, path: str) -> None:
        self._path = path
        self._intent_path = f"{path}.intent"

    @classmethod
    def forget_beyond(cls, files: int) -> None:
        if sum(len(ledger.files) for _, ledger in list(cls._loaded.values())) > files:
            cls._loaded.clear()

    def read(self) -> Ledger:
        try:
            with open(self._path, "rb") as file:  # opening, unlike stat, makes NFS look afresh
                current = manifest.signature(os.fstat(file.fileno()))
        except (FileNotFoundError, NotADirectoryError):
            return Ledger(None, None, {}, {}, [])
        known = self._loaded.get(self._path)
        if known is None or known[0] != current:
            record = records.read_record(self._path)
            files = manifest.load(record["files"])
            signatures = {path: tuple(value) for path, value in record["signatures"].items()}
            known = (current, Ledger(record["snapshot"], record["owner"], files, signatures, record.get("boots", [])))
            self._loaded[self._path] = known
        return known[1]

    def write(self, ledger: Ledger) -> None:
        records.write_record(self._path, ledger._asdict())
        self._loaded[self._path] = (manifest.signature(os.stat(self._path)), ledger)
        records.remove(self._intent_path)

    def is_interrupted(self) -> bool:
        return os.path.exists(self._intent_path)

    def read_intent(self) -> dict[str, list[Entry]]:
        record = records.read_record(self._intent_path) or {"files": {}}
        return {path: [Entry._make(entry) for entry in entries] for path, entries in record["files"].items()}

    def write_intent(self, files: Manifest) -> None:
        intent = self.read_intent()
        for path, entry in files.items():
            intent.setdefault(path, []).append(entry)
        records.write_record(self._intent_path, {"files": intent})
