"""This node's parents, and the choice of one for each Python of a warm job."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Any, Dict

from spin_agent.jobs import lifelines
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.warm import programs
from spin_agent.jobs.warm.parents import ParentProcess
from spin_agent.jobs.warm.programs import Program
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec
from spin_agent.shared.operations.warm import WarmParent
from spin_agent.shared.paths import NodePaths, warm_socket
from spin_agent.shared.rpc import in_background, listen_privately
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes
from spin_agent.worker.warm import stand_in, wire

MOST_PARENTS = 4
_TIMEOUT = 5.0

Request = Dict[str, Any]  # as stand_in.py writes it


class _Cold(Exception):
    """Why a process gets no parent, and none is prepared."""


class _Parent:
    """A parent, and the programs that it suits."""

    def __init__(self, process: ParentProcess, key: dict[str, object], program: Program, spec: Spec, first: Request):
        self.process, self.key, self.program = process, key, program
        self.project, self.stated = spec["project"], spec["warm"] or []
        self.named: set[str] = set()  # the packages that its programs have named
        self.attempts: set[tuple[str, str]] = set()  # in which it has been offered
        self.first = first
        self._first_birth = processes.birth(first["pid"])

    def suits(self, program: Program) -> bool:
        """An import can change other packages, so it must hold none that the program would not import."""
        loaded = set(self.process.packages) - {"torch", *self.stated}
        needed = loaded & self.named if program.name == self.program.name else loaded
        return program.preamble == self.program.preamble and needed <= program.imports

    def is_learning_from(self, request: Request) -> bool:
        is_same = all(request[key] == self.first[key] for key in ("job", "attempt"))
        return is_same and self._first_birth == processes.birth(self.first["pid"])


class Pool:
    def __init__(self, node_paths: NodePaths) -> None:
        self._node_paths = node_paths
        self._lock = threading.Lock()
        self._parents: list[_Parent] = []
        self._surprises: dict[Program, int] = {}  # how many parents in a row each program has outdated at first use
        self._told: dict[str, set[tuple[str, str]]] = {}  # by job: each attempt's notes, so that none is said twice
        self._path = warm_socket(node_paths.node)
        in_background(self._serve, listen_privately(self._path))

    def describe(self) -> list[WarmParent]:
        return [
            WarmParent(
                pid=one.process.pid,
                project=one.project,
                program=one.program.name,
                packages=one.process.packages,
                loading=one.process.is_loading,
                memory=one.process.memory(),
                idle=0.0 if one.process.jobs else time.monotonic() - one.process.last_used,
            )
            for one in self._open()
        ]

    def end_parents(self) -> None:
        """Their workers go on."""
        with self._lock:
            parents, self._parents = self._parents, []
        for one in parents:
            one.process.close()
        for one in parents:
            one.process.join()

    def close(self) -> None:
        self.end_parents()
        records.remove(self._path)

    def _open(self) -> list[_Parent]:
        return [one for one in self._parents if not one.process.is_closed]

    def _serve(self, listener: socket.socket) -> None:
        handlers = {"start": self._start, "imported": self._imported, "surprised": self._surprised}
        while True:
            try:
                connection, _ = listener.accept()
                with connection, self._lock:
                    connection.settimeout(_TIMEOUT)
                    request = wire.receive(connection)
                    wire.send(connection, handlers[request["op"]](request) or {})
            except (OSError, RuntimeError):  # the caller has gone, or this node is out of descriptors or threads
                time.sleep(0.01)

    def _start(self, request: Request) -> dict[str, Any]:
        try:
            parent, reason = self._choose(request)
        except (_Cold, AgentError, OSError) as error:
            return {"parent": None, "is_ready": False, "notes": self._new(request, [f"starting cold: {error}"])}
        notes = [f"{name} is not loaded ahead: {why}" for name, why in list(parent.process.left_out.items())]
        notes += [f"starting cold: {reason}"] if reason else []
        is_ready = not (reason or parent.is_learning_from(request))
        return {"parent": parent.process.path, "is_ready": is_ready, "notes": self._new(request, notes)}

    def _choose(self, request: Request) -> tuple[_Parent, str | None]:
        """A parent for this process; and, if that had to be started, why."""
        spec = JobFolder.of(self._node_paths, request["job"]).spec()
        own = stand_in.confinement()
        if other := next((name for name, value in request["confinement"].items() if own.get(name) != value), None):
            raise _Cold(f"this Python has another {other} than Spin's agent")
        if "refused" in request and not request["is_outdated"]:
            raise _Cold(request["refused"])
        if "refused" in request and (outdated := self._named(request["parent"])):
            outdated.process.close()
        program = programs.read(request["kind"], request["target"], request["cwd"], request["workspace"])
        if self._surprises.get(program, 0) >= 2:
            raise _Cold(f"{program.name} prepares its imports differently each time")
        key = self._key(spec, request)
        parent, reason = next((one for one in self._open() if one.key == key and one.suits(program)), None), None
        if parent is None:
            reason = f"{request.get('refused') or self._difference(key, program)}; the next run will be warm"
            parent = self._add(key, program, spec, request)
        parent.named.update(program.imports)
        parent.attempts.add((request["job"], request["attempt"]))
        if request["job"] not in parent.process.jobs:
            parent.process.jobs.add(request["job"])
            in_background(self._await_end, parent, request["job"])
        return parent, reason

    def _key(self, spec: Spec, request: Request) -> dict[str, object]:
        """What must be the same for a parent and its forks, under the words for a change in it."""
        interpreter, workspace = request["interpreter"], Workspace(self._node_paths.resolve(spec["workdir"]))
        setup = None
        with contextlib.suppress(OSError):
            setup = os.stat(f"{workspace.private}/setup.json").st_mtime_ns
        return {
            "kind": (workspace.root, request["is_launcher"]),
            "the interpreter has changed": (interpreter["executable"], interpreter["options"], interpreter["stack"]),
            "`activate` has changed": spec["activate"],
            "`setup` has run": setup,
            "`warm:` has changed": spec["warm"],
            "Python's search path has changed": interpreter["path"],
            "a variable that Python reads at its start has changed": interpreter["variables"],
            "this Python may use other processors": interpreter["processors"],
        }

    def _difference(self, key: dict[str, object], program: Program) -> str:
        for one in reversed(self._open()):
            if one.key["kind"] == key["kind"] and one.program.name == program.name:
                changes = (words for words, value in key.items() if one.key[words] != value)
                return next(changes, f"the imports of {program.name}, or what it sets before them, have changed")
        return "nothing is loaded ahead for it yet"

    def _add(self, key: dict[str, object], program: Program, spec: Spec, request: Request) -> _Parent:
        self._parents = self._open()
        if len(self._parents) >= MOST_PARENTS:
            idle = [one for one in self._parents if not one.process.jobs]
            if not idle:
                raise _Cold(f"running jobs use all {MOST_PARENTS} of this node's warm processes")
            min(idle, key=lambda one: one.process.last_used).process.close()
        process = ParentProcess(f"{self._path}.{os.urandom(4).hex()}", request["interpreter"], request["env"])
        self._parents.append(parent := _Parent(process, key, program, spec, request))
        return parent

    def _await_end(self, parent: _Parent, job: str) -> None:
        """Then load what is stated. Until then, the program may yet show how it imports those packages."""
        if exited := lifelines.exit_of(job):
            exited.wait()
        first = parent.first
        for name in ["torch", *([] if first["is_launcher"] else parent.stated)]:
            parent.process.load({"name": name, "env": first["env"], "changed": [], "secrets": first["secrets"]})
        parent.process.last_used = time.monotonic()
        parent.process.jobs.discard(job)
        self._told.pop(job, None)

    def _imported(self, request: Request) -> None:
        step, parent = request["step"], self._named(request["parent"])
        if parent and (not parent.stated or step["name"].partition(".")[0] in ("torch", *parent.stated)):
            parent.process.load(step)

    def _surprised(self, request: Request) -> None:
        """A worker has found that its program prepares an import otherwise than the parent did."""
        if parent := self._named(request["parent"]):
            before = self._surprises.get(parent.program, 0) if len(parent.attempts) <= 2 else 0
            self._surprises[parent.program] = before + 1
            parent.process.close()

    def _named(self, path: str) -> _Parent | None:
        return next((one for one in self._open() if one.process.path == path), None)

    def _new(self, request: Request, notes: list[str]) -> list[str]:
        told = self._told.setdefault(request["job"], set())
        new = [note for note in notes if (request["attempt"], note) not in told]
        told.update((request["attempt"], note) for note in new)
        return new
