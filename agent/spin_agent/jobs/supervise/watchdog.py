"""Cleaning up after a supervisor that dies: ending the job's processes, and recording that the job is over.

The watchdog is the supervisor's parent, a sleeping `sh` that adopts its orphans. It also keeps the job's output pipe
open, so that a worker can still print and save when it gets TERM. If the watchdog is gone too, as after a reboot, the
agent records the end when it first sees the job.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import threading
import time
from typing import Callable, Iterator

from spin_agent.jobs.folder import JobFolder, is_supervised
from spin_agent.jobs.output import log
from spin_agent.jobs.run import workers
from spin_agent.shared import records, verdict
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import State
from spin_agent.shared.paths import agent_command, runtime_dir
from spin_agent.shared.rpc import in_background
from spin_agent.system import processes

CRASHED = "its supervisor failed"
_USUAL_GRACE = 30.0


def fork_under_watchdog(folder: str, output: int) -> Callable[[], object]:
    """Fork. The parent becomes the watchdog. The child returns a function that tells the watchdog to exit."""
    processes.adopt_orphans()
    reading, writing = os.pipe()
    if os.fork():
        os.dup2(reading, 0)
        os.set_inheritable(output, True)
        script = 'read -r _ || exec "$@"'  # the pipe closes without a line only if the supervisor dies
        os.execv(
            "/bin/sh",
            ["sh", "-c", script, "spin-watchdog", *agent_command("jobs.supervise.watchdog", folder, str(output))],
        )
    os.close(reading)
    processes.adopt_orphans()
    return lambda: os.write(writing, b"\n")


def main(path: str, output: str) -> None:
    folder = JobFolder(path)
    recover(folder, os.getpid(), in_background(_store_last_output, folder, int(output)))


def _store_last_output(folder: JobFolder, output: int) -> None:
    writer = None
    with contextlib.suppress(OSError, AgentError):
        spec, attempts = folder.spec(), folder.attempts()
        if attempts and not spec["secrets"]:  # only the supervisor knew the secrets, so they cannot be masked now
            last = folder.attempt(attempts[-1])
            writer = log.LogWriter(last, spec["log_limit"], log.end(last))
    while data := os.read(output, 1 << 20):
        if writer:
            writer.write(data)


def recover(folder: JobFolder, ancestor: int | None = None, logger: threading.Thread | None = None) -> None:
    state = folder.state()
    if state is None:
        return
    with _alone(state["marker"]):
        state = folder.state()
        if state and (ancestor or not is_supervised(state)):
            kill_at = time.monotonic() + _grace(folder)
            processes.end(state["marker"], lambda: kill_at, ancestor)
            if logger:
                logger.join(5)
            if not state["over"]:
                rebooted = state["supervisor"][0] != processes.boot_id()
                crash = next((trouble for trouble in state["troubles"] if trouble.startswith(CRASHED)), None)
                close_record(
                    folder, state, crash or ("the node restarted" if rebooted else "its supervisor was killed")
                )
            remove_sockets(state["socket"])


def remove_sockets(path: str) -> None:
    for leftover in (path, f"{path}.stacks"):
        with contextlib.suppress(OSError):  # gone already, or on a disk that has become read-only
            os.unlink(leftover)
    shutil.rmtree(workers.folder_beside(path), ignore_errors=True)


@contextlib.contextmanager
def _alone(marker: str) -> Iterator[None]:
    """Lock, so that the watchdog and the agent do not both send TERM. If that fails, go on: the job must still end."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AgentError):
            path = os.path.join(runtime_dir(), f"recover-{marker}")
            fcntl.flock(stack.enter_context(open(path, "w")), fcntl.LOCK_EX)
            stack.callback(records.remove, path)
        yield


def _grace(folder: JobFolder) -> float:
    try:
        return folder.spec()["grace"]
    except (OSError, AgentError):
        return _USUAL_GRACE


def close_record(folder: JobFolder, state: State, why: str) -> None:
    if state["outcome"] is None and state["node"] in state["plan"]["ranks"]:
        state["outcome"] = verdict.lost(why)
        state["outcome_time"] = time.time()
    state["over"], state["ended"] = True, time.time()
    folder.try_to_save(state)
