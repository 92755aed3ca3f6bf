"""One sweep on this node: connects its member's decisions to the disk, the other nodes and the trials' jobs."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable, NamedTuple

from spin_agent.jobs import lease
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.submit import isolation
from spin_agent.jobs.submit.gpu_queue import SHORTAGE
from spin_agent.jobs.supervise import shapes
from spin_agent.jobs.sweeps import summaries
from spin_agent.jobs.sweeps.folder import Journal, Membership, SweepFolder
from spin_agent.jobs.sweeps.ledger import Run
from spin_agent.jobs.sweeps.member import Member, Status, Timing
from spin_agent.jobs.sweeps.planner import Report, Rules
from spin_agent.jobs.sweeps.shares import Want
from spin_agent.jobs.sweeps.trial import Hooks, TrialWatcher
from spin_agent.links import peers
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, NodeParams, Spec, trial_id
from spin_agent.shared.loopback import LOOPBACK
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.operations.start import Submission
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import in_background
from spin_agent.shared.sweeps import Definition, Order, Summary, parameters_of
from spin_agent.shared.trial_commands import with_parameters
from spin_agent.sync.workspace import Workspace

_CALL_TIMEOUT = 5.0
_TIME_TO_DIE = (
    5.0  # seconds beyond the grace, for a supervisor to notice that its lease has lapsed and for KILL to work
)
_REPORT = {"capacity": int, "endings": list, "rungs": list, "round": int, "stop": bool, "snapshot": (str, type(None))}
_OPTIONAL = (dict, type(None))
_STATUS = {
    "length": int,
    "first": int,
    "decrees": list,
    "report": _REPORT,
    "has_quorum": bool,
    "can_store": bool,
    "vote": _OPTIONAL,
    "proposal": _OPTIONAL,
}


class Host(NamedTuple):
    """What a driver uses of its agent."""

    node_paths: NodePaths
    lock: threading.Condition  # held for every method of a driver, and notified when a ledger has grown
    submit: Callable[[Submission], object]


class Driver:
    def __init__(self, host: Host, folder: SweepFolder, membership: Membership, contacts: dict[str, Contact]) -> None:
        """`contacts` are shared with the other sweeps on these nodes, and are kept up to date."""
        self.folder, self.membership, self.definition = folder, membership, folder.definition()
        self.spec = spec = self.definition["spec"]
        self.order = folder.order(spec)
        self.supplies: Supplies | None = None
        self.capacity = 0
        self.demand = (*membership["devices"], spec["gpus"])  # equal for sweeps that wait for the same thing here
        self.contacts = contacts
        self._host, self._me = host, membership["params"]["name"]
        self._journal = journal = Journal(folder, self.definition)
        self.ledger = journal.ledger
        halving, timing = self.definition["halving"], _timing(self.definition)
        rules = Rules(
            spec["members"], self.definition["workers"], spec["size"], halving["maximize"] if halving else None
        )
        self._member = Member(rules, timing, self._me, self.ledger, journal.vote, journal.storage, time.monotonic())
        self._is_sweep = self.definition["kind"] == "sweep"
        self._lease = lease.read(host.node_paths.jobs, folder.id)
        self._trials: dict[tuple[int, int], TrialWatcher] = {}  # by trial and run
        self._calls = 0
        self.is_busy = True  # whether it must take a step now and then

    @property
    def lacks_supplies(self) -> bool:
        return self.supplies is None and bool(self.spec["secrets"] or self.membership["params"]["has_given_env"])

    @property
    def is_at_rest(self) -> bool:
        return self.ledger.is_at_rest and not (self.is_busy or self._trials or self._calls)

    @property
    def is_stopped(self) -> bool:
        return summaries.is_stopped(self.ledger, self.order)

    def want(self) -> Want:
        ledger, spec = self.ledger, self.spec
        can_take = ledger.is_placing and self._member.has_quorum and self._me not in ledger.excluded
        can_take = can_take and not (self.is_stopped or self.lacks_supplies)
        # Without a quorum the ledger may never hear that a trial has ended, and its place is free all the same.
        mine = len(ledger.on(self._me)) if self._member.has_quorum else self._count_running()
        runs = mine + (ledger.waiting if can_take else 0)
        return Want(self.folder.id, self.membership["devices"], spec["gpus"] or 1, min(runs, spec["per_node"] or runs))

    def summary(self) -> Summary:
        summary = summaries.summarise(self.definition, self.ledger, self.order, self._me)
        if self.is_busy or not self.ledger.is_at_rest:
            summary["runs_here"] = self._count_running()
            summary["lacks"] = "secrets" if self.lacks_supplies else None if self._member.has_quorum else "quorum"
        summary["problem"] = self._journal.problem
        return summary

    def _count_running(self) -> int:
        return sum(trial.ending is None for trial in self._trials.values())

    def take_order(self, order: Order) -> None:
        if (order["round"], order["stop"]) >= (self.order["round"], self.order["stop"]):
            self.order = order
            self.step()

    def step(self) -> None:
        length, now = self.ledger.length, time.monotonic()
        self._member.report = self._report()
        due = self._member.advance(now, time.time())
        if self._is_sweep and self._member.lease > self._lease + (0.1 if self._lease > now + 1 else 0):
            with contextlib.suppress(OSError, AgentError):  # then no trial starts, and those that run will end
                lease.renew(self._host.node_paths.jobs, self.folder.id, self._member.lease)
                self._lease = self._member.lease
        for name in due:
            self._calls += 1
            try:
                in_background(self._call, name, self._member.status_for(name))
            except (RuntimeError, OSError):  # no thread can be started, or the journal cannot be read
                self._calls -= 1
                self._member.answered(name, None, now)
        self._follow_ledger()
        self.is_busy = self._member.is_busy(now) or bool(self._trials)
        if self.ledger.length != length:
            self._host.lock.notify_all()

    # Other members.

    def answer(self, sender: str, status: Status, wants_secrets: bool) -> dict[str, Any]:
        shapes.check(status, _STATUS)
        self._member.receive(sender, status, time.monotonic())
        self.step()
        self._host.lock.notify_all()
        secrets = self.supplies["secrets"] if self.supplies and wants_secrets else None
        return {"status": self._member.status_for(sender), "secrets": secrets}

    def _call(self, name: str, status: Status) -> None:
        params, reply = self.membership["params"], None
        wants_secrets = self.lacks_supplies and not params["has_given_env"]
        try:
            with contextlib.suppress(OSError, AgentError, RuntimeError):
                own = self.contacts[self._me]
                arguments = {
                    "sweep": self.folder.id,
                    "sender": own,
                    "status": status,
                    "token": self.spec["token"],
                    "wants_secrets": wants_secrets,
                }
                credentials = peers.credentials(params["pem"] or "")
                found = peers.call(credentials, self.contacts[name], _CALL_TIMEOUT, "sweep", **arguments)
                shapes.check(found, {"status": _STATUS, "secrets": _OPTIONAL})
                reply = found
        finally:
            with self._host.lock:
                self._calls -= 1
                if reply and reply["secrets"] and reply["secrets"].keys() == set(self.spec["secrets"]):
                    self.supplies = Supplies(secrets=reply["secrets"], base_env=None)
                self._member.answered(name, reply["status"] if reply else None, time.monotonic())
                self.step()
                self._host.lock.notify_all()

    def _report(self) -> Report:
        trials, order = self._trials.items(), self.order
        return Report(
            capacity=0 if self.is_stopped or self.lacks_supplies else self.capacity,
            endings=[(index, run, trial.ending) for (index, run), trial in trials if trial.ending],
            rungs=[
                (index, run, trial.rungs)
                for (index, run), trial in trials
                if trial.rungs and not self.ledger.has_rung(index, len(trial.rungs) - 1)
            ],
            round=order["round"],
            stop=order["stop"],
            snapshot=order["code"]["snapshot"],
        )

    # Trials.

    def _follow_ledger(self) -> None:
        runs = {(index, run.number): run for index, run in self.ledger.on(self._me).items()}
        for key, run in runs.items():
            if key not in self._trials:
                self._begin(key[0], run)
        for key, trial in list(self._trials.items()):
            if key not in runs and trial.ending:
                del self._trials[key]
            elif key not in runs or self.is_stopped or not self.ledger.is_wanted(runs[key]):
                trial.stop(self.order["grace"] if self.is_stopped else None)

    def _begin(self, index: int, run: Run) -> None:
        spec = self._spec_of(index, run)
        folder = JobFolder.of(self._host.node_paths, spec["id"])
        trial = TrialWatcher(
            self.definition, spec, run.number, folder, self._me, Hooks(self._may_start, self._submit, self._on_news)
        )
        if self.is_stopped or not self.ledger.is_wanted(run):
            trial.stop(self.order["grace"])
        with contextlib.suppress(RuntimeError):  # no thread can be started; the next step tries again
            in_background(trial.run)
            self._trials[index, run.number] = trial

    def _spec_of(self, index: int, run: Run) -> Spec:
        spec, code, is_alone = self.spec, self.order["code"], len(run.nodes) == 1
        if self._is_sweep:
            job = trial_id(self.folder.id, index, run.number)
            spec = with_parameters(spec, index, parameters_of(self.definition["factors"], index))
            spec.update({"id": job, "folder": job, "submitted": run.started, "waits": False})
        return {
            **spec,
            "members": run.nodes,
            "loopback": is_alone or spec["loopback"],
            "steers_nccl": not is_alone and spec["steers_nccl"],
            "master_addresses": {name: LOOPBACK if is_alone else spec["master_addresses"][name] for name in run.nodes},
            "frozen": code["frozen"],
            "snapshot": code["snapshot"],
            "git": code["git"],
        }

    def _may_start(self) -> bool:
        """After a reboot the ledger may be stale. A lease shows that it is not."""
        return not self.lacks_supplies and (not self._is_sweep or time.monotonic() < self._lease)

    def _submit(self, spec: Spec) -> None:
        if self._is_sweep:  # a lease with no end is written only once, and /tmp may have been cleaned since
            with self._host.lock:
                lease.renew(self._host.node_paths.jobs, self.folder.id, self._lease)
        leader, *others = spec["members"]
        contacts = {name: self.contacts[name] for name in others}
        if self._me != leader:
            contacts = {leader: {**self.contacts[leader], "addresses": [spec["master_addresses"][leader]]}}
        stored, supplies = self.membership["params"], self.supplies or Supplies(secrets={}, base_env=None)
        params: NodeParams = {
            **stored,
            "secrets": dict(supplies["secrets"]),
            "base_env": supplies["base_env"],
            "pem": stored["pem"] if others else None,
        }
        folders = params["shared_folders"]
        try:
            self._host.submit(
                Submission(spec=spec, params=params, shared_folders=folders, contacts=contacts, assumed=None, push=None)
            )
        except AgentError as error:
            if error.code == SHORTAGE:  # it has started nowhere
                isolation.discard(Workspace(self._host.node_paths.resolve(spec["workdir"])), spec["folder"])
            raise

    def _on_news(self) -> None:
        with self._host.lock:
            self.step()


def _timing(definition: Definition) -> Timing:
    spec = definition["spec"]
    silence, longest = spec["lost_after"], spec["silence_limit"]
    beat, leases = min(2.0, silence / 6), (min(2 * silence, longest), longest)
    if definition["kind"] == "job":
        return Timing(beat, 15 * beat, silence, leases, None)
    return Timing(beat, beat, silence, leases, spec["grace"] + _TIME_TO_DIE)
