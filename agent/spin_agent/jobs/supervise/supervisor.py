"""The process that owns one job on one node, from `prepare` to the verdict.

`Consensus` makes the decisions and `Runner` runs the command. This module connects them and saves the job's state.
One thread owns the consensus and the heartbeats. The request and runner threads pass it work through a queue, so it
never waits for them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import queue
import shutil
import signal
import socket
import threading
import time
from typing import Any, Callable, NoReturn

from spin_agent.jobs.folder import JobFolder, first_plan, first_state
from spin_agent.jobs.output import diagnosis
from spin_agent.jobs.run import command_lines
from spin_agent.jobs.run.attempt import Attempt
from spin_agent.jobs.run.runner import Runner
from spin_agent.jobs.supervise import claims, forkserver, watchdog
from spin_agent.jobs.supervise.consensus import CANDIDATES, Consensus, Phase
from spin_agent.jobs.supervise.heartbeats import Heartbeats, raise_descriptor_limit
from spin_agent.jobs.supervise.memory import Memory
from spin_agent.jobs.troubles import Troubles
from spin_agent.links import peers
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import AttemptPlan, Contact, HaltReason, Login, NodeParams, Outcome, Spec
from spin_agent.shared.rpc import Handlers, in_background, serve_all
from spin_agent.system import network, processes

_START_TIMEOUT = 900.0  # seconds to wait for the agent to start or abandon a prepared job


def main() -> None:
    # Do once, before forking, what each supervisor would otherwise load, compile or look up.
    for module in ("ctypes", "encodings.idna", "ipaddress"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    processes.boot_id()
    command_lines.in_command(["sh", "-c", "true"])
    diagnosis.fails_with_a_worker(["torchrun"], {})
    forkserver.serve(_become_supervisor)


def _become_supervisor(paths: list[str], descriptors: list[int]) -> None:
    """The descriptors: the listening control socket, a pipe that is only held open, and the claim on GPUs."""
    (path, socket_path), (listener, _, *claim) = paths, descriptors
    os.dup2(listener, 0)  # the watchdog replaces descriptor 0, so it does not keep the socket open
    os.close(listener)
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # the job would inherit an ignored signal
    pipe = os.pipe()
    dismiss_watchdog = watchdog.fork_under_watchdog(path, output=pipe[0])
    for descriptor in descriptors[1:]:
        os.set_inheritable(descriptor, False)  # under a low `ulimit -n`, Popen cannot find them to close them
    supervisor = Supervisor(JobFolder(path), socket_path, pipe, claim)
    in_background(supervisor.serve, socket.socket(fileno=0))
    supervisor.run()
    with contextlib.suppress(BrokenPipeError):  # the watchdog was killed
        dismiss_watchdog()


class Supervisor:
    def __init__(self, folder: JobFolder, socket_path: str, pipe: tuple[int, int], claim: list[int]) -> None:
        self._folder = folder
        self._pipe = pipe
        self._claim = claim
        self._socket_path = socket_path
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._go: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._troubles = Troubles()
        self._recorded = threading.Event()
        self._heartbeats: Heartbeats | None = None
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
            "stacks": lambda: {"stacks": self._runner.stacks()},
            "type": lambda keys: self._attempt.type(bytes.fromhex(keys)) if self._attempt else None,
            "resize": lambda size: self._attempt.resize(size) if self._attempt else None,
        }
        serve_all(listener, handlers)

    def _prepare(self, spec: Spec, params: NodeParams, workspace: str, cwd: str) -> None:
        self._spec, self._me, self._workspace = spec, params["name"], workspace
        members = spec["members"]
        if params["pem"] and self._me not in members[CANDIDATES : spec["size"]]:  # this node may become the coordinator
            login = params["login"] or Login(env={}, limits={}, umask=None, definitions="", warnings=[])
            # Only the supervisor needs the raised limit. The command keeps the original one.
            params["login"] = {**login, "limits": {**raise_descriptor_limit(len(members)), **login["limits"]}}
        self._folder.create(spec)
        self._runner = Runner(
            spec, params, self._folder, workspace, cwd, f"{self._socket_path}.stacks", self._pipe, self._troubles
        )
        self._runner.prepare()
        in_background(self._do_work)  # start now, since the job may later use up the node's threads
        if params["pem"]:
            credentials, ports = peers.credentials(params["pem"]), spec["peer_ports"]
            self._heartbeats = Heartbeats(
                credentials, spec["id"], self._me, members, ports, spec["loopback"], self._troubles
            )
            if checkpoints := self._runner.checkpoints:
                heartbeats = self._heartbeats
                checkpoints.connect(credentials, lambda: {**heartbeats.contacts, self._me: heartbeats.contact})
                heartbeats.on_call = checkpoints.answer

    def _contact(self) -> dict[str, Any]:
        return {"contact": self._heartbeats.contact if self._heartbeats else None, "warnings": self._runner.warnings}

    def _start(self, contacts: dict[str, Contact], waited: float) -> None:
        self._waited = waited
        if self._heartbeats:
            self._heartbeats.contacts = contacts
        self._go.put(True)
        self._recorded.wait()

    def _stop(self, reason: HaltReason, grace: float | None, lost: list[str]) -> None:
        def stop() -> None:
            self._state["lost"] = sorted({*self._state["lost"], *lost})
            self._consensus.request_stop(reason, self._spec["grace"] if grace is None else grace)

        if self._runner.checkpoints:
            self._runner.checkpoints.interrupt()
        self._hand_over(stop)

    def _hand_over(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)
        if self._heartbeats:
            self._heartbeats.wake()

    # The thread that owns the consensus.

    def run(self) -> None:
        started = False
        with contextlib.suppress(queue.Empty):
            started = self._go.get(timeout=_START_TIMEOUT)
        if started:
            try:
                self._supervise()
            except Exception as error:
                self._crash(error)
        else:
            _end_descendants()
            if self._folder.state() is None:  # otherwise the job was queued, and the agent records its end
                shutil.rmtree(self._folder.path, ignore_errors=True)
        watchdog.remove_sockets(self._socket_path)

    def _crash(self, error: Exception) -> NoReturn:
        """Save the error and exit. The watchdog then ends the job, which must not run unsupervised, and reports it."""
        try:
            self._troubles.add(watchdog.CRASHED, error)
            self._state["troubles"] = self._troubles.all()
            self._folder.try_to_save(self._state)
        finally:
            os._exit(1)

    def _supervise(self) -> None:
        plan = first_plan(self._spec)
        self._state = first_state(self._spec, self._me, self._workspace, self._runner.marker, self._socket_path)
        self._state["waited"] = self._waited
        self._folder.try_to_save(self._state)
        if not self._spec["linked"]:
            plan = {**plan, "ranks": [self._me], "spares": []}
        self._consensus = Consensus(self._spec, self._me, plan, time.monotonic(), self._store)
        self._offer_port()
        self._turn()
        self._recorded.set()
        while not (self._state["over"] and self._consensus.may_leave()):
            self._read_inbox()
            self._turn()
        if self._heartbeats:
            self._heartbeats.leave(1.0)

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
        if self._attempt:
            consensus.last_output = max(consensus.last_output, self._attempt.last_output)
            self._attempt.watch_memory(at_most_every=consensus.beat / 4)
        was_halted = consensus.halt
        messages = consensus.advance(time.monotonic())
        if consensus.halt and not was_halted:
            self._offer_port()
        if self._has_news():
            self._save()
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

    def _has_news(self) -> bool:
        consensus, state = self._consensus, self._state
        if consensus.phase is Phase.OVER:
            return False  # the final record follows
        ended_early = consensus.phase is Phase.ENDED and consensus.outcome is not state["outcome"]
        restarted = self._spec["linked"] and consensus.plan["attempt"] != state["plan"]["attempt"]
        troubled = not set(state["troubles"]).issuperset(self._troubles.all())
        return ended_early or restarted or troubled or self._runner.saves != state["saves"]

    def _store(self, memory: Memory) -> bool:
        state: Any = {**self._state, "memory": memory}
        if is_stored := self._folder.try_to_save(state):
            self._state = state
        elif memory["vote"]:
            self._troubles.add("it could not vote for a restart", AgentError("a vote must first be on its disk"))
        return is_stored

    def _save(self, over: bool = False) -> bool:
        consensus, state = self._consensus, self._state
        if self._spec["linked"]:
            state["plan"] = consensus.plan
        state["outcome"], state["verdict"] = consensus.outcome, consensus.verdict
        state["outcome_time"] = time.time() - (time.monotonic() - consensus.outcome_time)
        state["log_sizes"], state["saves"] = dict(self._runner.log_sizes), self._runner.saves
        state["over"], state["ended"] = over, time.time() if over else None
        state["troubles"] += [trouble for trouble in self._troubles.all() if trouble not in state["troubles"]]
        return self._folder.try_to_save(state)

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
                self._runner.run_on_end(script, verdict)
        if not self._runner.log_sizes:
            _end_descendants()
        with self._troubles.noting("its GPUs could not be released early"):
            claims.release(self._claim)
        self._hand_over(lambda: self._save(over=True))


def _end_descendants() -> None:
    """End whatever `activate` left behind on a node that never ran the command."""
    processes.end("", time.monotonic, os.getpid())
