"""Which programs a parent suits."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from spin_agent.jobs.warm.parents import ParentProcess
from spin_agent.jobs.warm.programs import Program
from spin_agent.shared.jobs import Spec
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes
from spin_agent.worker.warm.messages import Import, Process


class Key(NamedTuple):
    """What must be the same for a parent and its forks."""

    is_launcher: bool
    interpreter: object
    activate: object
    setup: int | None  # when it last ran
    stated: list[str]
    path: list[str]
    variables: object
    processors: list[int]

    @classmethod
    def of(cls, spec: Spec, workspace: Workspace, caller: Process) -> Key:
        python, setup = caller["interpreter"], None
        with contextlib.suppress(OSError):
            setup = os.stat(f"{workspace.private}/setup.json").st_mtime_ns
        return cls(
            is_launcher=caller["is_launcher"],
            interpreter=(python["executable"], python["options"], python["stack"]),
            activate=spec["activate"],
            setup=setup,
            stated=spec["warm"] or [],
            path=python["path"],
            variables=python["variables"],
            processors=python["processors"],
        )


_CHANGES = {
    "interpreter": "the interpreter has changed",
    "activate": "`activate` has changed",
    "setup": "`setup` has run",
    "stated": "`warm:` has changed",
    "path": "Python's search path has changed",
    "variables": "a variable that Python reads at its start has changed",
    "processors": "this Python may use other processors",
}


class Parent:
    """A parent's process, and what it has been used for."""

    def __init__(self, process: ParentProcess, key: Key, program: Program, first: Process) -> None:
        self.process, self.key, self.first = process, key, first
        self.program = program  # the last
        self.runs = 1
        self._attempt = first["job"], first["attempt"]
        self._first_birth = processes.birth(first["pid"])
        self._indirect: set[tuple[str, str, str]] = set()  # project, program, and a package that its text lacks

    def suits(self, key: Key, program: Program) -> bool:
        """An import can change other packages, so a parent must hold none that the program would not import."""
        unnamed = set(self.process.packages).difference(program.imports, key.stated)
        is_needed = all((program.project, program.name, package) in self._indirect for package in unnamed)
        return key == self.key and program.preamble == self.program.preamble and is_needed

    def difference(self, key: Key, program: Program) -> str | None:
        """Why this no longer suits the program that it last served. None if that was another."""
        if (program.project, program.name) != (self.program.project, self.program.name):
            return None
        changes = (words for field, words in _CHANGES.items() if getattr(key, field) != getattr(self.key, field))
        return next(changes, f"the imports of {program.name}, or what it sets before them, have changed")

    def serve(self, program: Program, caller: Process) -> None:
        attempt = caller["job"], caller["attempt"]
        self.runs += attempt != self._attempt
        self.program, self._attempt = program, attempt

    def learn(self, program: Program, step: Import) -> None:
        if (package := step["name"].partition(".")[0]) not in program.imports:
            self._indirect.add((program.project, program.name, package))
        self.process.load(step)

    def is_learning_from(self, caller: Process) -> bool:
        """Whether the process for which it was started, a sibling of this one, is still there."""
        is_same = (caller["job"], caller["attempt"]) == (self.first["job"], self.first["attempt"])
        return is_same and self._first_birth == processes.birth(self.first["pid"])
