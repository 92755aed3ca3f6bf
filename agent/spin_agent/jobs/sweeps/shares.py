"""How a node's devices are shared among the sweeps that wait for them: first come, first served. A pure function."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Sequence


class Want(NamedTuple):
    sweep: str | None  # None: a job that is in this node's own queue
    devices: Sequence[str]  # those that it could use
    each: int  # for one run
    runs: int  # that it could use them for


def capacities(wants: Sequence[Want], held: Mapping[str, str], blocked: Collection[str]) -> dict[str, int]:
    """How many runs each sweep may have here, counting those that it has.

    `held` says which sweep's trial has each device, and `blocked` are those that anything else uses. An earlier want
    reserves devices that a later sweep holds, so that the later one does not fill them again.
    """
    found, taken = {}, set(blocked)
    for sweep, devices, each, runs in wants:
        usable = [device for device in devices if device not in taken]
        own = [device for device in usable if device in held and held[device] == sweep]
        free = [device for device in usable if device not in held]
        others = [device for device in usable if held.get(device, sweep) != sweep]
        taken.update([*own, *free, *others][: each * runs])
        if sweep:
            found[sweep] = min(runs, (len(own) + len(free)) // each)
    return found
