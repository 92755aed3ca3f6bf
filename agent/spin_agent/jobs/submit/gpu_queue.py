"""Who gets this node's GPUs next: first come, first served.

A job may claim only what leaves enough free for every job ahead of it, so none is ever delayed by a later one. Jobs
whose environments show them different GPUs are in each other's way only where those overlap.

Jobs stand in the same order on all their nodes, so none can wait for another in a circle. That needs no lock and no
clock (it is Skeen's algorithm): each node proposes a place behind all that it has seen, and the highest becomes the
job's place on every node. Until then the job holds the proposed place, from which it can only move back.

A job that asks for no GPUs can wait in the same way for a turn on the node; see turns.py.

After an upgrade, the earlier version's agent still holds the jobs that it queued. They count as ahead of ours.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from typing import Callable, Collection, Container, Iterator, Mapping, NamedTuple, Sequence

from spin_agent.jobs.folder import queued_elsewhere
from spin_agent.jobs.submit import turns
from spin_agent.jobs.supervise import claims
from spin_agent.jobs.supervise.claims import Claim
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import in_background
from spin_agent.system.gpus import Device

SHORTAGE = "shortage"  # the code of the error for a job that does not wait
_TICK = 0.1
_OTHERS_TICK = 0.6  # while someone else's process is in the way; each look runs nvidia-smi
_SETTLING = 5.0  # how long a job that does not wait for GPUs waits to learn who is ahead of it
_FRESH = 1.0  # for this long, a look at the GPUs is not repeated
_TIMEOUT = 600.0  # with trouble that may pass, such as a driver that is being reloaded


class GpuDemand(NamedTuple):
    gpus: int
    among: Sequence[Device]
    holder: str

    def pick(self, unavailable: Collection[str]) -> list[str]:
        """The UUIDs of what it would claim now. While that is too few, they are kept for it."""
        return [device.uuid for device in self.among if device.uuid not in unavailable][: self.gpus]


class QueueEntry:
    """One job's place in this node's queue."""

    def __init__(self, spec: Spec, env: Mapping[str, str], node_paths: NodePaths, queued: Container[str] = ()) -> None:
        """`queued` are the ids of the jobs in this agent's queue."""
        self.env, self._queued, self._turns = env, queued, 0 if spec["gpus"] else spec["per_node"]
        self._node_paths = node_paths
        self.place = (0, spec["id"])
        self.is_settled = False  # whether that is its place on all its nodes
        self._supply, self._seen = self._find_supply(), time.monotonic()
        self.count, _, self.holder = self._demand_of(spec)
        self._earlier_elsewhere = {other["id"] for other in queued_elsewhere(node_paths) if spec["gpus"]}
        self._troubled_since: float | None = None
        self.granted: Callable[[Claim], None] | None = None  # None while the job waits for something else
        self.refused: Callable[[AgentError], None] | None = None
        self._require_enough()

    @property
    def demand(self) -> GpuDemand:
        return GpuDemand(self.count, self._supply.devices, self.holder)

    def look(self, unless_within: float = 0.0) -> dict[str, str]:
        """What is using each device, claimed or not. This is slow, and finds a GPU that has broken meanwhile."""
        if self.count and time.monotonic() - self._seen >= unless_within:
            self._supply, self._seen = self._find_supply(), time.monotonic()
            self._require_enough()
        return self._supply.users

    def behind(self, ours: Sequence[QueueEntry]) -> list[GpuDemand]:
        """What is wanted by the jobs ahead of it: those of another version's agent, then `ours`."""
        theirs = queued_elsewhere(self._node_paths) if self._earlier_elsewhere else []
        demands = [self._demand_of(spec) for spec in theirs if spec["id"] in self._earlier_elsewhere]
        return demands + [other.demand for other in ours]

    def take(self, users: Collection[str], ahead: Sequence[GpuDemand]) -> Claim | None:
        unavailable = {*users, *_claimed([self.demand, *ahead])}
        for demand in ahead:
            unavailable.update(demand.pick(unavailable))
        free = [device for device in self._supply.devices if device.uuid not in unavailable]
        claim = claims.take(free, self.count, self.holder, self._supply.vendor)
        self._troubled_since = None
        return claim._replace(devices=[], env={}) if claim and self._turns else claim

    def shortage(self, users: Mapping[str, str], ahead: Sequence[GpuDemand]) -> AgentError:
        devices = self._supply.devices
        users = {**users, **claims.claimed(devices)}
        facts = [f"{device.label} is held by {users[device.uuid]}" for device in devices if device.uuid in users]
        facts += [f"{other.holder} waits for {other.gpus}" for other in ahead[:3]]
        cause = f"it cannot spare {self.count} of its GPUs: {'; '.join([*facts, *self._supply.remarks])}"
        return AgentError(cause, "Add --queue to wait for them.", SHORTAGE)

    def endure(self, error: Exception) -> None:
        """Keep the job's place through trouble, which is logged once. If it lasts, the job is refused with it."""
        if self._troubled_since is None:
            self._troubled_since = time.monotonic()
            with contextlib.suppress(OSError):  # the trouble may be a full disk
                sys.excepthook(type(error), error, error.__traceback__)
        elif self.refused and time.monotonic() - self._troubled_since > _TIMEOUT:
            self.refused(AgentError.of(error))

    def _find_supply(self) -> claims.Supply:
        return turns.supply(self._node_paths, self._turns, self._queued) if self._turns else claims.supply(self.env)

    def _demand_of(self, spec: Spec) -> GpuDemand:
        devices = self._supply.devices
        count = min(spec["gpus"], len(devices)) if spec["gpus_optional"] else spec["gpus"]
        return GpuDemand(count if spec["gpus"] else 1, devices, claims.name_of(spec))

    def _require_enough(self) -> None:
        _, devices, _, remarks = self._supply
        if self.count > len(devices):
            why = f" that it can use ({'; '.join(remarks)})" if remarks else ""
            has = f"{len(devices)} GPU{'s' * (len(devices) != 1)}{why}"
            remedy = "Ask for fewer." if devices else "Leave out --gpus, or choose other nodes."
            raise AgentError(f"it has {has}, and the job asks for {self.count}", remedy)


class GpuQueue:
    def __init__(self) -> None:
        self._lock = threading.Condition()
        self.last_place = 0
        self._entries: list[QueueEntry] = []
        self._serving = False
        self._has_news = threading.Event()
        self.ids: set[str] = set()

    def waiting(self) -> dict[str, GpuDemand]:
        """What the jobs wait for, in their order, by id."""
        with self._lock:
            return {entry.place[1]: entry.demand for entry in self._entries}

    def await_grant(self, entry: QueueEntry, granted: Callable[[Claim], None]) -> None:
        """The job waits for nothing else any more."""
        entry.granted = granted
        self._has_news.set()

    def claim_now(self, entry: QueueEntry) -> Claim:
        users = entry.look(unless_within=_FRESH)
        with self._lock:
            # A job whose place is not settled may yet move behind this one.
            self._lock.wait_for(lambda: all(other.is_settled for other in self._ahead_of(entry)), _SETTLING)
            ahead = entry.behind(self._ahead_of(entry))
            claim = entry.take(users, ahead)
            self.leave(entry)
            if claim is None:
                raise entry.shortage(users, ahead)
            return claim

    def demand(self, env: Mapping[str, str]) -> tuple[int, int]:
        """How many GPUs are busy or waited for, and how many there are."""
        _, devices, users, _ = claims.supply(env)
        uuids = {device.uuid for device in devices}
        busy = uuids & {*users, *claims.claimed(devices)}
        demands = [entry.demand for entry in list(self._entries)]
        rivals = [demand for demand in demands if any(device.uuid in uuids for device in demand.among)]
        return len(busy) + sum(demand.gpus for demand in rivals), len(devices)

    def join(self, entry: QueueEntry) -> int:
        """Put the job last, and return that place as this node's proposal."""
        with self._lock:
            if not self._serving:
                in_background(self._serve)
                self._serving = True
            self.last_place += 1
            entry.place = (self.last_place, entry.place[1])
            self._entries.append(entry)
            self.ids.add(entry.place[1])
            return self.last_place

    def advance_to(self, place: int) -> None:
        """Put all later jobs behind this place."""
        with self._lock:
            self.last_place = max(self.last_place, place)

    def settle(self, entry: QueueEntry, place: int) -> None:
        with self._lock:
            self.advance_to(place)
            entry.place, entry.is_settled = (place, entry.place[1]), True
            self._entries.sort(key=lambda other: other.place)
            self._lock.notify_all()

    def leave(self, entry: QueueEntry) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._entries.remove(entry)
            self.ids.discard(entry.place[1])
            self._lock.notify_all()

    def _ahead_of(self, entry: QueueEntry) -> list[QueueEntry]:
        """One that is not in the queue, such as a spare's, comes after all."""
        return self._entries[: self._entries.index(entry) if entry in self._entries else None]

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._serving = bool(self._entries)
                if not self._serving:
                    return
                self._has_news.clear()
                entries = list(self._entries)
            self._has_news.wait(self._advance(entries))

    def _advance(self, entries: Sequence[QueueEntry]) -> float:
        """Grant the first claim that can be, and return how long to wait. No error may end the only thread."""
        try:
            hopefuls = list(_hopefuls(entries))
        except Exception as error:
            for entry in entries:
                entry.endure(error)
            return _OTHERS_TICK
        blocked: set[Device] = set()
        for entry in hopefuls:
            if blocked and blocked.issuperset(entry.demand.among):
                continue  # whatever is free there is kept for an earlier job
            try:
                if self._grant(entry):
                    return 0
            except Exception as error:
                entry.endure(error)
            blocked.update(entry.demand.among)
        return _OTHERS_TICK if hopefuls else _TICK

    def _grant(self, entry: QueueEntry) -> bool:
        users = entry.look()
        with self._lock:
            if entry not in self._entries or entry.granted is None:
                return True
            claim = entry.take(users, entry.behind(self._ahead_of(entry)))
            if claim:
                self.leave(entry)
                entry.granted(claim)
            return claim is not None


def _hopefuls(entries: Sequence[QueueEntry]) -> Iterator[QueueEntry]:
    """The jobs that Spin's own claims leave room for. This is cheap, and usually there is none.

    One whose GPUs have become too few is among them, because only another look can find those again.
    """
    demands = [entry.demand for entry in entries]
    unavailable = set(_claimed(demands))
    for entry, demand in zip(entries, demands):
        picked = demand.pick(unavailable)
        unavailable.update(picked)
        if entry.granted and (len(picked) == demand.gpus or len(demand.among) < demand.gpus):
            yield entry


def _claimed(demands: Sequence[GpuDemand]) -> dict[str, str]:
    return claims.claimed({device for demand in demands for device in demand.among})
