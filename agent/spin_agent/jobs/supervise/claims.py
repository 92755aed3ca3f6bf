"""Reserving GPUs for a job. A claim is a lock on files named after a GPU, so it is freed however its holder ends.

The job's supervisor and its watchdog inherit the locks, so a crashed job keeps its GPUs until its processes are gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Iterable, Mapping, NamedTuple, Sequence

from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.paths import runtime_dir
from spin_agent.system import gpus
from spin_agent.system.gpus import Device, users, visibility

# nvidia-smi numbers GPUs by their place on the bus, and CUDA by speed unless it is told otherwise.
_BUS_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
_HIDDEN = "CUDA_VISIBLE_DEVICES names none, as in a `local` set that has more nodes than GPUs"


class Claim(NamedTuple):
    devices: list[int]
    descriptors: list[int]
    env: dict[str, str]  # the variables that confine a job to these devices

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


class Supply(NamedTuple):
    """The GPUs that a job could claim at one moment."""

    vendor: str | None
    devices: list[Device]  # the working ones, in the order that the job's environment gives
    users: dict[str, str]  # what is using each of the node's devices, claimed or not, by its UUID
    remarks: list[str]  # why other GPUs are not available


def supply(env: Mapping[str, str]) -> Supply:
    """List the GPUs that a job with this environment could claim. This runs nvidia-smi, which is slow."""
    if visibility.hides_all(env):
        return Supply(None, [], {}, [_HIDDEN])
    found = gpus.inventory(env, with_apps=True)
    if found.claim_problem:
        raise AgentError(f"its GPUs cannot be claimed: {found.claim_problem}", "`spinctl doctor` checks them.")
    if found.vendor is None:
        return Supply(None, [], {}, ["there is no nvidia-smi, and no AMD GPU that you may open"])
    visible, mistake = visibility.select(found, env)
    devices = [part for device in visible for part in found.parts_of(device)]
    remarks = [found.problem, mistake, *(f"{device.label}: {device.fault}" for device in devices if device.fault)]
    if len(visible) < len(found.gpus) and not mistake:
        remarks += (f"{name}={env[name]}" for name in visibility.restricting(found.vendor, env))
    working = [device for device in devices if not device.fault]
    return Supply(found.vendor, working, users.by_device(found), list(filter(None, remarks)))


def claimed(devices: Iterable[Device]) -> dict[str, str]:
    """Which job holds each device that is claimed, by its UUID."""
    holders = {}
    for device in devices:
        for name in _locks(device):
            with open(_open(name), "rb", buffering=0) as file:
                if not _lock(file.fileno(), fcntl.LOCK_SH):
                    holders[device.uuid] = file.read(1024).decode(errors="replace") or "a job"
                    break
    return holders


def take(free: Sequence[Device], count: int, holder: str, vendor: str | None) -> Claim | None:
    """Claim `count` of the free devices. If there are too few, claim none and return None."""
    taken: list[Device] = []
    descriptors: list[int] = []
    with contextlib.ExitStack() as unless_complete:
        for device in free:
            if len(taken) < count and (held := _take_one(device, holder)):
                taken.append(device)
                descriptors += held
                for descriptor in held:
                    unless_complete.callback(os.close, descriptor)
        if len(taken) < count:
            return None
        unless_complete.pop_all()
    env = {**visibility.naming(vendor, taken), **(_BUS_ORDER if vendor == "nvidia" else {})} if taken else {}
    return Claim([device.number for device in taken], descriptors, env)


def name_of(spec: Spec) -> str:
    return f"job {spec['id']} of {spec['owner']}"


def job_of(holder: str) -> str:
    """The id in what `name_of` gave."""
    return holder.partition(" ")[2].partition(" ")[0]


def release(descriptors: Sequence[int]) -> None:
    """Free a claim now, for every process that shares it."""
    for descriptor in descriptors:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _take_one(device: Device, holder: str) -> list[int] | None:
    descriptors = []
    with contextlib.ExitStack() as unless_complete:
        for name, mode in _locks(device).items():
            descriptors.append(descriptor := _open(name))
            unless_complete.callback(os.close, descriptor)
            if not _lock(descriptor, mode):
                return None
            with contextlib.suppress(OSError):  # on a full disk the lock still holds; its holder shows as "a job"
                os.ftruncate(descriptor, 0)
                os.write(descriptor, holder.encode(errors="replace"))
        unless_complete.pop_all()
    return descriptors


def _locks(device: Device) -> dict[str, int]:
    """Return the names of a device's lock files, and the lock mode for each.

    One name has only the UUID, because a cgroup renumbers GPUs. The other is the name that earlier versions of Spin
    lock, and they lock only whole cards.
    """
    own, card = ("".join(filter(str.isalnum, uuid)) for uuid in (device.uuid, device.card or device.uuid))
    numbered = {f"gpu-{device.number}-{card}": fcntl.LOCK_SH if device.card else fcntl.LOCK_EX}
    return {f"gpu-{own}": fcntl.LOCK_EX, **numbered}


def _open(name: str) -> int:
    return os.open(os.path.join(runtime_dir(), name), os.O_RDWR | os.O_CREAT, 0o600)


def _lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
