"""What a queued job needs to go on under another agent: queued.json in its folder, until its turn has come.

It holds no secret.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Iterator, NamedTuple, TypedDict

from spin_agent.jobs import membership
from spin_agent.jobs.folder import JobFolder, all_folders, is_supervised
from spin_agent.jobs.supervise import control
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, NodeParams, State
from spin_agent.shared.operations.start import Submission
from spin_agent.shared.paths import NodePaths
from spin_agent.system import processes


class QueueRecord(TypedDict):
    params: NodeParams
    contacts: dict[str, Contact]
    port: int | None  # at which the other members call this node
    place: int  # in the queue


class Orphan(NamedTuple):
    """A queued job whose agent has died."""

    submission: Submission
    record: QueueRecord
    state: State


def write(folder: JobFolder, submission: Submission, own_contact: Contact | None, place: int) -> None:
    params, port = membership.without_secrets(submission["params"]), own_contact["port"] if own_contact else None
    records.write_record(
        _path(folder), QueueRecord(params=params, contacts=submission["contacts"], port=port, place=place)
    )


def remove(folder: JobFolder) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_path(folder))


@contextlib.contextmanager
def adopting(node_paths: NodePaths) -> Iterator[None]:
    """Agents of two versions must not both take over what a dead one has left."""
    with open(f"{node_paths.socket('adoption')}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def may_adopt(node_paths: NodePaths, boot: str) -> bool:
    """Once a Slurm allocation has ended, its agent runs on the login node."""
    return not control.is_in_allocation(node_paths) or boot == processes.boot_id()


def orphans(node_paths: NodePaths) -> list[Orphan]:
    """In the order of the queue."""
    found = []
    for folder in all_folders(node_paths, trials=False):
        with contextlib.suppress(OSError, AgentError):  # every listing names an unreadable record
            record: QueueRecord | None = records.read_record(_path(folder))
            state = folder.state() if record else None
            if record and state and state["queued"] and not (state["over"] or is_supervised(state)):
                submission = Submission(
                    spec=folder.spec(),
                    params=record["params"],
                    shared_folders=record["params"]["shared_folders"],
                    contacts=record["contacts"],
                    assumed=None,
                    push=None,
                )
                found += [Orphan(submission, record, state)] if may_adopt(node_paths, state["supervisor"][0]) else []
    return sorted(found, key=lambda orphan: (orphan.record["place"], orphan.submission["spec"]["submitted"]))


def _path(folder: JobFolder) -> str:
    return f"{folder.path}/queued.json"
