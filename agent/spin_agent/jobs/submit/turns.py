"""Taking turns on a node without GPUs. A turn is claimed and queued for just as a GPU is.

A job that allows N at a time may have any of the node's first N turns. Each running job that takes none fills one too.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from typing import Container

from spin_agent.jobs import backup
from spin_agent.jobs.folder import JobFolder, is_supervised
from spin_agent.jobs.supervise.claims import Supply
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths
from spin_agent.system.gpus import Device


def supply(node_paths: NodePaths, count: int, queued: Container[str]) -> Supply:
    names = [_name(node_paths, number) for number in range(count)]
    return Supply(None, [Device(0, name, name) for name in names], users(node_paths, queued), [])


def is_turn(device: str) -> bool:
    return device.startswith("turn")


def users(node_paths: NodePaths, queued: Container[str]) -> dict[str, str]:
    """The turns that are filled by jobs with no claim on one. `queued` need not be looked at."""
    running = [job for job in backup.job_ids(node_paths.jobs) if job not in queued]
    others = [job for job in running if os.path.exists(node_paths.socket(job)) and _takes_no_turn(node_paths, job)]
    return {_name(node_paths, number): f"job {job}" for number, job in enumerate(others)}


def _takes_no_turn(node_paths: NodePaths, job: str) -> bool:
    with contextlib.suppress(OSError, AgentError):
        folder = JobFolder.of(node_paths, job)
        spec, state = folder.spec(), folder.state()
        is_rank = state is not None and node_paths.node in state["plan"]["ranks"] and is_supervised(state)
        return is_rank and bool(spec["gpus"] or not spec["per_node"])
    return False


@functools.lru_cache(maxsize=None)
def _name(node_paths: NodePaths, number: int) -> str:
    """Several nodes may be one machine, with one folder of claims."""
    return f"turn{hashlib.sha256(os.fsencode(node_paths.folder)).hexdigest()[:12]}n{number}"
