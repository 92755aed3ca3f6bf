"""The agent's hold on supervisors: starting one, and asking it things through its private socket."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import threading
import time
from typing import Any, Iterator, Mapping

from spin_agent.jobs import lifelines, membership
from spin_agent.jobs.folder import JobFolder, is_supervised, is_unstored
from spin_agent.jobs.run import setup
from spin_agent.jobs.supervise import watchdog
from spin_agent.jobs.supervise.claims import Claim
from spin_agent.jobs.supervise.forkserver import ForkServer
from spin_agent.jobs.troubles import explain
from spin_agent.jobs.warm import service as warm
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import HaltReason, NodeParams, Spec, State, may_rejoin, own_folder
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Channel, in_background, listen_privately
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes

_WATCHDOGS_HEAD_START, _WATCHDOGS_LIMIT = 0.7, 10.0

_forkserver = ForkServer()
_recoveries: dict[str, threading.Thread] = {}
_lock = threading.Lock()


def prepare(node_paths: NodePaths, spec: Spec, params: NodeParams, claim: Claim | None) -> None:
    """Leave a supervisor waiting for `start`, and hand the claim over to it."""
    path, record = node_paths.socket(spec["id"]), JobFolder.of(node_paths, spec["id"])
    if spec["warm"] is not None:
        warm.open_pool(node_paths)
    on_exit = functools.partial(_bring_back, record) if may_rejoin(spec) else None
    params = {**params, "devices": claim.devices if claim else None, "gpu_env": claim.env if claim else {}}
    try:
        with lifelines.lifeline(spec["id"], on_exit) as lifeline, listen_privately(path) as listener:
            descriptors = [listener.fileno(), lifeline, *(claim.descriptors if claim else [])]
            _forkserver.fork([record.path, path], descriptors, params["pem"])
    finally:
        if claim:
            claim.close()
    try:
        workspace = Workspace(node_paths.resolve(spec["workdir"]))
        with activating(workspace, spec) as folder:
            ask(
                path,
                "prepare",
                spec=spec,
                params=params,
                workspace=workspace.root,
                cwd=folder,
                in_allocation=is_in_allocation(node_paths),
                warnings=start_at_boot(node_paths, spec, params["base_env"] or {}),
            )
    except Exception:
        abandon(node_paths, spec["id"])
        raise


def is_in_allocation(node_paths: NodePaths) -> bool:
    """A Slurm allocation does not outlast a reboot, and after its end the agent runs on the login node."""
    return node_paths.top != node_paths.state


def start_at_boot(node_paths: NodePaths, spec: Spec, env: Mapping[str, str]) -> list[str]:
    """Arrange it, if the job asks for it and can use it. Return warnings."""
    if not (spec["start_at_boot"] and may_rejoin(spec)) or is_in_allocation(node_paths):
        return []
    from spin_agent.jobs import boot  # here, since an agent compiles what it imports

    try:
        boot.install(node_paths, env)
    except (OSError, AgentError) as error:
        return [f"after a reboot it rejoins only when spinctl reaches it, despite `start_at_boot`: {explain(error)}"]
    return []


@contextlib.contextmanager
def activating(workspace: Workspace, spec: Spec) -> Iterator[str]:
    """Yield the job's folder. If `activate` fails there, either isolation hides what it needs, or `setup` is due."""
    folder = workspace.folder_of(own_folder(spec))
    try:
        yield folder
    except AgentError as refusal:
        if refusal.code != "activate":
            raise
        for path in re.findall(r"[\w./-]+", spec["activate"] or ""):
            if os.path.exists(f"{workspace.root}/{path}") and not os.path.exists(f"{folder}/{path}"):
                advice = f"This job is isolated, and does not see {path}. List its folder under `shared:`."
                raise AgentError(refusal.cause, advice, refusal.code) from None
        setup.forget(workspace)
        raise


def abandon(node_paths: NodePaths, job: str) -> None:
    with contextlib.suppress(AgentError):
        ask(node_paths.socket(job), "abandon")


def ask(path: str, op: str, timeout: float | None = None, **args: Any) -> dict[str, Any]:
    try:
        with contextlib.closing(Channel.to_path(path, timeout)) as channel:
            return channel.call(op, **args).header
    except OSError as error:
        raise AgentError(f"the job's supervisor does not answer ({error})", "See agent.log on the node.") from None


def stop(job: str, state: State, reason: HaltReason, grace: float | None, lost: list[str]) -> None:
    if state["over"]:
        return
    try:
        if state["queued"]:
            ask(state["socket"], "dequeue", timeout=10, job=job, grace=grace)
        else:
            ask(state["socket"], "stop", timeout=10, reason=reason, grace=grace, lost=lost)
    except AgentError:
        time.sleep(0.5)  # one that has just finished removes its socket, and then exits
        if not is_supervised(state):
            return
        if state["queued"] or os.path.exists(state["socket"]):
            raise  # or the caller would wait for an end that nobody was asked for
        processes.send(state["supervisor"][1], signal.SIGKILL)  # /tmp was cleaned; its watchdog ends the job


def _recover_unless_kept(folder: JobFolder) -> None:
    """A watchdog does it better, since it has the rest of the output and the secrets. So it gets time to start."""
    state = folder.state()
    if state and state["supervisor"][0] == processes.boot_id() and not state["queued"]:
        if exited := lifelines.exit_of(os.path.basename(folder.path)):  # then its watchdog is alive
            deadline = time.monotonic() + _WATCHDOGS_LIMIT
            while _is_same(folder.state(), state) and time.monotonic() < deadline and not exited.wait(0.05):
                pass
        else:
            time.sleep(_WATCHDOGS_HEAD_START)
    watchdog.recover(folder, on_exit=functools.partial(_bring_back, folder))


def _is_same(now: State | None, then: State) -> bool:
    return now is not None and not now["over"] and now["marker"] == then["marker"]


def _bring_back(folder: JobFolder) -> None:
    """For a supervisor whose watchdog was killed with it."""
    if membership.exists(folder.path):
        current_state(folder, timeout=0)


def current_state(folder: JobFolder, timeout: float = 1.0) -> State | None:
    """The state, after waiting a little for a job whose supervisor has died to get another, or to be closed."""
    state = folder.state()
    if state and state["over"] and is_unstored(state) and folder.try_to_save(state):
        return folder.state()
    if state is None or state["over"] or is_supervised(state):
        return state
    with _lock:
        if folder.path not in _recoveries or not _recoveries[folder.path].is_alive():
            _recoveries[folder.path] = in_background(_recover_unless_kept, folder)
        recovery = _recoveries[folder.path]
    recovery.join(timeout)  # orphans that use their grace keep the job "running" until they are gone
    state = folder.state()
    if state and not state["over"] and not is_supervised(state):
        state["lacks"], state["waiting_for"] = "supervisor", None
    return state
