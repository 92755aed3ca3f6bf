"""The agent's requests about jobs. Each may be repeated: the job's id makes it take effect once."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import Any, Iterator

from .. import network, processes
from ..bridge import listen_privately
from ..channel import Channel, Handlers, in_background
from ..peers import Contact
from ..places import agent_command
from ..protocol import Frame
from ..refusal import Refusal
from ..session import Session
from ..shell import LoginEnvironment
from ..sync.survey import remove_tree
from ..sync.workspace import Workspace
from . import isolation, keeper, log
from .folder import JobFolder, all_folders, is_supervised, running_in
from .model import Seat, Spec, State

_ABANDON_AFTER = 20.0  # time for a controller that lost its connection to come back and start what it prepared
_READ_LIMIT = 2 << 20

_lock = threading.Lock()
_preparing: dict[str, threading.Lock] = {}
_prepared_by: dict[str, Session] = {}
_recoveries: dict[str, threading.Thread] = {}


class JobService:
    def __init__(self, session: Session, login: LoginEnvironment) -> None:
        self._session = session
        self._places = session.places
        self._login = login

    def handlers(self) -> Handlers:
        return {
            "survey": self._survey,
            "prepare": self._prepare,
            "start": self._start,
            "abandon": self._abandon,
            "stop": self._stop,
            "stacks": self._stacks,
            "jobs": self._jobs,
            "running": lambda: {"jobs": running_in(self._places, None)},
            "await_job": self._await_job,
            "seek_log": self._seek_log,
            "read_log": self._read_log,
            "count_outputs": self._count_outputs,
            "remove_job": self._remove_job,
        }

    def _survey(self, workdir: str, ports: list[int] | None, wants_port: bool) -> dict[str, Any]:
        workspace = Workspace(self._places.resolve(workdir))
        return {
            "snapshot": workspace.pushed.read().snapshot,
            "interrupted": workspace.is_interrupted(),
            "workspace": workspace.root,
            "port": network.master_port(ports) if wants_port else None,
        }

    def _prepare(self, spec: Spec, seat: Seat) -> dict[str, Any]:
        job = spec["id"]
        with _preparing.setdefault(job, threading.Lock()):
            unseen = [] if job in _prepared_by else self._prepare_once(spec, seat)
            _prepared_by[job] = self._session
        self._session.cleanup.callback(in_background, self._abandon_unless_resumed, spec)
        return {**self._ask(self._places.socket(job), "contact"), "unseen": unseen}

    def _prepare_once(self, spec: Spec, seat: Seat) -> list[str]:
        workspace = Workspace(self._places.resolve(spec["workdir"]))
        try:
            self._spawn_supervisor(spec["id"])
            with workspace.steady("a job that is starting"):
                if workspace.pushed.read().snapshot != spec["snapshot"] or workspace.pushed.is_interrupted():
                    raise Refusal("a push changed the workspace while the job was starting", "Run it again.")
                unseen = isolation.isolate(workspace, spec) if spec["isolate"] else []
            seat["base_env"] = seat["base_env"] or self._login.get()
            cwd = workspace.folder_of(spec["id"])
            self._ask(
                self._places.socket(spec["id"]), "prepare", spec=spec, seat=seat, workspace=workspace.root, cwd=cwd
            )
        except BaseException:
            self._abandon(spec["id"], spec["workdir"])
            raise
        return unseen

    def _spawn_supervisor(self, job: str) -> None:
        path = self._places.socket(job)
        argv = agent_command("jobs.supervisor", JobFolder.of(self._places, job).path, path)
        with listen_privately(path) as listener:
            in_background(subprocess.Popen(argv, stdin=listener.fileno(), start_new_session=True).wait)

    def _start(self, job: str, contacts: dict[str, Contact]) -> None:
        folder = JobFolder.of(self._places, job)
        try:
            self._ask(self._places.socket(job), "start", contacts=contacts)
        except Refusal:
            if folder.state() is None:  # else it has started, and is over already
                raise
        _prepared_by.pop(job, None)
        _preparing.pop(job, None)

    def _abandon(self, job: str, workdir: str) -> None:
        _prepared_by.pop(job, None)
        if JobFolder.of(self._places, job).state():
            self._stop(job, "stopped", None, [])
            return
        with contextlib.suppress(Refusal):
            self._ask(self._places.socket(job), "abandon")
        isolation.discard(Workspace(self._places.resolve(workdir)), job)

    def _abandon_unless_resumed(self, spec: Spec) -> None:
        if spec["id"] in _prepared_by:
            time.sleep(_ABANDON_AFTER)
        if _prepared_by.get(spec["id"]) is self._session:
            self._abandon(spec["id"], spec["workdir"])

    def _stop(self, job: str, reason: str, grace: float | None, lost: list[str]) -> None:
        state = JobFolder.of(self._places, job).state()
        if state and not state["over"]:
            try:
                self._ask(state["socket"], "stop", timeout=10, reason=reason, grace=grace, lost=lost)
            except Refusal:
                # It is stuck, or its socket was cleaned away. Its keeper then ends the job.
                if not os.path.exists(state["socket"]) and is_supervised(state) and not self._state(job)["over"]:
                    processes.send(state["supervisor"][1], signal.SIGKILL)

    def _stacks(self, job: str) -> dict[str, Any]:
        state = self._state(job)
        return {"stacks": []} if state["over"] else self._ask(state["socket"], "stacks")

    def _jobs(self, project: str, job: str | None) -> dict[str, Any]:
        found, unreadable = [], []
        for folder in [JobFolder.of(self._places, job)] if job else all_folders(self._places):
            try:
                if (state := _current_state(folder)) and (spec := folder.spec())["project"] == project:
                    found.append({"spec": spec, "state": state})
            except Refusal as refusal:
                unreadable.append(f"{refusal.cause}. {refusal.next_step}")
        return {"jobs": found, "unreadable": unreadable}

    def _await_job(self, job: str, wait: float) -> dict[str, Any]:
        """Return the job's state once it is over here, or after `wait` seconds."""
        for _ in self._polling(wait):
            if (state := self._state(job))["over"]:
                break
        return {"state": state}

    def _seek_log(self, job: str, tail: int | None, since: float | None) -> dict[str, Any]:
        folder = JobFolder.of(self._places, job)
        attempts = folder.attempts()
        cursors = [(0, 0)]
        if tail is not None:
            for number in reversed(attempts):
                offset, tail = (
                    log.back_by_lines(folder.attempt(number), tail) if tail else (log.end(folder.attempt(number)), 0)
                )
                if not tail:
                    cursors.append((number, offset))
                    break
        if since is not None and attempts:
            starts = ((number, log.offset_at(folder.attempt(number), since)) for number in attempts)
            last = (attempts[-1], log.end(folder.attempt(attempts[-1])))
            cursors.append(next(((number, offset) for number, offset in starts if offset is not None), last))
        return {"cursor": max(cursors)}

    def _read_log(self, job: str, attempt: int, offset: int, wait: float) -> Frame:
        """Return the next output at or after a cursor. `more` says that some is waiting, `over` that none will come."""
        folder = JobFolder.of(self._places, job)
        for _ in self._polling(wait):
            state = self._state(job)  # first, so that "over" and "no more output" are never seen in the wrong order
            later = [number for number in folder.attempts() if number > attempt]
            piece = log.read(folder.attempt(attempt), offset, _READ_LIMIT)
            end = max(piece.offset, state["log_sizes"].get(str(attempt), 0)) if not piece.data else piece.offset
            if piece.data or end > offset:
                more = bool(later) or end + len(piece.data) < log.end(folder.attempt(attempt))
                over = state["over"] and not more and end + len(piece.data) >= state["log_sizes"].get(str(attempt), 0)
                header = {"attempt": attempt, "offset": end, "times": piece.times}
                return Frame({**header, "more": more or (state["over"] and not over), "over": over}, piece.data)
            if later:
                return Frame({"attempt": later[0], "offset": 0, "times": [], "more": True, "over": False})
            if state["over"]:
                break
        return Frame({"attempt": attempt, "offset": offset, "times": [], "more": False, "over": state["over"]})

    def _count_outputs(self, job: str) -> dict[str, Any]:
        """How many files a job has left in a folder of its own."""
        folder = JobFolder.of(self._places, job)
        state = folder.state()
        workspace = Workspace(state["workspace"]) if state else None
        if workspace is None or workspace.folder_of(job) == workspace.root:
            return {"size": 0}
        return {"size": sum(1 for _ in workspace.outputs(job, folder.spec()["shared"]))}

    def _remove_job(self, job: str) -> dict[str, Any]:
        folder = JobFolder.of(self._places, job)
        state = _current_state(folder)
        if state is None:
            return {"size": 0}
        if not state["over"]:
            raise Refusal(f"job {job} is still running", "Stop it first.")
        workspace = Workspace(state["workspace"])
        with workspace.steady("a clean-up"):
            return {"size": isolation.discard(workspace, job) + remove_tree(folder.path)}

    def _state(self, job: str) -> State:
        state = _current_state(JobFolder.of(self._places, job))
        if state is None:
            raise Refusal(f"there is no record of job {job}", code="unknown-job")
        return state

    def _polling(self, wait: float) -> Iterator[None]:
        """Yield at least once, then often at first and less often later, until the time is up."""
        deadline, pause = time.monotonic() + wait, 0.004
        yield
        while time.monotonic() < deadline and not self._session.closed.wait(pause):
            pause = min(pause * 1.3, 0.1)
            yield

    @staticmethod
    def _ask(path: str, op: str, timeout: float | None = None, **args: Any) -> dict[str, Any]:
        try:
            with contextlib.closing(Channel.to_path(path, timeout)) as channel:
                return channel.call(op, **args).header
        except OSError as error:
            raise Refusal(f"the job's supervisor does not answer ({error})", "See agent.log on the node.") from None


def _current_state(folder: JobFolder) -> State | None:
    """The state, after closing the record of a job whose supervisor has died."""
    state = folder.state()
    if state is None or state["over"] or is_supervised(state):
        return state
    with _lock:
        if folder.path not in _recoveries or not _recoveries[folder.path].is_alive():
            _recoveries[folder.path] = in_background(keeper.recover, folder)
        recovery = _recoveries[folder.path]
    recovery.join(1.0)  # orphans that use their grace keep the job "running" until they are gone
    return folder.state()
