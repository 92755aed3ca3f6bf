"""A sweep's folder on a node.

definition.json   what was asked for
membership.json   this node's part: its devices, its peer credentials and where the members are. It holds no secret
order.json        the latest stop or retry
journal           a line for each decree, and for each of this node's votes
summary.json      only while the sweep is at rest and no agent has it
"""

from __future__ import annotations

import array
import contextlib
import json
import os
from typing import Any, Iterator, TypedDict

from spin_agent.jobs.supervise.status import Vote
from spin_agent.jobs.sweeps.ledger import Ledger
from spin_agent.jobs.sweeps.member import Decree, Storage
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, NodeParams, Spec, upgraded_spec
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.sweeps import Code, Definition, Order, Summary, count_trials

_VOTE, _DECREE = b"vote ", b"decree "
_RESERVE = 256 << 10  # of zeros after a sweep's last line, since its trials may well fill the disk


class Membership(TypedDict):
    params: NodeParams
    devices: list[str]
    contacts: dict[str, Contact]
    holder: tuple[str, int, str | None]  # the agent that has the sweep: boot, pid, birth


class SweepFolder:
    def __init__(self, node_paths: NodePaths, sweep: str) -> None:
        if not sweep.isalnum():
            raise AgentError(f"{sweep!r} is not a sweep's id")
        self.id, self.path = sweep, f"{node_paths.sweeps}/{sweep}"

    def exists(self) -> bool:
        return os.path.exists(f"{self.path}/definition.json")

    def create(self, definition: Definition, membership: Membership) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        open(f"{self.path}/journal", "ab").close()
        self.write("membership", membership)
        self.write("definition", definition)

    def definition(self) -> Definition:
        definition: Definition = self._require("definition")
        return {**definition, "spec": upgraded_spec(definition["spec"])}

    def spec(self) -> Spec:
        stored = self.at_rest()
        return stored[0] if stored else self.definition()["spec"]

    def membership(self) -> Membership:
        membership: Membership = self._require("membership")
        return membership

    def order(self, spec: Spec) -> Order:
        code = Code(frozen=self.id, snapshot=spec["snapshot"], git=spec["git"])
        return self._read("order") or Order(round=0, stop=False, grace=None, code=code)

    def at_rest(self) -> tuple[Spec, Summary] | None:
        """So that a listing reads neither the journal nor the parameters."""
        with contextlib.suppress(AgentError):  # a power cut may have emptied it
            if stored := self._read("summary"):
                return upgraded_spec(stored["spec"]), stored["summary"]
        return None

    def rest(self, spec: Spec, summary: Summary) -> None:
        records.write_record(f"{self.path}/summary.json", {"spec": spec, "summary": summary}, durable=False)

    def wake(self) -> None:
        records.remove(f"{self.path}/summary.json")

    def write(self, name: str, record: Any) -> None:
        records.write_record(f"{self.path}/{name}.json", record)

    def _read(self, name: str) -> Any:
        return records.read_record(f"{self.path}/{name}.json")

    def _require(self, name: str) -> Any:
        if (record := self._read(name)) is None:
            raise AgentError(f"there is no record of sweep {self.id}", code="unknown-job")
        return record


class Journal:
    """It is only appended to. A power cut can tear what follows the last vote, and the voters still have that."""

    def __init__(self, folder: SweepFolder, definition: Definition) -> None:
        self.ledger = Ledger(count_trials(definition["factors"]), definition["spec"]["snapshot"])
        self.vote: Vote | None = None  # as it was when the journal was opened
        self.storage = Storage(self._store_vote, self._store_decree, self._read_decrees)
        self.problem: str | None = None  # why the last line could not be stored
        self._path = f"{folder.path}/journal"
        self._offsets = array.array("Q")  # of each decree
        self._size = 0
        self._reserve = _RESERVE if definition["kind"] == "sweep" else 0
        self._clean_until = 0  # all from the last line to here is zeros; 0 if anything may follow it
        try:
            self._replay()
        except (ValueError, LookupError, TypeError, AttributeError, AssertionError):
            cause = f"{self._path} is damaged, or is from a later Spin"
            raise AgentError(cause, "Upgrade spinctl, or move that folder away; the other nodes go on.") from None

    def _replay(self) -> None:
        vote = None
        with open(self._path, "rb") as file:
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line or not line.startswith((_VOTE, _DECREE)):
                    break
                vote = line if line.startswith(_VOTE) else None
                if not vote:
                    self.ledger.apply(_parse(line))
                    self._offsets.append(self._size)
                self._size += len(line)
        self.vote = _parse(vote) if vote else None

    def _store_vote(self, vote: Vote) -> bool:
        return self._append(_VOTE, vote, durable=True)

    def _store_decree(self, decree: Decree) -> bool:
        offset = self._size
        if is_stored := self._append(_DECREE, decree, durable=False):
            self._offsets.append(offset)
        return is_stored

    def _append(self, kind: bytes, value: object, durable: bool) -> bool:
        line = kind + json.dumps(value, separators=(",", ":")).encode() + b"\n"
        try:
            with open(self._path, "r+b") as file:
                self._make_room(file.fileno(), len(line))
                file.seek(self._size)
                file.write(line)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            self.problem, self._clean_until = f"{error.strerror}: {self._path}", 0
            return False
        self._size, self.problem = self._size + len(line), None
        return True

    def _make_room(self, descriptor: int, size: int) -> None:
        if not self._clean_until:
            os.ftruncate(descriptor, self._size)
        self._clean_until = max(self._clean_until, self._size)
        if self._clean_until - self._size < size + self._reserve // 2:
            with contextlib.suppress(OSError):
                self._clean_until += os.pwrite(descriptor, bytes(self._reserve), self._clean_until)

    def _read_decrees(self, first: int, end: int) -> list[Decree]:
        if first >= end:
            return []
        with open(self._path, "rb") as file:
            return [_parse(file.readline()) for offset in self._offsets[first:end] if file.seek(offset) >= 0]


def _parse(line: bytes) -> Any:
    return json.loads(line.partition(b" ")[2])


def all_sweeps(node_paths: NodePaths) -> Iterator[SweepFolder]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        yield from (SweepFolder(node_paths, name) for name in os.listdir(node_paths.sweeps) if name.isalnum())
