"""Finding and ending the processes that belong to a cluster."""

import contextlib
import os
import signal
from typing import NamedTuple

import psutil

from .waiting import wait_until


class Process(NamedTuple):
    pid: int  # as this machine sees it, not as a node does
    cmdline: list[str]
    environ: dict[str, str]


def describe(pids):
    """Those of the processes that are alive and ours to look at."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(Process(pid, process.cmdline(), process.environ()))
    return found


def recent_pids():
    """Those that began after this process did, as all of a cluster's have. psutil remembers when each began."""
    began, pids = psutil.Process().create_time(), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.create_time() >= began:
                pids.append(process.pid)
    return pids


def with_descendants(pids):
    children = {}
    for pid in recent_pids():
        with contextlib.suppress(psutil.Error):
            children.setdefault(psutil.Process(pid).ppid(), []).append(pid)
    family = list(pids)
    for pid in family:
        family += children.pop(pid, [])
    return sorted(set(family))


def in_network_namespaces(paths):
    wanted = {f"net:[{os.stat(path).st_ino}]" for path in paths if os.path.exists(path)}
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") in wanted:
                pids.append(pid)
    return pids


def kill_all(find_pids):
    """Kill what `find_pids` finds until it finds nothing: a process may fork between the look and the kill."""

    def none_left():
        pids = find_pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    wait_until(none_left, "killed processes to end")
