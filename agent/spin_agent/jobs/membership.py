"""What a member needs to come back to a job. It is on disk until the job is over there, and holds no `secrets:`.

membership.json   the set's key, and where the members are
stop.json         a request to stop, which a supervisor that comes back must still obey
on_end.json       there once on_end has begun here, so that a supervisor that comes back does not run it again
"""

from __future__ import annotations

import contextlib
import os
from typing import Tuple, TypedDict

from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, HaltReason, NodeParams

Stop = Tuple[HaltReason, "float | None"]


class Membership(TypedDict):
    params: NodeParams
    contacts: dict[str, Contact]
    master_addresses: dict[str, str]
    in_allocation: bool  # of Slurm; an agent that reads the record later may be on the login node
    has_moved: bool  # whether some members may know it by another contact
    lost_record: bool  # whether it joined a running job, with no memory of it


def new(
    params: NodeParams,
    contacts: dict[str, Contact],
    master_addresses: dict[str, str],
    in_allocation: bool,
    lost_record: bool = False,
) -> Membership:
    return Membership(
        params=params,
        contacts=contacts,
        master_addresses=master_addresses,
        in_allocation=in_allocation,
        has_moved=False,
        lost_record=lost_record,
    )


def write(folder: str, membership: Membership) -> None:
    records.write_record(f"{folder}/membership.json", {**membership, "params": without_secrets(membership["params"])})


def without_secrets(params: NodeParams) -> NodeParams:
    """Those of the parameters that may be stored."""
    return {
        **params,
        "secrets": {},
        "base_env": None,
        "login": None,
        "devices": None,
        "gpu_env": {},
    }


def read(folder: str) -> Membership | None:
    with contextlib.suppress(OSError, AgentError):
        membership: Membership | None = records.read_record(f"{folder}/membership.json")
        return membership
    return None


def exists(folder: str) -> bool:
    return os.path.exists(f"{folder}/membership.json")


def note_stop(folder: str, reason: HaltReason, grace: float | None) -> None:
    if exists(folder):
        with contextlib.suppress(OSError):  # a supervisor that is alive hears of it anyway
            records.write_record(f"{folder}/stop.json", {"reason": reason, "grace": grace})


def noted_stop(folder: str) -> Stop | None:
    record = records.read_record(f"{folder}/stop.json")
    return (record["reason"], record["grace"]) if record else None


def note_on_end(folder: str) -> None:
    with contextlib.suppress(OSError):  # with a full disk, running it twice is better than never
        records.write_record(f"{folder}/on_end.json", {})


def began_on_end(folder: str) -> bool:
    return os.path.exists(f"{folder}/on_end.json")


def remove(folder: str) -> None:
    for name in ("membership", "stop", "on_end"):
        with contextlib.suppress(OSError):
            os.unlink(f"{folder}/{name}.json")
