"""What Spin's processes on the nodes use."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from spin.transport.bootstrap import FIRST_STAGE

from .rows import MB
from .sampling import check


def agents(lab):
    pids = [process.pid for process in lab.cluster.processes() if _is_agent(process)]
    return _one_a_node(lab, pids, "agents")


def supervisors(lab):
    return _one_a_node(lab, [process.pid for process in lab.supervisors()], "supervisors")


def resident_megabytes(pids):
    """Of the largest, now."""
    return max(_status_megabytes(pid, "VmRSS") for pid in pids)


def peak_resident_megabytes(pids):
    """Of the largest, since it started."""
    return max(_status_megabytes(pid, "VmHWM") for pid in pids)


def cpu_seconds(pid):
    """With all its threads, and the children that it has waited for."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def _is_agent(process):
    # A bridge has the same command line, since the agent is forked from one.
    with contextlib.suppress(OSError):
        return FIRST_STAGE[-1] in process.cmdline and os.readlink(f"/proc/{process.pid}/fd/2").endswith("/agent.log")
    return False


def _one_a_node(lab, pids, what):
    check(len(pids) == len(lab.nodes), f"found {len(pids)} {what} on {len(lab.nodes)} nodes")
    return pids


def _status_megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / MB
