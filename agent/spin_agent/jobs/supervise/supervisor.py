"""The process that owns one job on one node: how it comes to be, and the requests that it answers.

A job's first supervisor is forked at the agent's request. A successor to one that has died starts from the record.
See member.py for what either is equipped with, and loop.py for what it does until the verdict.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import queue
import shutil
import socket
import threading
from typing import Any, NoReturn

from spin_agent.jobs import membership
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.output import diagnosis
from spin_agent.jobs.run import command_lines
from spin_agent.jobs.supervise import forkserver, watchdog
from spin_agent.jobs.supervise.loop import Loop, end_descendants
from spin_agent.jobs.supervise.member import Member
from spin_agent.jobs.supervise.rejoin import handover
from spin_agent.jobs.supervise.resources import Resources
from spin_agent.shared.jobs import Contact, NodeParams, Spec, State
from spin_agent.shared.operations.outages import Advice
from spin_agent.shared.paths import runtime_dir
from spin_agent.shared.rpc import Handlers, in_background, listen_privately, serve_all
from spin_agent.system import processes

_START_TIMEOUT = 900.0  # seconds to wait for the agent to start or abandon a prepared job


def main(*successor: str) -> None:
    if successor:
        _become_successor(*successor)
    # Do once, before forking, what each supervisor would otherwise load, compile or look up.
    for module in ("ctypes", "encodings.idna", "ipaddress"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    processes.boot_id()
    command_lines.in_command(["sh", "-c", "true"])
    diagnosis.fails_with_a_worker(["torchrun"], {})
    forkserver.serve(_become_supervisor)


def _become_supervisor(paths: list[str], descriptors: list[int]) -> None:
    """The descriptors: the listening control socket, the agent's lifeline, and the claim on GPUs."""
    (path, socket_path), (listener, lifeline, *claim) = paths, descriptors
    supervisor = Supervisor(JobFolder(path), Resources(path, socket_path, listener, lifeline, claim))
    in_background(supervisor.serve, socket.socket(fileno=0))
    supervisor.await_start()


def _become_successor(path: str, inherited: str, recorded: str) -> NoReturn:
    """`inherited` is the socket of a handover. `recorded` is a pipe to close once the record names this process."""
    os.set_inheritable(int(recorded), False)
    folder, (kept, (lifeline, *claim)) = JobFolder(path), handover.take(int(inherited))
    earlier = folder.state()
    assert earlier, "whoever starts a successor has just read the record"
    socket_path = os.path.join(runtime_dir(), os.path.basename(earlier["socket"]))
    listener = listen_privately(socket_path).detach()
    supervisor = Supervisor(folder, Resources(path, socket_path, listener, lifeline, claim))
    supervisor.take_over(earlier, kept)
    os.close(int(recorded))
    in_background(supervisor.serve, socket.socket(fileno=0))
    supervisor.supervise()
    os._exit(0)


class Supervisor:
    _member: Member  # these two from `prepare` or `take_over` on
    _loop: Loop

    def __init__(self, folder: JobFolder, resources: Resources) -> None:
        self._folder, self._resources = folder, resources
        self._go: queue.SimpleQueue[tuple[dict[str, Contact], float] | None] = queue.SimpleQueue()
        self._started = threading.Event()

    # The main thread.

    def await_start(self) -> None:
        """Supervise the job if the agent starts it. If not, leave nothing behind."""
        start = None
        with contextlib.suppress(queue.Empty):
            start = self._go.get(timeout=_START_TIMEOUT)
        if start:
            contacts, waited = start
            self._loop.begin({**self._member.join(contacts, self._in_allocation), "waited": waited})
            self.supervise()
            return
        end_descendants()
        if self._folder.state() is None:  # otherwise the job was queued, and the agent records its end
            shutil.rmtree(self._folder.path, ignore_errors=True)
        self._leave()

    def take_over(self, earlier: State, kept: dict[str, Any]) -> None:
        """Put this supervisor in the record. `kept` are the parameters that the last one handed over."""
        self._member = member = Member.from_record(self._folder, self._resources, earlier["workspace"], kept)
        self._loop = Loop(member)
        self._loop.begin(*member.rejoin(earlier, self._loop.wake))
        assert member.readiness
        in_background(member.readiness.run)
        if stop := membership.noted_stop(self._folder.path):
            self._loop.stop(*stop, lost=[])

    def supervise(self) -> None:
        self._loop.run(self._started)
        self._leave()

    def _leave(self) -> None:
        watchdog.remove_sockets(self._resources.socket_path)
        self._resources.dismiss_watchdog()

    # Requests, each on a thread of its own.

    def serve(self, listener: socket.socket) -> None:
        handlers: Handlers = {
            "prepare": self._prepare,
            "contact": self._contact,
            "start": self._start,
            "abandon": lambda: self._go.put(None),
            "stop": lambda reason, grace, lost: self._loop.stop(reason, grace, lost),
            "advise": self._advise,
            "unfollow": lambda: self._loop.unfollow(),
            "stacks": lambda: {"stacks": self._member.runner.stacks()},
            "ranks": lambda depth: (ranks := self._member.runner.ranks) and ranks.survey(depth),
            "pauses": lambda: {"pauses": attempt.breakpoints.paused() if (attempt := self._loop.attempt) else []},
            "type": lambda keys: attempt.type(bytes.fromhex(keys)) if (attempt := self._loop.attempt) else None,
            "resize": lambda size: attempt.resize(size) if (attempt := self._loop.attempt) else None,
        }
        serve_all(listener, handlers)

    def _prepare(
        self, spec: Spec, params: NodeParams, workspace: str, cwd: str, in_allocation: bool, warnings: list[str]
    ) -> None:
        self._in_allocation, self._warnings = in_allocation, warnings
        self._folder.create(spec)
        self._member = Member(self._folder, self._resources, spec, params, workspace, cwd)
        self._loop = Loop(self._member)
        self._member.runner.prepare()

    def _contact(self) -> dict[str, Any]:
        return {"contact": self._member.contact, "warnings": self._warnings + self._member.runner.warnings}

    def _start(self, contacts: dict[str, Contact], waited: float) -> None:
        self._go.put((contacts, waited))
        self._started.wait()

    def _advise(self, advice: Advice) -> dict[str, Any]:
        peering, readiness = self._member.peering, self._member.readiness
        if peering:
            peering.learn(advice["moved"])
        if readiness and advice["supplies"]:
            readiness.supply(advice["supplies"])
        self._loop.advise(advice)
        return {"moved": peering.moved if peering else None}
