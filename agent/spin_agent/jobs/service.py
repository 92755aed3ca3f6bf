"""The agent's requests about jobs that have started: their state, their output, and stopping them."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, Callable, Iterator

from spin_agent.jobs import lifelines, membership
from spin_agent.jobs.folder import JobFolder, all_folders, running_in
from spin_agent.jobs.output.reading import LogReader
from spin_agent.jobs.search import matches
from spin_agent.jobs.supervise import control
from spin_agent.links.session import Session
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import HaltReason, Report, State, report
from spin_agent.shared.operations import jobs
from spin_agent.shared.operations.jobs import Cursor, Listing, Output, Search
from spin_agent.shared.rpc import Handlers

if TYPE_CHECKING:
    from spin_agent.jobs.sweeps.service import SweepService

_LINGER_STEPS = 8
_LONGEST_UNREAD = 1.0  # seconds; files do not show a supervisor's death, nor a state that could not be stored
_FASTEST_POLL, _SLOWEST_POLL, _SLOWEST_POLL_FOR_TYPING = 0.004, 0.1, 0.015


class JobService:
    def __init__(
        self,
        session: Session,
        sweeps: Callable[[], SweepService | None] = lambda: None,
        await_submission: Callable[[str], None] = lambda job: None,
    ) -> None:
        self._sweeps = sweeps
        self._await_submission = await_submission
        self._session = session
        self._node_paths = session.node_paths

    def handlers(self) -> Handlers:
        return {
            **jobs.running.served_by(self._running),
            **jobs.list_jobs.served_by(self._list_jobs),
            **jobs.await_job.served_by(self._await_job),
            **jobs.seek_log.served_by(self._seek_log),
            **jobs.read_log.served_by(self._read_log),
            **jobs.stop.served_by(self._stop),
            **jobs.witness.served_by(self._witness),
            **jobs.stacks.served_by(self._stacks),
        }

    def _running(self) -> jobs.Running:
        return {"jobs": running_in(self._node_paths, None)}

    def _stop(self, job: str, reason: HaltReason, grace: float | None, lost: list[str]) -> None:
        folder = JobFolder.of(self._node_paths, job)
        membership.note_stop(folder.path, reason, grace)
        if state := folder.state():
            control.stop(job, state, reason, grace, lost)

    def _witness(self, job: str) -> None:
        folder, state = JobFolder.of(self._node_paths, job), self._state(job)
        verdict = state["verdict"]
        if state["over"] and verdict and 2 * verdict["witnesses"] == len(folder.spec()["members"]):
            verdict["witnesses"] += 1
            folder.save(state)

    def _stacks(self, job: str) -> jobs.Stacks:
        state = self._state(job)
        return {"stacks": [] if state["over"] or state["queued"] else control.ask(state["socket"], "stacks")["stacks"]}

    def _list_jobs(self, project: str, only: list[str] | None, full: bool, search: Search | None = None) -> Listing:
        listing = Listing(reports={}, specs={}, sweeps={}, unreadable=[])
        paths, sweeps = self._node_paths, self._sweeps()
        if search:
            specs = {folder.path: folder.spec for folder in all_folders(paths, trials=False)}
            only = list(dict.fromkeys(matches({**specs, **(sweeps.specs() if sweeps else {})}, project, search)))
        if sweeps:  # first, since a queued job passes from there to a folder of its own
            sweeps.add_to(listing, project, only)
        for folder in all_folders(paths, trials=False) if only is None else [JobFolder.of(paths, job) for job in only]:
            try:
                if (state := control.current_state(folder)) and (spec := folder.spec())["project"] == project:
                    listing["reports"][spec["id"]] = found = _report(state, full)
                    if found["ranks"] is not None:
                        listing["specs"][spec["id"]] = spec
            except (OSError, AgentError) as error:
                problem = AgentError.of(error)
                listing["unreadable"].append(f"{problem.cause}. {problem.next_step}")
        return listing

    def _await_job(self, job: str, wait: float, full: bool) -> Report:
        return _report(self._await_end(job, wait), full)

    def _await_end(self, job: str, wait: float) -> State:
        # The supervisor's exit cuts a pause short. Only a queued job, or another agent's, needs quick polls.
        pauses = self._pauses(job, wait, _SLOWEST_POLL if lifelines.exit_of(job) else _FASTEST_POLL, _SLOWEST_POLL)
        first = None
        for _ in self._changes(job, pauses, list):
            state = self._state(job)
            first = first or state
            if state["over"] or state["waiting_for"] != first["waiting_for"]:
                break
        return state

    def _linger(self, job: str, limit: float) -> None:
        """Wait for a short job's end, so that one reply tells all. Output of one that runs on waits a step at most."""
        reader = LogReader(JobFolder.of(self._node_paths, job), None)
        for _ in range(_LINGER_STEPS):
            state = self._await_end(job, limit / _LINGER_STEPS)
            if state["over"] or (state["outcome"] is None and reader.has_output(0)):
                return

    def _seek_log(
        self, job: str, tail: int | None, since: float | None, ranks: list[list[int]] | None = None
    ) -> Cursor:
        return LogReader(JobFolder.of(self._node_paths, job), ranks).seek(tail, since)

    def _read_log(
        self,
        job: str,
        cursor: Cursor,
        ranks: list[list[int]] | None = None,
        wait: float = 0.0,
        linger: float = 0.0,
        typing: bool = False,
    ) -> Output:
        if linger:
            self._await_submission(job)
            self._linger(job, linger)
        reader = LogReader(JobFolder.of(self._node_paths, job), ranks)
        pauses = self._pauses(job, wait, _FASTEST_POLL, _SLOWEST_POLL_FOR_TYPING if typing else _SLOWEST_POLL)
        for _ in self._changes(job, pauses, lambda: reader.growing_files(cursor["attempt"]) if wait else []):
            state = self._state(job)  # before the log, so that a reader that is told of the end has missed no output
            output = reader.read(cursor, state["log_sizes"])
            if state["over"] and not output["more"]:
                output["final"] = _report(state)
            if _has_news(output, cursor):
                break
        return output

    def _changes(self, job: str, pauses: Iterator[bool], more_paths: Callable[[], list[str]]) -> Iterator[None]:
        """Yield now, and then whenever the job's files have changed. Reading them costs far more than a `stat`."""
        folder = JobFolder.of(self._node_paths, job).path
        while True:
            paths = [folder, f"{folder}/state.json", *more_paths()]
            seen, due = _fingerprint(job, paths), time.monotonic() + _LONGEST_UNREAD
            yield
            if not any(_fingerprint(job, paths) != seen or time.monotonic() >= due for _ in pauses):
                return

    def _state(self, job: str) -> State:
        state = control.current_state(JobFolder.of(self._node_paths, job))
        if state is None:
            raise AgentError(f"there is no record of job {job}", code="unknown-job")
        return state

    def _pauses(self, job: str, wait: float, pause: float, longest: float) -> Iterator[bool]:
        """Sleep a little longer at each step, until `wait` seconds have passed or the controller has gone."""
        deadline, closed = time.monotonic() + wait, self._session.closed
        while (left := deadline - time.monotonic()) > 0 and not closed.is_set():
            (lifelines.exit_of(job) or closed).wait(min(pause, left))
            pause = min(pause * 1.3, longest)
            yield True


def _report(state: State, full: bool = False) -> Report:
    return report(state, full or state["node"] == state["plan"]["ranks"][0])


def _has_news(output: Output, cursor: Cursor) -> bool:
    return bool(output["more"] or output["final"]) or output["next"] != cursor


def _fingerprint(job: str, paths: list[str]) -> list[object]:
    found: list[object] = [lifelines.exit_of(job)]
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return found
