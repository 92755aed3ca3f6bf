"""A job on one node, from its submission until its supervisor has it. Every job starts this way.

The members go through these steps together, with a barrier after each:

    staged     a small push that came with the job is staged. Then each applies it.
    accepted   the snapshot is the right one, an isolated job has its folder, and the job is in the GPU queue.
               The leader fixes its place in all the queues, and picks the master port.
    ready      only for a job that waits: its needs have succeeded, and its GPUs are claimed.
    prepared   a supervisor has all that it needs to run the command. The leader's decision starts the job.

Until that last decision nothing has run anywhere, so a job starts on all of its nodes or on none. A job that waits is
recorded after `accepted`, and goes on without the controller. It has no thread until its turn comes, and outlasts its
agent (see adoption.py). Its secrets are only ever in memory.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, NamedTuple, TypedDict, cast

from spin_agent.jobs.folder import JobFolder, first_state, running_in, this_process
from spin_agent.jobs.keepalive import Keepalive
from spin_agent.jobs.run import launchers, setup
from spin_agent.jobs.submit import isolation, queue_records, rehearsal
from spin_agent.jobs.submit.barrier import Barrier, Board, CalledOff, unstarted
from spin_agent.jobs.submit.gpu_queue import GpuQueue, QueueEntry
from spin_agent.jobs.supervise import control
from spin_agent.jobs.supervise.claims import Claim
from spin_agent.jobs.supervise.presence import CANDIDATES
from spin_agent.jobs.troubles import Troubles, explain
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Cause, Contact, Need, State, Verdict, fault
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.operations.start import CALLED_OFF, OUTDATED, Accepted, Submission
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.verdict import STOPPED_EXIT_CODE
from spin_agent.sync import job_code, small_push
from spin_agent.sync.workspace import Workspace
from spin_agent.system import network


class Ending(TypedDict):
    """What a node tells a job about another that it needs."""

    verdict: Verdict | None  # None until that one is over
    last_place: int  # a place in the GPU queue that is not ahead of it


class Dependencies(NamedTuple):
    """What a pending job uses of its agent."""

    node_paths: NodePaths
    queue: GpuQueue
    keepalive: Keepalive
    socket: Callable[[], str]  # where a queued job can be stopped
    ending: Callable[[str], Ending]


class PendingJob:
    def __init__(self, agent: Dependencies, board: Board, submission: Submission) -> None:
        self.spec, self._params = submission["spec"], submission["params"]
        self._agent, self._board, self._submission = agent, board, submission
        self._me = self._params["name"]
        self._barrier = Barrier(board, self.spec, self._me, self._params["pem"], submission["contacts"])
        self._is_rank, self._is_leader = self._me in self._barrier.ranks, self._me == self._barrier.leader
        self._folder = JobFolder.of(agent.node_paths, self.spec["id"])
        self._workspace = Workspace(agent.node_paths.resolve(self.spec["workdir"]))
        self._socket = agent.node_paths.socket(self.spec["id"])
        self._accepted = Accepted(unseen=[], warnings=[], mismatch=None, pushed=None)
        self._entry: QueueEntry | None = None
        self._claim: Claim | None = None
        self._state: State | None = None  # of a job that waits
        self._stop_grace: float | None = None
        self._wake: Callable[[], object] = lambda: None
        self.needs = list(self.spec["needs"]) if self._is_rank else []  # those that have yet to succeed

    def accept(self, own_contact: Contact | None, payload: bytes) -> Accepted:
        """Start the job; or, if it waits, record it, for `park` to go on with."""
        if self._submission["assumed"]:
            self._barrier.timeout = 0  # the remembered routes may be wrong, and the controller can test them again
        try:
            self._board.check()
            self._check_and_queue(own_contact, payload)
            self._barrier.timeout = self.spec["lost_after"]
            if self.spec["waits"]:
                self._record(own_contact)
            else:
                self._accepted["warnings"] += self._start()
        except CalledOff as off:
            self.give_up(off.verdict)
            raise self._explain(off.verdict) from None
        except Exception as error:
            self.give_up(self.failure(error))
            raise
        return self._accepted

    def start_in_turn(self) -> None:
        try:
            self._board.check()
            # This can take days, so the leader spends only one thread on it.
            self.spec["master_port"] = self._barrier.agree("ready", True, lambda _: self._free_port(), threads=1)
            queue_records.remove(self._folder)  # from here on, another agent could not tell what has happened
            self._start()
        except CalledOff as off:
            self.give_up(off.verdict)
        except Exception as error:
            self.give_up(self.failure(error))

    def stop(self, grace: float | None) -> None:
        self._stop_grace = grace
        self._board.call_off(unstarted(self.spec, self._me, STOPPED_EXIT_CODE, None, failed=False))

    def fail(self, error: Exception) -> None:
        self._board.call_off(self.failure(error))

    def failure(self, error: Exception) -> Verdict:
        cause: Cause = {"node": self._me, **fault("setup", "start", f"it could not start: {explain(error)}")}
        return unstarted(self.spec, self._me, 127 if AgentError.of(error).code == "127" else 125, cause)

    def give_up(self, verdict: Verdict) -> None:
        """An isolated folder stays, since nodes that share this disk may still run the job in it."""
        troubles = Troubles()
        with troubles.noting("its place in the queue could not be given up"):
            if self._entry:
                self._agent.queue.leave(self._entry)
            if self._claim:
                self._claim.close()
            control.abandon(self._agent.node_paths, self.spec["id"])
        with troubles.noting(job_code.STILL_THERE):
            job_code.leave(self._workspace, self.spec, self._me)
        self._barrier.give_up(verdict, tell=self._state is not None)
        if self._state:
            queue_records.remove(self._folder)
            self._state["troubles"] = troubles.all()
            self._state["verdict"] = verdict if self._is_rank else None
            self._state["over"], self._state["ended"] = True, time.time()
            self._folder.try_to_save(self._state)

    # Until the job is accepted.

    def _check_and_queue(self, own_contact: Contact | None, payload: bytes) -> None:
        spec, node_paths, assumed = self.spec, self._agent.node_paths, self._submission["assumed"]
        workspace = Workspace(node_paths.resolve(spec["workdir"]))
        if assumed and assumed["contact"] != own_contact:
            raise AgentError("its addresses have changed", code=OUTDATED)
        self._push(payload)
        if assumed:
            if workspace.pushed.read().snapshot != spec["snapshot"] or workspace.defect():
                raise AgentError("it holds another snapshot", code=OUTDATED)
            if (script := assumed["setup"]) and setup.is_needed(workspace, script["run"], script["when"]):
                raise AgentError("`setup` is due", code=OUTDATED)
            if spec["isolate"]:  # so that no node makes a large copy in vain
                self._barrier.agree("checked", True, all)

        self._accepted["unseen"] = isolation.prepare(workspace, spec, self._submission["shared_folders"], node_paths)
        if spec["waits"] and not (spec["needs"] or spec["frozen"]):  # that was done as it was frozen
            self._accepted["warnings"] += rehearsal.check_command(spec, self._params, workspace)
        self._make_entry(workspace)
        for need in spec["needs"] if self._is_rank else ():
            # GPUs are kept for this job while it waits, so a job that is ahead of its need must not stand behind it.
            self._agent.queue.advance_to(self._ask_about(need)["last_place"])
        queued = self._queued
        proposal = self._agent.queue.join(queued) if queued else 0
        place, port = self._barrier.agree("accepted", proposal, lambda all_: (max(all_.values()), self._free_port()))
        if queued:
            self._agent.queue.settle(queued, place)
        spec["master_port"] = port
        self._accepted["mismatch"] = launchers.warning(spec) if self._is_leader else None

    def _make_entry(self, workspace: Workspace) -> None:
        spec = self.spec
        if spec["gpus"] or (spec["per_node"] and self._is_rank):
            env = rehearsal.gpu_environment(spec, self._params, workspace) if spec["gpus"] else {}
            self._entry = QueueEntry(spec, env, self._agent.node_paths, self._agent.queue.ids)

    @property
    def _queued(self) -> QueueEntry | None:
        return self._entry if self._entry and self._entry.count and self._is_rank else None

    def _push(self, payload: bytes) -> None:
        node_paths, push = self._agent.node_paths, self._submission["push"]
        if push is None:
            return
        workdir = self.spec["workdir"]
        with small_push.staged(node_paths, workdir, push, payload, lambda root: running_in(node_paths, root)) as staged:
            shares_disks = self._barrier.agree("staged", staged.shared, lambda shared: any(shared.values()))
            self._accepted["pushed"] = staged.apply()
        if shares_disks:  # another node may be applying it for this one
            self._barrier.agree("applied", True, all)

    def _record(self, own_contact: Contact | None) -> None:
        workspace = self._agent.node_paths.resolve(self.spec["workdir"])
        state = first_state(self.spec, self._me, workspace, os.urandom(8).hex(), self._agent.socket())
        state["queued"] = True
        self._folder.create(self.spec)
        self._folder.save(state)
        self._state = state
        queue_records.write(self._folder, self._submission, own_contact, self._entry.place[0] if self._entry else 0)
        self._agent.keepalive.hold(self.spec["id"], self._supplies())

    def _supplies(self) -> Supplies:
        params = self._params
        return Supplies(secrets=params["secrets"], base_env=params["base_env"] if params["has_given_env"] else None)

    def _explain(self, verdict: Verdict) -> AgentError:
        """What to tell the controller, which hears from every member."""
        cause = verdict["cause"]
        if cause is None:
            return AgentError("the job was stopped before it started", code=CALLED_OFF)
        if verdict["decider"] != self._me:
            return AgentError(f"the job could not start on {cause['node']}: {cause['message']}", code=CALLED_OFF)
        text, next_step = f"{cause['node']} was lost: {cause['message']}", "`spinctl doctor` checks the network."
        return AgentError(text, next_step, "node-lost" if self._barrier.timeout else OUTDATED)

    # Waiting.

    def adopt(self, state: State) -> None:
        """Take over the record of a dead agent's job."""
        state["supervisor"], state["socket"] = this_process(), self._agent.socket()
        self._state = state
        self._folder.try_to_save(state)

    def queue_again(self, place: int) -> None:
        self._make_entry(Workspace(self._agent.node_paths.resolve(self.spec["workdir"])))
        if queued := self._queued:
            self._agent.queue.join(queued)
            self._agent.queue.settle(queued, place)
        self._agent.keepalive.hold(self.spec["id"], self._supplies())

    def park(self, wake: Callable[[], object]) -> None:
        """Wait, with no thread. `wake` is called, perhaps twice, when it is time for `start_in_turn`."""
        self._wake = self._board.on_call_off = wake
        if self._board.called_off:
            wake()
        elif not self.needs:
            self._await_devices()

    def check_needs(self) -> bool:
        """Return whether a parked job still waits for any. While it does, this must be called now and then."""
        try:
            self._board.check()
            while self.needs and self._has_succeeded(self.needs[0]):
                del self.needs[0]
        except CalledOff as off:
            self._board.call_off(off.verdict)
        except Exception as error:
            self.fail(error)
        if not self.needs:
            self._await_devices()
        return bool(self.needs) and not self._board.called_off

    def _ask_about(self, need: Need) -> Ending:
        if self._me in need["members"]:
            return self._agent.ending(need["id"])
        return cast(Ending, self._barrier.ask(need["members"][0], need["contact"], "ending", job=need["id"]))

    def _has_succeeded(self, need: Need) -> bool:
        ended = self._ask_about(need)["verdict"]
        if ended and ended["state"] != "succeeded":
            blamed = ended["cause"]
            message = f"it needs {need['name']} (job {need['id']}), which {'failed' if blamed else 'was stopped'}"
            found = fault(blamed["kind"] if blamed else "exit", "need", message)
            cause: Cause = {"node": blamed["node"] if blamed else self._me, **found}
            raise CalledOff(unstarted(self.spec, self._me, ended["exit_code"], cause, failed=False))
        return ended is not None

    def _await_devices(self) -> None:
        def granted(claim: Claim) -> None:
            self._claim = claim
            self._wake()

        if queued := self._queued:
            queued.refused = self.fail
            self._agent.queue.await_grant(queued, granted)
        else:
            self._wake()

    # Starting.

    def _start(self) -> list[str]:
        """Return the supervisor's warnings."""
        if self._entry and self._claim is None:
            self._claim = self._agent.queue.claim_now(self._entry)
        job_code.enter(self._workspace, self.spec, self._me)
        control.prepare(self._agent.node_paths, self.spec, self._params, self._claim)
        prepared = control.ask(self._socket, "contact")
        contact = prepared["contact"]
        if contact and self._params["address"] and not self.spec["loopback"]:
            contact["addresses"] = [self._params["address"]]
        contacts = self._commit(contact)
        waited = time.time() - self._state["started"] if self._state else 0.0
        control.ask(self._socket, "start", contacts=contacts, waited=waited)
        return list(prepared["warnings"])

    def _commit(self, contact: Contact | None) -> dict[str, Contact]:
        """The last barrier. Returns the contacts of the supervisors that this node's must be able to call."""
        members, size = self.spec["members"], self.spec["size"]
        coordinators = {*members[: min(size, CANDIDATES)], *members[size:]}  # only these can come to call everyone
        if not self._is_leader:
            self._board.post("prepared", contact)
            key = "all contacts" if self._me in coordinators else "coordinators' contacts"
            # The leader may be starting this very moment, so a stop must now wait, and go to the supervisor.
            return dict(self._barrier.read(self._barrier.leader, key, stoppable=False))
        contacts = {self._me: contact, **self._barrier.read_all("prepared", members[1:])}
        self._board.check()
        self._board.post("all contacts", contacts)
        self._board.post("coordinators' contacts", {name: contacts[name] for name in coordinators & contacts.keys()})
        return contacts

    def pass_stop_on(self) -> None:
        """Hand the supervisor a stop that came too late to keep the job from starting."""
        if self._board.called_off and self._board.called_off["state"] == "stopped":
            with contextlib.suppress(AgentError):
                control.ask(self._socket, "stop", reason="stopped", grace=self._stop_grace, lost=[])

    def _free_port(self) -> int:
        return 0 if self.spec["role"] == "setup" else network.master_port(self.spec["peer_ports"])
