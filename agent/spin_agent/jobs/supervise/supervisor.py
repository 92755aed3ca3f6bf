"""The process that owns one job on one node, from `prepare` to the verdict.

`Consensus` makes the decisions, `Runner` runs the command and `Recorder` saves the job's state. This module connects
them. One thread owns the consensus and the heartbeats. The request and runner threads pass it work through a queue, so
it never waits for them.

A job's first supervisor is forked at the agent's request. A successor to one that has died starts from the record.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import queue
import shutil
import socket
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from spin_agent.jobs import membership
from spin_agent.jobs.folder import JobFolder, first_plan, first_state
from spin_agent.jobs.output import diagnosis
from spin_agent.jobs.run import command_lines
from spin_agent.jobs.run.attempt import Attempt
from spin_agent.jobs.run.runner import Runner
from spin_agent.jobs.supervise import claims, forkserver, watchdog
from spin_agent.jobs.supervise.consensus import CANDIDATES, Consensus, Phase
from spin_agent.jobs.supervise.heartbeats import Heartbeats, raise_descriptor_limit
from spin_agent.jobs.supervise.memory import Revival
from spin_agent.jobs.supervise.recorder import Recorder
from spin_agent.jobs.supervise.rejoin import handover
from spin_agent.jobs.supervise.rejoin.peering import Peering
from spin_agent.jobs.supervise.resources import Resources
from spin_agent.jobs.troubles import Troubles
from spin_agent.links import peers
from spin_agent.shared.jobs import (
    AttemptPlan,
    Contact,
    HaltReason,
    Login,
    NodeParams,
    Outcome,
    Spec,
    State,
    WaitingFor,
    may_rejoin,
)
from spin_agent.shared.operations.outages import Advice
from spin_agent.shared.paths import runtime_dir
from spin_agent.shared.rpc import Handlers, in_background, listen_privately, serve_all
from spin_agent.system import network, processes

if TYPE_CHECKING:
    from spin_agent.jobs.supervise.rejoin.readiness import Readiness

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
    supervisor.run()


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
    def __init__(self, folder: JobFolder, resources: Resources) -> None:
        self._folder, self._resources = folder, resources
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._go: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._troubles = Troubles()
        self._recorded = threading.Event()
        self._heartbeats: Heartbeats | None = None
        self._peering: Peering | None = None  # only in a job that a member may come back to
        self._readiness: Readiness | None = None  # only in a successor
        self._on_end_wait: WaitingFor | None = None
        self._attempt: Attempt | None = None
        self._concluding = False

    # Requests, each on a thread of its own.

    def serve(self, listener: socket.socket) -> None:
        handlers: Handlers = {
            "prepare": self._prepare,
            "start": self._start,
            "abandon": lambda: self._go.put(False),
            "contact": self._contact,
            "stop": self._stop,
            "advise": self._advise,
            "unfollow": lambda: self._hand_over(self._consensus.controller_left),
            "stacks": lambda: {"stacks": self._runner.stacks()},
            "ranks": lambda depth: self._runner.ranks and self._runner.ranks.survey(depth),
            "pauses": lambda: {"pauses": attempt.breakpoints.paused() if (attempt := self._attempt) else []},
            "type": lambda keys: self._attempt.type(bytes.fromhex(keys)) if self._attempt else None,
            "resize": lambda size: self._attempt.resize(size) if self._attempt else None,
        }
        serve_all(listener, handlers)

    def _prepare(
        self, spec: Spec, params: NodeParams, workspace: str, cwd: str, in_allocation: bool, warnings: list[str]
    ) -> None:
        self._in_allocation, self._warnings = in_allocation, warnings
        self._folder.create(spec)
        self._equip(spec, params, workspace, cwd, port=None)
        self._runner.prepare()

    def _contact(self) -> dict[str, Any]:
        return {"contact": self._own_contact(), "warnings": self._warnings + self._runner.warnings}

    def _start(self, contacts: dict[str, Contact], waited: float) -> None:
        self._waited, self._contacts = waited, contacts
        self._go.put(True)
        self._recorded.wait()

    def _stop(self, reason: HaltReason, grace: float | None, lost: list[str]) -> None:
        def stop() -> None:
            self._recorder.state["lost"] = sorted({*self._recorder.state["lost"], *lost})
            self._consensus.request_stop(reason, self._spec["grace"] if grace is None else grace)

        if self._runner.checkpoints:
            self._runner.checkpoints.interrupt()
        self._hand_over(stop)
        if self._readiness:
            self._readiness.close()

    def _advise(self, advice: Advice) -> dict[str, Any]:
        def hear() -> None:
            self._consensus.vouch(advice["unreachable"], advice["attempt"], time.monotonic(), advice["following"])
            if advice["verdict"]:
                self._consensus.told(advice["verdict"])

        if self._peering:
            self._peering.learn(advice["moved"])
        if self._readiness and advice["supplies"]:
            self._readiness.supply(advice["supplies"])
        self._hand_over(hear)
        return {"moved": self._peering.moved if self._peering else None}

    def _hand_over(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)
        if self._heartbeats:
            self._heartbeats.wake()

    # Setting up.

    def take_over(self, earlier: State, kept: dict[str, Any]) -> None:
        """Put this supervisor in the record. `kept` are the parameters that the last one handed over."""
        from spin_agent.jobs.supervise.rejoin import readiness, revival  # here, since the first one needs neither

        folder, resources, own = self._folder, self._resources, membership.read(self._folder.path)
        assert own, "a member without one gets no successor"
        spec, workspace, params = folder.spec(), earlier["workspace"], own["params"]
        params.update(kept)  # type: ignore[typeddict-item]
        spec["master_addresses"] = own["master_addresses"]
        known_as = own["contacts"].get(params["name"])
        self._equip(
            spec, params, workspace, readiness.folder_of(spec, workspace), known_as["port"] if known_as else None
        )
        state = revival.next_state(earlier, folder, self._runner.marker, resources.socket_path)
        self._runner.log_sizes.update(state["log_sizes"])
        if self._runner.checkpoints:
            self._runner.checkpoints.notices.hear(earlier["saves"])
        peering = self._join(own)
        self._readiness = readiness.Readiness(
            *(spec, params, resources.claim, resources.handover, workspace, self._runner, peering, self._troubles),
            on_change=lambda: self._hand_over(lambda: None),
        )
        self._begin(state, revival.revival_of(state, own))
        in_background(self._readiness.run)
        if contact := self._own_contact():
            peering.announce(contact)
        if stop := membership.noted_stop(folder.path):
            self._stop(*stop, [])
            self._read_inbox()  # or the first turn could decide on a restart

    def _equip(self, spec: Spec, params: NodeParams, workspace: str, cwd: str, port: int | None) -> None:
        self._spec, self._params, self._me, self._workspace = spec, params, params["name"], workspace
        members, resources = spec["members"], self._resources
        if params["pem"] and self._me not in members[CANDIDATES : spec["size"]]:  # this node may become the coordinator
            login = params["login"] or Login(env={}, limits={}, umask=None, definitions="", warnings=[])
            # Only the supervisor needs the raised limit. The command keeps the original one.
            params["login"] = {**login, "limits": {**raise_descriptor_limit(len(members)), **login["limits"]}}
        self._runner = Runner(
            spec,
            params,
            self._folder,
            workspace,
            cwd,
            f"{resources.socket_path}.stacks",
            resources.pipe,
            self._troubles,
        )
        in_background(self._do_work)  # start now, since the job may later use up the node's threads
        if params["pem"]:
            credentials, ports = peers.credentials(params["pem"]), spec["peer_ports"]
            self._heartbeats = heartbeats = Heartbeats(
                credentials, spec["id"], self._me, members, ports, spec["loopback"], self._troubles, port
            )
            if checkpoints := self._runner.checkpoints:
                checkpoints.connect(credentials, lambda: {**heartbeats.contacts, self._me: heartbeats.contact})
                heartbeats.on_call = checkpoints.answer

    def _own_contact(self) -> Contact | None:
        contact, address = self._heartbeats.contact if self._heartbeats else None, self._params["address"]
        return {**contact, "addresses": [address]} if contact and address and not self._spec["loopback"] else contact

    def _join(self, own: membership.Membership) -> Peering:
        self._resources.handover.leave(self._params, self._resources.claim)
        self._peering = Peering(self._spec, self._params, self._folder.path, self._workspace, own, self._troubles)
        if heartbeats := self._heartbeats:
            heartbeats.contacts = own["contacts"]
            heartbeats.on_call = functools.partial(self._peering.answer, heartbeats.on_call)
        return self._peering

    def _begin_first(self) -> None:
        spec, contacts = self._spec, self._contacts
        if self._heartbeats:
            self._heartbeats.contacts = contacts
        if may_rejoin(spec):
            if contact := self._own_contact():
                contacts[self._me] = contact
            own = membership.new(self._params, contacts, spec["master_addresses"], self._in_allocation)
            with self._troubles.noting("it cannot come back after a reboot"):
                membership.write(self._folder.path, own)
            self._join(own)
        state = first_state(spec, self._me, self._workspace, self._runner.marker, self._resources.socket_path)
        self._begin({**state, "waited": self._waited}, None)

    def _begin(self, state: State, revival: Revival | None) -> None:
        self._recorder = Recorder(self._spec, state, self._folder, self._runner, self._troubles)
        plan = first_plan(self._spec)
        if not self._spec["linked"]:
            plan = {**plan, "ranks": [self._me], "spares": []}
        self._consensus = Consensus(self._spec, self._me, plan, time.monotonic(), self._recorder.store, revival)
        self._offer_port()

    # The thread that owns the consensus.

    def run(self) -> None:
        started = False
        with contextlib.suppress(queue.Empty):
            started = self._go.get(timeout=_START_TIMEOUT)
        if started:
            self._begin_first()
            self.supervise()
            return
        _end_descendants()
        if self._folder.state() is None:  # otherwise the job was queued, and the agent records its end
            shutil.rmtree(self._folder.path, ignore_errors=True)
        self._leave()

    def supervise(self) -> None:
        try:
            self._turn()
            self._recorded.set()
            while not self._may_leave():
                self._read_inbox()
                self._turn()
            if self._heartbeats:
                self._heartbeats.leave(1.0)
        except Exception as error:
            self._crash(error)
        self._leave()

    def _may_leave(self) -> bool:
        if not self._recorder.state["over"]:
            return False
        if self._spec["on_end"] and not self._consensus.may_leave():
            # It may stay for long, to tell absent members that on_end has run. It holds nothing, and `clean` ends it.
            self._resources.dismiss_watchdog()
            return not os.path.isdir(self._folder.path)
        return self._consensus.may_leave()

    def _leave(self) -> None:
        watchdog.remove_sockets(self._resources.socket_path)
        self._resources.dismiss_watchdog()

    def _crash(self, error: Exception) -> NoReturn:
        """Save the error and exit. The watchdog then ends the job, which must not run unsupervised, and reports it."""
        try:
            self._troubles.add(watchdog.CRASHED, error)
            self._folder.try_to_save({**self._recorder.state, "troubles": self._troubles.all()})
        finally:
            os._exit(1)

    def _read_inbox(self) -> None:
        timeout = self._consensus.beat / 2 if self._consensus.is_calm else 0.05
        with contextlib.suppress(queue.Empty):
            if self._heartbeats:
                for status in self._heartbeats.wait(timeout):
                    self._consensus.receive(status, time.monotonic())
                for member in self._heartbeats.refusals():
                    self._consensus.refused(member)
            else:
                self._inbox.get(timeout=timeout)()
            while True:
                self._inbox.get_nowait()()

    def _turn(self) -> None:
        consensus = self._consensus
        consensus.paused = bool(self._attempt and self._attempt.breakpoints.paused())
        if self._attempt:
            consensus.last_output = max(consensus.last_output, self._attempt.last_output, self._runner.restoring_at)
            self._attempt.watch_memory(at_most_every=consensus.beat / 4)
            if self._runner.ranks and self._spec["hang_timeout"]:
                consensus.last_progress = self._runner.ranks.last_progress()
        lacks = self._readiness.lacks if self._readiness else None
        consensus.lacks = lacks if lacks in (None, "secrets", "gpus") else "nodes"
        was_halted = consensus.halt
        messages = consensus.advance(time.monotonic())
        if consensus.halt and not was_halted:
            self._offer_port()
        self._recorder.update(
            consensus, lacks, self._on_end_wait if lacks == "secrets" and self._on_end_wait else consensus.waiting_for
        )
        if self._heartbeats:
            for member, status in messages:
                self._heartbeats.post(member, status)

        if consensus.phase is Phase.RUNNING and self._attempt is None:
            self._attempt = self._runner.open(consensus.plan["attempt"])
            self._work.put(functools.partial(self._run_attempt, self._attempt, consensus.plan))
        elif consensus.phase is Phase.ENDING and consensus.halted_by and self._attempt:
            self._attempt.halt(consensus.halted_by)
        elif consensus.phase is Phase.OVER and not self._concluding:
            self._concluding = True
            self._work.put(self._conclude)

    def _cleared(self) -> None:
        self._attempt = None
        self._offer_port()
        self._consensus.cleared()

    def _offer_port(self) -> None:
        if self._spec["restarts"]:
            with self._troubles.noting("it found no free port for a restart"):
                self._consensus.port = network.master_port(self._spec["peer_ports"], avoid=self._consensus.plan["port"])

    # The runner's thread.

    def _do_work(self) -> None:
        try:
            while True:
                self._work.get()()
        except Exception as error:
            self._hand_over(functools.partial(self._crash, error))

    def _run_attempt(self, attempt: Attempt, plan: AttemptPlan) -> None:
        def report(result: Outcome, when: float) -> None:
            self._hand_over(lambda: self._consensus.exited(result, when, time.monotonic()))

        attempt.on_failing = lambda: self._hand_over(lambda: self._consensus.failing(time.monotonic()))
        self._runner.run(attempt, plan, lambda: self._consensus.grace, report)
        self._hand_over(self._cleared)

    def _conclude(self) -> None:
        verdict, members, script = self._consensus.verdict, self._spec["members"], self._spec["on_end"]
        self._runner.gather_saves(self._consensus.plan, verdict)
        # If the nodes are not linked, each decides for itself, so only the first runs on_end.
        if script and verdict and self._consensus.runs_on_end and (self._spec["linked"] or self._me == members[0]):
            with self._troubles.noting("on_end did not run to its end"):
                self._await_readiness()
                self._runner.run_on_end(script, verdict)
        if self._readiness:
            self._readiness.close()
        if self._readiness or not self._runner.log_sizes:
            _end_descendants()
        with self._troubles.noting("its GPUs could not be released early"):
            claims.release(self._resources.claim)
        self._hand_over(lambda: self._recorder.close(self._consensus))

    def _await_readiness(self) -> None:
        """on_end often needs a secret, such as a webhook's address, so it waits for them as an attempt would."""
        if self._readiness:
            limit = self._spec["rejoin_within"]
            self._on_end_wait = WaitingFor(what="secrets", nodes=[self._me], until=time.monotonic() + limit)
            self._readiness.finish(limit)


def _end_descendants() -> None:
    """End whatever `activate` left behind on a node that never ran the command."""
    processes.end("", time.monotonic, os.getpid())
