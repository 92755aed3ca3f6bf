"""This node's parents, and the choice of one for each Python of a warm job."""

from __future__ import annotations

import collections
import os
import socket
import threading
import time
import traceback

from spin_agent.jobs import lifelines
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.warm import programs
from spin_agent.jobs.warm.matching import Key, Parent
from spin_agent.jobs.warm.parents import ParentProcess
from spin_agent.jobs.warm.programs import Program
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations.warm import WarmParent
from spin_agent.shared.paths import NodePaths, warm_socket
from spin_agent.shared.rpc import Handlers, in_background, listen_privately
from spin_agent.sync.workspace import Workspace
from spin_agent.worker.warm import wire
from spin_agent.worker.warm.messages import Choice, Import, Offer, Process, Refusal
from spin_agent.worker.warm.stand_in import Cold, confinement

MOST_PARENTS = 6
_MOST_MISMATCHES = 2
_TIMEOUT = 5.0


class Pool:
    def __init__(self, node_paths: NodePaths) -> None:
        self._node_paths = node_paths
        self._lock = threading.Lock()
        self._parents: list[Parent] = []
        self._mismatches: dict[Program, int] = {}  # how many parents in a row each program has outdated at first use
        self._told: collections.deque[tuple[str, str, str]] = collections.deque(maxlen=256)  # job, attempt, note
        self._path = warm_socket(node_paths.node)
        in_background(self._serve, listen_privately(self._path))

    def describe(self) -> list[WarmParent]:
        return [
            WarmParent(
                pid=one.process.pid,
                project=one.program.project,
                program=one.program.name,
                runs=one.runs,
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

    def _serve(self, listener: socket.socket) -> None:
        handlers: Handlers = {"start": self._start, "imported": self._imported, "mismatch": self._mismatch}
        while True:
            try:
                connection, _ = listener.accept()
                with connection, self._lock:
                    connection.settimeout(_TIMEOUT)
                    op, arguments = wire.receive(connection)
                    wire.send(connection, handlers[op](**arguments))
            except OSError:  # the caller has gone, or this node is out of descriptors
                time.sleep(0.01)
            except Exception:  # the caller starts cold, and later ones must still be served
                traceback.print_exc()

    def _start(self, process: Process, refused: tuple[Offer, Refusal] | None = None) -> Choice:
        """A process asks again if the parent that it was offered has `refused`."""
        try:
            parent, reason = self._choose(process, refused)
        except (Cold, AgentError, OSError) as error:
            return {"offer": None, "is_ready": False, "notes": self._untold(process, [f"starting cold: {error}"])}
        left_out = dict(parent.process.left_out)
        notes = [f"{name} is not loaded ahead: {why}" for name, why in left_out.items()]
        notes += [f"starting cold: {reason}; the next run will be warm"] if reason else []
        offer: Offer = {
            "parent": parent.process.path,
            "program": tuple(parent.program),
            "stated": parent.key.stated,
            "left_out": list(left_out),
        }
        is_ready = not (reason or parent.is_learning_from(process))
        return {"offer": offer, "is_ready": is_ready, "notes": self._untold(process, notes)}

    def _choose(self, process: Process, refused: tuple[Offer, Refusal] | None) -> tuple[Parent, str | None]:
        """A parent for this process; and, if that had to be started, why."""
        spec, own = JobFolder.of(self._node_paths, process["job"]).spec(), confinement()
        if other := next((name for name, value in process["confinement"].items() if own.get(name) != value), None):
            raise Cold(f"this Python has another {other} than Spin's agent")
        reason = None
        if refused:
            offer, refusal = refused
            reason = refusal["reason"]
            if not refusal["is_outdated"]:
                raise Cold(reason)
            if outdated := self._offered(offer):
                outdated.process.close()
        program = programs.read(
            spec["project"], process["kind"], process["target"], process["cwd"], process["workspace"]
        )
        if self._mismatches.get(program, 0) >= _MOST_MISMATCHES:
            raise Cold(f"{program.name} prepares its imports differently each time")
        key = Key.of(spec, Workspace(self._node_paths.resolve(spec["workdir"])), process)
        if suitable := [one for one in self._open() if one.suits(key, program)]:
            parent = max(suitable, key=lambda one: len(one.process.packages))
        else:
            differences = filter(None, (one.difference(key, program) for one in reversed(self._open())))
            reason = reason or next(differences, "nothing is loaded ahead for it yet")
            parent = self._add(key, program, process)
        parent.serve(program, process)
        if process["job"] not in parent.process.jobs:
            parent.process.jobs.add(process["job"])
            in_background(self._await_end, parent, process["job"])
        return parent, reason

    def _add(self, key: Key, program: Program, process: Process) -> Parent:
        self._parents = self._open()
        if len(self._parents) >= MOST_PARENTS:
            idle = [one for one in self._parents if not one.process.jobs]
            if not idle:
                raise Cold(f"running jobs use all {MOST_PARENTS} of this node's warm processes")
            min(idle, key=lambda one: one.process.last_used).process.close()
        started = ParentProcess(f"{self._path}.{os.urandom(4).hex()}", process["interpreter"], process["env"])
        self._parents.append(parent := Parent(started, key, program, process))
        return parent

    def _await_end(self, parent: Parent, job: str) -> None:
        """Then load what is stated. Until then, the program may yet show how it imports those packages."""
        if exited := lifelines.exit_of(job):
            exited.wait()
        for name in [] if parent.key.is_launcher else parent.key.stated:
            parent.process.load(
                Import(name=name, env=parent.first["env"], secrets=parent.first["secrets"], changed=(), late=())
            )
        parent.process.last_used = time.monotonic()
        parent.process.jobs.discard(job)

    def _imported(self, offer: Offer, step: Import, is_late: bool) -> None:
        if parent := self._offered(offer):
            program = Program(*offer["program"])
            late = set(step["changed"]) - program.constants() if is_late else ()
            parent.learn(program, {**step, "late": list(late)})

    def _mismatch(self, offer: Offer) -> None:
        """A worker has found that its program prepares an import otherwise than the parent did."""
        if parent := self._offered(offer):
            program = Program(*offer["program"])
            self._mismatches[program] = 1 + (self._mismatches.get(program, 0) if parent.runs <= 2 else 0)
            parent.process.close()

    def _open(self) -> list[Parent]:
        return [one for one in self._parents if not one.process.is_closed]

    def _offered(self, offer: Offer) -> Parent | None:
        return next((one for one in self._open() if one.process.path == offer["parent"]), None)

    def _untold(self, process: Process, notes: list[str]) -> list[str]:
        """So that an attempt's workers do not each say the same."""
        new = [note for note in notes if (process["job"], process["attempt"], note) not in self._told]
        self._told.extend((process["job"], process["attempt"], note) for note in new)
        return new
