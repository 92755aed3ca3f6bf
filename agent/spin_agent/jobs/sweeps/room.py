"""How many trials of each sweep this node has room for. It only looks: a trial claims its devices as any job does."""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Collection, Mapping, Sequence

from spin_agent.jobs.submit import turns
from spin_agent.jobs.submit.gpu_queue import GpuQueue
from spin_agent.jobs.supervise import claims
from spin_agent.jobs.sweeps import shares
from spin_agent.jobs.sweeps.shares import Want
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import sweep_of
from spin_agent.shared.paths import NodePaths
from spin_agent.system.gpus import Device

_LOOK_EVERY = 1.0  # seconds; each look runs nvidia-smi


class Room:
    def __init__(self, node_paths: NodePaths, queue: GpuQueue) -> None:
        self._node_paths, self._queue = node_paths, queue
        self._users: Collection[str] = ()  # the GPUs that were in use with no claim
        self._looked = float("-inf")

    def capacities(self, wants: Sequence[Want], env_of: Callable[[str], Mapping[str, str]]) -> dict[str, int]:
        """`wants` must be read first. Work moves from there to the queue and on to a claim, and so is never missed."""
        waiting = self._queue.waiting()
        queued = [
            Want(None, [device.uuid for device in demand.among], demand.gpus, 1)
            for job, demand in waiting.items()
            if not sweep_of(job)
        ]
        devices = {device for want in wants for device in want.devices}
        holders = claims.claimed(Device(0, uuid, uuid) for uuid in devices)
        owners = {uuid: sweep_of(claims.job_of(holder)) for uuid, holder in holders.items()}
        held = {uuid: sweep for uuid, sweep in owners.items() if sweep}
        blocked = set(owners.keys() - held.keys())
        if any(map(turns.is_turn, devices)):
            blocked.update(turns.users(self._node_paths, waiting))
        spare = {uuid for uuid in devices - holders.keys() if not turns.is_turn(uuid)}
        if spare and time.monotonic() - self._looked > _LOOK_EVERY:
            self._look(env_of(next(want.sweep or "" for want in wants if not spare.isdisjoint(want.devices))), spare)
        return shares.capacities([*queued, *wants], held, blocked | spare.intersection(self._users))

    def _look(self, env: Mapping[str, str], unclaimed: set[str]) -> None:
        self._users = unclaimed
        with contextlib.suppress(AgentError):  # nothing is placed on GPUs that do not answer
            self._users = unclaimed.intersection(claims.supply(env).users)
        self._looked = time.monotonic()
