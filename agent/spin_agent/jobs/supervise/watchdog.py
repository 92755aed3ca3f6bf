"""Cleaning up after a supervisor that dies: ending the job's processes, then starting another or closing the record.

The watchdog is the supervisor's parent, a sleeping `sh` that adopts its orphans. It also keeps the job's output pipe
open, so that a worker can still print and save when it gets TERM. If the watchdog is gone too, as after a reboot, the
agent does its work when it first sees the job.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import threading
import time
from typing import Callable, Iterator, NamedTuple

from spin_agent.jobs import membership
from spin_agent.jobs.folder import JobFolder, is_supervised
from spin_agent.jobs.output import log, rank_pipes
from spin_agent.jobs.run import workers
from spin_agent.jobs.supervise.rejoin import successor
from spin_agent.shared import records, verdict
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import State
from spin_agent.shared.paths import agent_command, runtime_dir
from spin_agent.shared.rpc import in_background
from spin_agent.sync import job_code
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes

CRASHED = "its supervisor failed"
_USUAL_GRACE = 30.0


class Custody(NamedTuple):
    """What a watchdog has, and an agent has not."""

    logger: threading.Thread  # stores the rest of the output
    handover: int


def fork_under_watchdog(folder: str, output: int, handover: int) -> Callable[[], object]:
    """Fork. The parent becomes the watchdog. The child returns a function that tells the watchdog to exit."""
    processes.adopt_orphans()
    reading, writing = os.pipe()
    if os.fork():
        os.dup2(reading, 0)
        os.set_inheritable(output, True)
        os.set_inheritable(handover, True)
        script = 'read -r _ || exec "$@"'  # the pipe closes without a line only if the supervisor dies
        command = agent_command("jobs.supervise.watchdog", folder, str(output), str(handover))
        os.execv("/bin/sh", ["sh", "-c", script, "spin-watchdog", *command])
    os.close(reading)
    processes.adopt_orphans()
    return lambda: os.write(writing, b"\n")


def main(path: str, output: str, handover: str) -> None:
    folder = JobFolder(path)
    logger = in_background(_store_last_output, folder, int(output))
    if state := folder.state():
        with contextlib.suppress(ChildProcessError):  # the agent was quicker, and that is the successor
            os.waitpid(state["supervisor"][1], 0)  # it may still be on its way out
    recover(folder, Custody(logger, int(handover)))


def _store_last_output(folder: JobFolder, output: int) -> None:
    writer, pipes = None, ""
    with contextlib.suppress(OSError, AgentError):
        state, spec, attempts = folder.state(), folder.spec(), folder.attempts()
        pipes = workers.folder_beside(state["socket"]) if state else ""
        if attempts and not spec["secrets"]:  # only the supervisor knew the secrets, so they cannot be masked now
            last = folder.attempt(attempts[-1])
            writer = log.LogWriter(last, spec["log_limit"], log.end(last))
    rank_pipes.read_on(output, pipes, writer)


def recover(folder: JobFolder, custody: Custody | None = None, on_exit: Callable[[], object] | None = None) -> None:
    """`on_exit` is called if a successor, started from here, exits with its watchdog."""
    found = folder.state()
    if found is None:
        return
    with _alone(found["marker"]):
        state = folder.state()
        if state is None or state["marker"] != found["marker"] or is_supervised(state):
            if custody:  # another process has the job, and these orphans are not in its sight
                processes.end("", time.monotonic, os.getpid())
            return
        kill_at = time.monotonic() + _grace(folder)
        processes.end(state["marker"], lambda: kill_at, os.getpid() if custody else None)
        if custody:
            custody.logger.join(5)
        remove_sockets(state["socket"])
        if state["over"]:
            return
        crash = next((trouble for trouble in state["troubles"] if trouble.startswith(CRASHED)), None)
        why, own = crash or _why_gone(state), membership.read(folder.path)
        if own and not crash and (custody or not own["in_allocation"]):
            _note_loss(state, why)
            folder.try_to_save(state)
            with contextlib.suppress(OSError, RuntimeError):  # no process can be started, so the record is closed
                successor.start(folder, custody.handover if custody else None, on_exit)
            if (now := folder.state()) is None or now["marker"] != state["marker"]:
                return
        close_record(folder, state, why)


def close_record(folder: JobFolder, state: State, why: str) -> None:
    _note_loss(state, why)
    with contextlib.suppress(OSError, AgentError):  # then it stays until `clean`, which costs only space
        job_code.leave(Workspace(state["workspace"]), folder.spec(), state["node"])
    state["over"], state["ended"] = True, time.time()
    state["waiting_for"] = state["lacks"] = None
    folder.try_to_save(state)


def _note_loss(state: State, why: str) -> None:
    if state["outcome"] is None and state["node"] in state["plan"]["ranks"]:
        state["outcome"], state["outcome_time"] = verdict.lost(why), time.time()


def _why_gone(state: State) -> str:
    boot = state["supervisor"][0]
    if not boot:
        return "it lost its record of the job"
    return "its supervisor was killed" if boot == processes.boot_id() else "the node restarted"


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
