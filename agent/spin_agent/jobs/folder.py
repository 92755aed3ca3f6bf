"""A job's folder on a node.

spec.json       what was asked for
state.json      what this node knows; there from the moment that the job starts
attempt-<n>/    the output of each attempt in which this node held a rank
queued.json     what another agent needs to take the job over, while that is queued
membership.json what this node needs to come back to the job, while that runs
reserve         disk space kept for the state, in case the job fills the disk
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from typing import Any, Iterator

from spin_agent.jobs import backup, membership
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import AttemptPlan, Spec, State, sweep_of, upgraded_spec, upgraded_state
from spin_agent.shared.operations.jobs import RunningJob
from spin_agent.shared.paths import NodePaths
from spin_agent.system import processes

_RESERVE = 256 << 10
_DELETED = "its folder in the state folder was deleted, and with it the output up to then."
_UNSTORED = "its record could not be stored"


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._spec: Spec | None = None  # if this process made the folder

    @classmethod
    def of(cls, node_paths: NodePaths, job: str) -> JobFolder:
        if not job.isalnum():
            raise AgentError(f"{job!r} is not a job id")
        return cls(os.path.join(node_paths.jobs, job))

    def create(self, spec: Spec) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        records.write_atomically(f"{self.path}/reserve", os.urandom(_RESERVE), durable=False)
        records.write_record(f"{self.path}/spec.json", spec)
        self._spec = spec

    def spec(self) -> Spec:
        spec: Spec | None = self._read("spec")
        if spec is None and (kept := backup.read(self.path)):
            spec = kept["spec"]
        if spec is None:
            raise AgentError("the job's record is gone", code="unknown-job")
        return upgraded_spec(spec)

    def state(self) -> State | None:
        state: State | None = self._read("state")
        if state:
            state = upgraded_state(state)
            if state["over"]:
                return state
        kept = backup.read(self.path)
        if not kept or (state and (not kept["problem"] or _progress(state) > _progress(kept["state"]))):
            return state
        if kept["problem"]:
            kept["state"]["troubles"].append(
                f"{_UNSTORED}: {kept['problem']}. Until that is mended, a reboot may lose it."
            )
        return upgraded_state(kept["state"])

    def save(self, state: State) -> None:
        if not os.path.exists(f"{self.path}/spec.json"):
            self.create(self._spec or self.spec())
            state["troubles"] = [*(one for one in state["troubles"] if one != _DELETED), _DELETED]
        reserve, stored = f"{self.path}/reserve", {**state, "troubles": _lasting(state["troubles"])}
        if state["over"]:
            records.remove(reserve)
            membership.remove(self.path)
        try:
            records.write_record(f"{self.path}/state.json", stored)
        except OSError as error:
            if state["over"] or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            os.truncate(reserve, os.stat(reserve).st_size * 3 // 4)
            records.write_record(f"{self.path}/state.json", stored)
        if state["over"]:
            self.forget()
        else:
            self._back_up(state, None)

    def try_to_save(self, state: State) -> bool:
        """If it cannot be stored, whoever asks still gets this state, and is told why it may not last."""
        try:
            self.save(state)
        except (OSError, AgentError) as error:
            reason = error.strerror if isinstance(error, OSError) else None
            self._back_up(state, f"{reason or error}: {self.path}")  # not the temporary file, whose name changes
            return False
        return True

    def forget(self) -> None:
        """Remove what is kept of the job outside its folder."""
        backup.remove(self.path)

    def _back_up(self, state: State, problem: str | None) -> None:
        spec = self._spec
        with contextlib.suppress(OSError, AgentError):
            spec = spec or self.spec()
        lasting: State = {**state, "troubles": _lasting(state["troubles"])}
        had_folder = os.path.isdir(self.path)
        backup.write(self.path, {"spec": spec, "state": lasting, "problem": problem, "had_folder": had_folder})

    def _read(self, name: str) -> Any:
        try:
            return records.read_record(f"{self.path}/{name}.json")
        except OSError:
            if backup.read(self.path) is None:
                raise
            return None

    def attempt(self, number: int) -> str:
        return f"{self.path}/attempt-{number}"

    def attempts(self) -> list[int]:
        return sorted(int(name[8:]) for name in _names_in(self.path) if name.startswith("attempt-"))


def is_unstored(state: State) -> bool:
    return _lasting(state["troubles"]) != state["troubles"]


def _lasting(troubles: list[str]) -> list[str]:
    """Leave out the trouble that the state could not be stored, which each reading of a backup adds anew."""
    return [trouble for trouble in troubles if not trouble.startswith(_UNSTORED)]


def _progress(state: State) -> tuple[bool, bool, int, bool]:
    return state["over"], not state["queued"], state["plan"]["attempt"], state["outcome"] is not None


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def first_plan(spec: Spec) -> AttemptPlan:
    members, size = spec["members"], spec["size"]
    return AttemptPlan(
        attempt=0, ranks=members[:size], spares=members[size:], port=spec["master_port"], delay=0, after=None
    )


def first_state(spec: Spec, node: str, workspace: str, marker: str, socket: str) -> State:
    """The state of a job that this process has just taken on."""
    return State(
        node=node,
        plan=first_plan(spec),
        queued=False,
        waited=0.0,
        over=False,
        outcome=None,
        outcome_time=None,
        verdict=None,
        lost=[],
        vote=None,
        started=time.time(),
        ended=None,
        log_sizes={},
        workspace=workspace,
        marker=marker,
        supervisor=this_process(),
        socket=socket,
        troubles=[],
        waiting_for=None,
        saves=None,
        memory=None,
        incarnation=0,
        lacks=None,
    )


def this_process() -> tuple[str, int, str | None]:
    return processes.boot_id(), os.getpid(), processes.birth(os.getpid())


def all_folders(node_paths: NodePaths, trials: bool = True) -> Iterator[JobFolder]:
    for name in {*_names_in(node_paths.jobs), *backup.job_ids(node_paths.jobs)}:
        if trials or not sweep_of(name):
            yield JobFolder(os.path.join(node_paths.jobs, name))


def is_supervised(state: State) -> bool:
    return is_alive(state["supervisor"])


def is_alive(process: tuple[str, int, str | None]) -> bool:
    boot, pid, birth = process
    return boot == processes.boot_id() and processes.birth(pid) == birth


def running_in(node_paths: NodePaths, workspace: str | None) -> list[RunningJob]:
    """Describe the jobs that are running or queued here, in one workspace or in any."""
    return [
        {"id": spec["id"], "name": spec["name"], "isolated": spec["isolate"], "queued": state["queued"]}
        for spec, state in _unfinished(node_paths, workspace)
        if is_supervised(state)
    ]


def queued_elsewhere(node_paths: NodePaths) -> list[Spec]:
    """The jobs that wait for this node's GPUs in another agent than this one."""
    return [
        spec
        for spec, state in _unfinished(node_paths, None)
        if state["queued"] and spec["gpus"] and node_paths.node in state["plan"]["ranks"]
        if state["supervisor"][1] != os.getpid() and is_supervised(state)
    ]


def running_nearby(node_paths: NodePaths, workspace: str) -> list[str]:
    """The jobs that are using a workspace, from this node or from one that shares its home."""
    neighbours = [
        node_paths._replace(node=name) for name in {node_paths.node, *_names_in(os.path.dirname(node_paths.folder))}
    ]
    return [
        spec["id"]
        for node in neighbours
        for spec, state in _unfinished(node, workspace, trials=node != node_paths)
        if spec["role"] != "setup" and not state["queued"] and (node != node_paths or is_supervised(state))
    ]


def _unfinished(node_paths: NodePaths, workspace: str | None, trials: bool = False) -> Iterator[tuple[Spec, State]]:
    """A sweep leaves thousands of folders. Without `trials`, those that run are found by their backups alone."""
    backed_up = set(backup.job_ids(node_paths.jobs))
    names = (name for name in _names_in(node_paths.jobs) if trials or not sweep_of(name))
    # Finished jobs have neither, so their records need not be read.
    for name in backed_up.union(name for name in names if os.path.exists(f"{node_paths.jobs}/{name}/reserve")):
        folder = JobFolder(f"{node_paths.jobs}/{name}")
        with contextlib.suppress(AgentError):
            state = folder.state()
            if state and not state["over"] and workspace in (None, state["workspace"]):
                yield folder.spec(), state
