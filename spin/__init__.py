"""Spin turns any machines you can SSH into into one PyTorch training cluster.

with spin.SyncSet.load("myset") as nodes:
    job = nodes.run(["torchrun", "train.py"], nodes="all", push=True)
    print(job.wait().state)
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from spin.core.version import VERSION
from spin.errors import Conflict, SpinError, StartError, StillRunning, Unreachable, UsageError
from spin.reporter import Reporter

if TYPE_CHECKING:
    from spin.config import SetConfig
    from spin.doctor.findings import DoctorResult
    from spin.jobs.breakpoints import Breakpoint, Debugger
    from spin.jobs.catalog import JobList
    from spin.jobs.clean import CleanResult
    from spin.jobs.info import JobInfo
    from spin.jobs.job import Job, Stacks
    from spin.jobs.logs import LogLine
    from spin.jobs.ranks import Ranks
    from spin.jobs.sweeps.sweep import Sweep
    from spin.jobs.sweeps.trials import Trial
    from spin.jobs.terminal import Terminal
    from spin.monitor.metrics import JobMetrics
    from spin.monitor.overview import Overview
    from spin.monitor.plot import Plot
    from spin.monitor.results import Results
    from spin.nodes.execute import ExecResult
    from spin.nodes.forward import Forwarding
    from spin.nodes.status import Status
    from spin.provision import ProvisionResult
    from spin.sync.listing import Listing
    from spin.sync.pull import PullResult
    from spin.sync.results import PushResult
    from spin.sync.scaffold import init
    from spin.syncset import SyncSet

    Checkup = DoctorResult
    Obtained = ProvisionResult

__version__ = VERSION
__all__ = [
    "Breakpoint",
    "Checkup",
    "CleanResult",
    "Conflict",
    "Debugger",
    "DoctorResult",
    "ExecResult",
    "Forwarding",
    "Job",
    "JobInfo",
    "JobList",
    "JobMetrics",
    "Listing",
    "LogLine",
    "Obtained",
    "Overview",
    "Plot",
    "ProvisionResult",
    "PullResult",
    "PushResult",
    "Ranks",
    "Reporter",
    "Results",
    "SetConfig",
    "SpinError",
    "Stacks",
    "StartError",
    "Status",
    "StillRunning",
    "Sweep",
    "SyncSet",
    "Terminal",
    "Trial",
    "Unreachable",
    "UsageError",
    "init",
]
_LAZY = {
    "Breakpoint": "jobs.breakpoints",
    "CleanResult": "jobs.clean",
    "Debugger": "jobs.breakpoints",
    "DoctorResult": "doctor.findings",
    "ExecResult": "nodes.execute",
    "Forwarding": "nodes.forward",
    "Job": "jobs.job",
    "JobInfo": "jobs.info",
    "JobList": "jobs.catalog",
    "JobMetrics": "monitor.metrics",
    "Listing": "sync.listing",
    "LogLine": "jobs.logs",
    "Overview": "monitor.overview",
    "Plot": "monitor.plot",
    "ProvisionResult": "provision",
    "PullResult": "sync.pull",
    "PushResult": "sync.results",
    "Ranks": "jobs.ranks",
    "Results": "monitor.results",
    "SetConfig": "config",
    "Stacks": "jobs.job",
    "Status": "nodes.status",
    "Sweep": "jobs.sweeps.sweep",
    "SyncSet": "syncset",
    "Terminal": "jobs.terminal",
    "Trial": "jobs.sweeps.trials",
    "init": "sync.scaffold",
}
_RENAMED = {"Checkup": "DoctorResult", "Obtained": "ProvisionResult"}  # the old names keep working


def __getattr__(name: str) -> object:
    name = _RENAMED.get(name, name)
    if name not in _LAZY:
        raise AttributeError(f"module 'spin' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spin.{_LAZY[name]}"), name)
