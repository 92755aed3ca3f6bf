"""The agent's pool of parents. It is made, and its code loaded, only when the first warm job comes."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from spin_agent.shared.operations import warm
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers

if TYPE_CHECKING:
    from spin_agent.jobs.warm.pool import Pool

_lock = threading.Lock()
_pools: list[Pool] = []  # at most one


def handlers() -> Handlers:
    return warm.warm_parents.served_by(_describe)


def open_pool(node_paths: NodePaths) -> None:
    from spin_agent.jobs.warm.pool import Pool

    with _lock:
        if not _pools:
            _pools.append(Pool(node_paths))


def has_parents() -> bool:
    return bool(_describe()["parents"])


def end_parents() -> None:
    for pool in _pools:
        pool.end_parents()


def close() -> None:
    for pool in _pools:
        pool.close()


def _describe() -> warm.WarmParents:
    return {"parents": [parent for pool in _pools for parent in pool.describe()]}
