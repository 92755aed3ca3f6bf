"""Starting a supervisor in the place of a dead one. The caller has ended the job's processes, and holds a lock."""

from __future__ import annotations

import contextlib
import os
import subprocess
from typing import Callable

from spin_agent.jobs import lifelines
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.supervise.rejoin.handover import Handover
from spin_agent.shared.paths import agent_command
from spin_agent.shared.rpc import in_background


def start(folder: JobFolder, handover: int | None, on_exit: Callable[[], object] | None) -> None:
    """Return once the record names the new supervisor, or that has died. Only a watchdog has a `handover`."""
    if handover is not None:
        _spawn(folder, handover)
        return
    job = os.path.basename(folder.path)
    with lifelines.lifeline(job, on_exit) as lifeline, contextlib.closing(Handover()) as fresh:
        fresh.put({}, [lifeline])
        _spawn(folder, fresh.reading.fileno())


def _spawn(folder: JobFolder, handover: int) -> None:
    reading, writing = os.pipe()  # the successor closes its end when it is in the record
    with open(reading, "rb") as recorded:
        with open(writing, "wb"):
            argv = agent_command("jobs.supervise.supervisor", folder.path, str(handover), str(writing))
            child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, cwd="/", pass_fds=(handover, writing), start_new_session=True
            )
        in_background(child.wait)
        recorded.read()
