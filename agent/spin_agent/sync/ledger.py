"""What Spin has written into a workspace, and so may overwrite.

NAME.json             the base: the whole ledger, as it once was
NAME.json.amendment   how it differs now, so that a small push writes little
NAME.json.packed      a cache of a large base, which an idle agent leaves when it drops the ledger from its memory
NAME.json.intent      what is being renamed into place. If it stays, it marks an interrupted push, and says which
                      half-applied files are Spin's own
"""

from __future__ import annotations

import os
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypedDict

from spin_agent.shared import manifest, records
from spin_agent.shared.manifest import Entry, Manifest, Signature
from spin_agent.sync import packed
from spin_agent.system import processes

_LONGEST_AMENDMENT = 400  # entries
_BOOTS_KEPT = 256


class Ledger(NamedTuple):
    snapshot: str | None
    owner: str | None
    files: Manifest
    signatures: dict[str, Signature]  # of files that were seen to match `files`
    boots: list[str]  # those in which the files were verified; several, if nodes share the disk
    adopted: list[str]  # files that were already as wanted. Someone else wrote them, so they are only moved aside

    def is_verified(self) -> bool:
        """Whether the signatures can be trusted. After a reboot they cannot: files are not synced one by one."""
        return processes.boot_id() in self.boots

    def verified(self) -> Ledger:
        return self if self.is_verified() else self._replace(boots=[processes.boot_id(), *self.boots[:_BOOTS_KEPT]])

    def has_same_files(self, other: Ledger) -> bool:
        """Whether no transfer has come between the two, though a node may have verified the files."""
        return self._replace(boots=other.boots) == other

    def written(self) -> Manifest:
        adopted = set(self.adopted)
        return {path: entry for path, entry in self.files.items() if path not in adopted}


EMPTY = Ledger(None, None, {}, {}, [], [])


class _Record(TypedDict):
    """A base or an amendment. In an amendment, None stands for what has gone."""

    edition: str
    snapshot: str | None
    owner: str | None
    files: dict[str, Sequence[object] | None]
    signatures: dict[str, Sequence[int] | None]
    boots: list[str]
    adopted: list[str]


class _Stored(NamedTuple):
    stamps: tuple[Signature | None, Signature | None]  # of the amendment's file and the base's, when they were read
    edition: str  # names the base, so that an amendment to an earlier one is ignored
    base: Ledger
    current: Ledger
    is_packed: bool  # the base


class LedgerFile:
    _loaded: dict[str, _Stored] = {}  # noqa: RUF012  (shared by all instances, since parsing is slow)

    def __init__(self, path: str) -> None:
        self._path = path
        self._amendment_path = f"{path}.amendment"
        self._intent_path = f"{path}.intent"
        self._packed_path = f"{path}.packed"

    @classmethod
    def forget_beyond(cls, files: int) -> None:
        """Drop the ledgers from memory if they list more files than this, leaving the large ones quick to load."""
        loaded = dict(cls._loaded)
        if sum(len(stored.current.files) for stored in loaded.values()) > files:
            cls._loaded.clear()
            for path, stored in loaded.items():
                if len(stored.base.files) > files and not stored.is_packed:
                    cls(path)._pack(stored)

    def read(self) -> Ledger:
        stored = self._load()
        return stored.current if stored else EMPTY

    def write(self, ledger: Ledger) -> None:
        stored = self._load()
        files = _difference(stored.base.files, ledger.files) if stored else {}
        signatures = _difference(stored.base.signatures, ledger.signatures) if stored else {}
        if stored and len(files) + len(signatures) <= _LONGEST_AMENDMENT:
            edition, base, is_packed = stored.edition, stored.base, stored.is_packed
            amendment = {**ledger._asdict(), "files": files, "signatures": signatures, "edition": edition}
            records.write_record(self._amendment_path, amendment)
        else:
            edition, base, is_packed = os.urandom(8).hex(), ledger, False
            records.write_record(self._path, {**ledger._asdict(), "edition": edition})
            records.remove(self._amendment_path)
            records.remove(self._packed_path)
        self._loaded[self._path] = _Stored(self._stamps(), edition, base, ledger, is_packed)
        records.remove(self._intent_path)

    def _load(self) -> _Stored | None:
        stamps, stored = self._stamps(), self._loaded.get(self._path)
        if stamps[1] is None:
            return None
        if stored is None or stored.stamps != stamps:
            amendment = records.read_record(self._amendment_path)  # first, since a new base removes it
            edition, base, is_packed = self._read_base()
            current = _amended(base, amendment) if amendment and amendment["edition"] == edition else base
            stored = self._loaded[self._path] = _Stored(stamps, edition, base, current, is_packed)
        return stored

    def _read_base(self) -> tuple[str, Ledger, bool]:
        """Return its edition, itself, and whether it is packed."""
        if found := packed.read(self._packed_path, _stamp(self._path)):
            files, signatures, (edition, snapshot, owner, boots, adopted) = found
            return edition, Ledger(snapshot, owner, files, signatures, boots, adopted), True
        record = records.read_record(self._path)
        return record["edition"], _amended(EMPTY, record), False

    def _pack(self, stored: _Stored) -> None:
        snapshot, owner, files, signatures, boots, adopted = stored.base
        if stamp := stored.stamps[1]:
            packed.write(self._packed_path, stamp, files, signatures, (stored.edition, snapshot, owner, boots, adopted))

    def _stamps(self) -> tuple[Signature | None, Signature | None]:
        return _stamp(self._amendment_path), _stamp(self._path)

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


def _stamp(path: str) -> Signature | None:
    try:
        with open(path, "rb", buffering=0) as file:  # opening, unlike stat, makes NFS look afresh
            return manifest.signature(os.fstat(file.fileno()))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _difference(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, object]:
    """What is new or changed, and None for what has gone."""
    changed, gone = manifest.difference(before, after)
    return {**{path: after[path] for path in changed}, **dict.fromkeys(gone)}


def _amended(ledger: Ledger, record: _Record) -> Ledger:
    files = _merged(ledger.files, record["files"], manifest.load)
    signatures = _merged(ledger.signatures, record["signatures"], lambda new: dict(zip(new, map(tuple, new.values()))))
    return Ledger(record["snapshot"], record["owner"], files, signatures, record["boots"], record["adopted"])


def _merged(before: dict[str, Any], difference: dict[str, Any], load: Callable[[Any], Any]) -> dict[str, Any]:
    merged = before.copy()
    if None in difference.values():
        for path in [path for path, value in difference.items() if value is None]:
            del merged[path], difference[path]
    merged.update(load(difference))
    return merged
