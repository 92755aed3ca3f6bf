"""A job's folder on a node.

spec.json       what was asked for
state.json      what this node knows; there from the moment that the job starts
attempt-<n>/    the output of each attempt in which this node held a rank
reserve         disk space kept for the final state, in case the job fills the disk
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from .. import processes, records
from ..places import Places
from ..refusal import Refusal
from .model import Spec, State

_RESERVE = 256 << 10


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def of(cls, places: Places, job: str) -> JobFolder:
        if not job.isalnum():
            raise Refusal(f"{job!r} is not a job id")
        return cls(os.path.join(places.jobs, job))

    def create(self, spec: Spec) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        records.write_atomically(f"{self.path}/reserve", os.urandom(_RESERVE), durable=False)
        records.write_record(f"{self.path}/spec.json", spec)

    def spec(self) -> Spec:
        spec: Spec | None = records.read_record(f"{self.path}/spec.json")
        if spec is None:
            raise Refusal("the job's record is gone", code="unknown-job")
        return spec

    def state(self) -> State | None:
        state: State | None = records.read_record(f"{self.path}/state.json")
        return state

    def save(self, state: State) -> None:
        if state["over"]:
            records.remove(f"{self.path}/reserve")
        records.write_record(f"{self.path}/state.json", state)

    def attempt(self, number: int) -> str:
        return f"{self.path}/attempt-{number}"

    def attempts(self) -> list[int]:
        return sorted(int(name[8:]) for name in os.listdir(self.path) if name.startswith("attempt-"))


def all_folders(places: Places) -> Iterator[JobFolder]:
    with contextlib.suppress(FileNotFoundError):
        yield from (JobFolder(os.path.join(places.jobs, name)) for name in os.listdir(places.jobs))


def is_supervised(state: State) -> bool:
    boot, pid, birth = state["supervisor"]
    return boot == processes.boot_id() and processes.birth(pid) == birth


def running_in(places: Places, workspace: str | None) -> list[dict[str, object]]:
    """Describe the jobs that are running here, in one workspace or in any."""
    running: list[dict[str, object]] = []
    for folder in all_folders(places):
        if os.path.exists(f"{folder.path}/reserve"):  # a quick way past the many finished ones
            with contextlib.suppress(Refusal):
                state = folder.state()
                if state and not state["over"] and workspace in (None, state["workspace"]) and is_supervised(state):
                    spec = folder.spec()
                    running.append({"id": spec["id"], "name": spec["name"], "isolated": spec["isolate"]})
    return running
