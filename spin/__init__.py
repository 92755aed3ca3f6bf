"""Spin turns any machines you can SSH into into one PyTorch training cluster.

with spin.SyncSet.load("myset") as nodes:
    job = nodes.run(["torchrun", "train.py"], nodes="all", push=True)
    print(job.wait().state)
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from spin.errors import Conflict, SpinError, StartError, Unreachable, UsageError
from spin.reporter import Reporter

if TYPE_CHECKING:
    from spin.jobs.info import JobInfo
    from spin.jobs.job import Job
    from spin.scaffold import init
    from spin.syncset import SyncSet

__version__ = "0.1.0"
__all__ = [
    "Conflict",
    "Job",
    "JobInfo",
    "Reporter",
    "SpinError",
    "StartError",
    "SyncSet",
    "Unreachable",
    "UsageError",
    "init",
]
_LAZY = {"SyncSet": "syncset", "Job": "jobs.job", "JobInfo": "jobs.info", "init": "scaffold"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'spin' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spin.{_LAZY[name]}"), name)
