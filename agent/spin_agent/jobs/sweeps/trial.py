"""One run of a trial on this node: submitting it as any job is, and watching it until it is over."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable, Literal, NamedTuple

from spin_agent.jobs import lease, lifelines
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.metrics import queries
from spin_agent.jobs.submit.gpu_queue import SHORTAGE
from spin_agent.jobs.supervise import control
from spin_agent.jobs.sweeps import halving
from spin_agent.jobs.troubles import explain
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec, State
from spin_agent.shared.operations.start import CALLED_OFF
from spin_agent.shared.sweeps import Definition, Ending

_QUICK, _SLOW = 0.02, 0.25  # seconds between looks at a job: while it starts, and once it runs
_READ_EVERY = 5.0  # so that little of the log is left to read at the end
_PAUSE_AFTER_RACE = 1.5  # until this node has looked at its room again
_MOST_METRICS = 64
_LONGEST_ERROR = 300


class Hooks(NamedTuple):
    may_start: Callable[[], bool]
    submit: Callable[[Spec], object]
    on_news: Callable[[], object]


class TrialWatcher:
    def __init__(self, definition: Definition, spec: Spec, run: int, folder: JobFolder, me: str, hooks: Hooks) -> None:
        self.ending: Ending | None = None
        self.rungs: list[float] = []
        self._definition, self._spec, self._folder, self._me, self._hooks = definition, spec, folder, me, hooks
        self._run = run
        self._reads = me == spec["members"][0]
        self._unwanted = threading.Event()
        self._grace: float | None = None

    def stop(self, grace: float | None) -> None:
        self._grace = grace
        self._unwanted.set()

    def run(self) -> None:
        while self.ending is None:
            try:
                self.ending = self._start() or self._watch()
            except Exception as error:  # its job may be running, so it must not be given up
                explain(error)
                time.sleep(1)
        self._hooks.on_news()

    def _start(self) -> Ending | None:
        """Return an ending if there is nothing to watch."""
        if self._folder.state() is None:  # else an earlier agent has submitted it
            while not (self._unwanted.is_set() or self._hooks.may_start()):
                self._unwanted.wait(_QUICK)
            if self._unwanted.is_set():
                return self._unstarted("returned", None)
            try:
                self._hooks.submit(self._spec)
            except Exception as error:
                return self._refused(error)
        # A job that was queued for any nodes is an ordinary one from here on.
        return self._unstarted("succeeded", None) if self._definition["kind"] == "job" else None

    def _refused(self, error: Exception) -> Ending:
        code = AgentError.of(error).code if self._definition["kind"] == "sweep" else None
        if code in (SHORTAGE, CALLED_OFF):  # another job was quicker, or another node has the reason
            self._unwanted.wait(min(_PAUSE_AFTER_RACE * (1 + self._run), 60))  # it may be a GPU that has broken
            return self._unstarted("returned", None)
        return self._unstarted("lost" if code == "node-lost" else "failed", f"it could not start: {explain(error)}")

    def _watch(self) -> Ending:
        job, began = self._spec["id"], time.monotonic()
        read, rungs_due, stopped = began, began, None
        while (state := control.current_state(self._folder)) and not state["over"]:
            now = time.monotonic()
            if self._unwanted.is_set() and stopped != (state["marker"], self._grace):
                control.stop(job, state, "stopped", self._grace, [])
                stopped = state["marker"], self._grace
            if now >= rungs_due:  # a metric with a million values takes a while
                self._read_rungs()
                rungs_due = now + 10 * (time.monotonic() - now)
            if now - read > _READ_EVERY:
                self._last_metrics()
                read = time.monotonic()
            if exited := lifelines.exit_of(job):
                exited.wait(_SLOW)
            else:
                time.sleep(_QUICK if now - began < 1 else _SLOW)
        self._read_rungs()
        return self._ending(state) if state else self._unstarted("lost", f"{self._me} lost its record")

    def _read_rungs(self) -> None:
        if (rule := self._definition["halving"]) and self._reads:
            with contextlib.suppress(OSError, AgentError):
                points = queries.series(self._folder, rule["metric"], self._definition["patterns"])
                rungs = halving.at_rungs([point.value for point in points], rule["first_rung"])
                if len(rungs) > len(self.rungs):
                    self.rungs = rungs
                    self._hooks.on_news()

    def _last_metrics(self) -> dict[str, float] | None:
        """None leaves it to whoever asks to read the log."""
        with contextlib.suppress(OSError, AgentError):
            metrics = queries.latest(self._folder, self._definition["patterns"]) if self._reads else None
            return metrics if metrics is None or len(metrics) <= _MOST_METRICS else None
        return None

    def _ending(self, state: State) -> Ending:
        verdict, own = state["verdict"], state["outcome"]
        cause = verdict["cause"] if verdict else None
        fault = cause or (own["fault"] if own else None)
        ending = Ending(
            state=verdict["state"] if verdict else "lost",
            exit_code=verdict["exit_code"] if verdict else None,
            time=state["ended"] or time.time(),
            node=cause["node"] if cause else None,
            error=fault["message"][:_LONGEST_ERROR] if fault else None,
            began=bool(self._folder.attempts()),
            metrics=self._last_metrics(),
        )
        if cause and cause["kind"] == "exit" and cause["lines"] and cause["lines"][-1] not in cause["message"]:
            ending["error"] = f"{cause['message']}: {cause['lines'][-1].strip()}"[:_LONGEST_ERROR]
        if cause and cause["kind"] == "node-lost":
            ending["state"] = "lost"
        elif ending["state"] == "stopped" and lease.has_ended(self._folder.path):
            ending["state"], ending["error"] = "lost", f"{self._me} was cut off from the other nodes"
        return ending

    def _unstarted(self, state: Literal["succeeded", "failed", "lost", "returned"], error: str | None) -> Ending:
        return Ending(
            state=state,
            exit_code=125 if error else None,
            time=time.time(),
            node=self._me if error else None,
            error=error and error[:_LONGEST_ERROR],
            began=False,
            metrics=None,
        )
