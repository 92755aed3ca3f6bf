"""The controller's requests about sweeps. Those that only read also work on one that another version's agent has."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, Mapping

from spin_agent.jobs import cleaning
from spin_agent.jobs.folder import JobFolder, all_folders, this_process
from spin_agent.jobs.membership import without_secrets
from spin_agent.jobs.submit import isolation, rehearsal
from spin_agent.jobs.submit.gpu_queue import QueueEntry
from spin_agent.jobs.submit.service import StartService
from spin_agent.jobs.supervise import control
from spin_agent.jobs.sweeps import summaries
from spin_agent.jobs.sweeps.folder import Journal, Membership, SweepFolder, all_sweeps
from spin_agent.jobs.sweeps.sweeps import Sweeps, held_as
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Contact, NodeParams, Spec, sweep_of
from spin_agent.shared.operations import sweeps as operations
from spin_agent.shared.operations.jobs import Listing
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.operations.sweeps import Prepared, Removal, Resumed, Trials
from spin_agent.shared.rpc import Handlers
from spin_agent.shared.sweeps import Code, Definition, Order, Summary
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.workspace import Workspace


class SweepService:
    def __init__(self, start: StartService) -> None:
        self.sweeps = Sweeps(start)
        self._start, self._node_paths, self._lock = start, start.node_paths, self.sweeps.lock

    def handlers(self) -> Handlers:
        return {
            **operations.prepare_sweep.served_by(self._prepare),
            **operations.open_sweep.served_by(self._open),
            **operations.abandon_sweep.served_by(self._abandon),
            **operations.resume_sweep.served_by(self._resume),
            **operations.freeze_for_sweep.served_by(self._freeze),
            **operations.order_sweep.served_by(self._order),
            **operations.await_sweep.served_by(self._await),
            **operations.read_trials.served_by(self._read_trials),
            **operations.empty_sweep.served_by(self._empty),
            **operations.remove_sweep.served_by(self._remove),
        }

    def specs(self) -> dict[str, Callable[[], Spec]]:
        """How to read the spec in each sweep's folder."""
        return {folder.path: folder.spec for folder in all_sweeps(self._node_paths)}

    def add_to(self, listing: Listing, project: str, only: list[str] | None) -> None:
        paths = self._node_paths
        for folder in all_sweeps(paths) if only is None else [SweepFolder(paths, name) for name in only]:
            try:
                if folder.exists() and (found := self._describe(folder))[0]["project"] == project:
                    listing["sweeps"][folder.id] = found
            except (OSError, AgentError) as error:
                problem = AgentError.of(error)
                listing["unreadable"].append(f"{problem.cause}. {problem.next_step}")

    def resupply(self, supplies: Mapping[str, Supplies]) -> None:
        with self._lock:
            for sweep, driver in self.sweeps.drivers.items():
                if held_as(sweep) in supplies:
                    self.sweeps.supply(driver, supplies[held_as(sweep)])

    def _describe(self, folder: SweepFolder) -> tuple[Spec, Summary]:
        with self._lock:
            if folder.id not in self.sweeps.drivers and (stored := folder.at_rest()):
                return stored
            with contextlib.suppress(OSError):  # on a full disk it cannot be taken over, and can still be read
                if driver := self.sweeps.get(folder.id):
                    return driver.spec, driver.summary()
        definition = folder.definition()
        spec, ledger = definition["spec"], Journal(folder, definition).ledger
        return spec, summaries.summarise(definition, ledger, folder.order(spec), self._node_paths.node)

    def _prepare(self, example: Spec, params: NodeParams) -> Prepared:
        node_paths, workspace = self._node_paths, self._workspace(example["workdir"])
        warnings = self._start.log_in(example, params)
        unseen = isolation.freeze(workspace, example["id"], example["snapshot"], example["shared"])
        # Nodes that share a disk each rehearse in a folder of their own.
        spec: Spec = {**example, "folder": os.urandom(6).hex(), "from_job": None, "carried": []}
        try:
            isolation.prepare(workspace, spec, params["shared_folders"], node_paths)
            env = rehearsal.gpu_environment(spec, params, workspace) if spec["gpus"] else {}
            try:
                devices = [device.uuid for device in QueueEntry(spec, env, node_paths).demand.among]
            except AgentError as error:
                return Prepared(devices=[], shortage=(error.cause, error.next_step), unseen=[], warnings=[])
            warnings += rehearsal.check_command(spec, params, workspace)
        finally:
            isolation.discard(workspace, spec["folder"])
        warnings += control.start_at_boot(node_paths, {**spec, "restarts": 1}, params["base_env"] or {})
        return Prepared(devices=devices, shortage=None, unseen=[] if example["from_job"] else unseen, warnings=warnings)

    def _open(
        self, definition: Definition, params: NodeParams, devices: list[str], contacts: dict[str, Contact]
    ) -> None:
        folder = SweepFolder(self._node_paths, definition["spec"]["id"])
        stored = without_secrets(params)
        with self._lock:
            if not folder.exists():
                folder.create(
                    definition, Membership(params=stored, devices=devices, contacts=contacts, holder=this_process())
                )
        self._resume(folder.id, contacts, Supplies(secrets=params["secrets"], base_env=params["base_env"]))

    def _abandon(self, sweep: str, workdir: str) -> None:
        if (folder := SweepFolder(self._node_paths, sweep)).exists():
            self._order(sweep, {**folder.order(folder.definition()["spec"]), "stop": True})
        else:
            isolation.unfreeze(self._workspace(workdir), sweep)

    def _resume(self, sweep: str, contacts: dict[str, Contact], supplies: Supplies | None) -> Resumed:
        with self._lock:
            driver = self.sweeps.get(sweep, contacts)
            if driver and supplies:
                self.sweeps.supply(driver, supplies)
            return {"contact": driver.contacts.get(self._node_paths.node) if driver else None}

    def _freeze(self, sweep: str, code: Code) -> None:
        spec = SweepFolder(self._node_paths, sweep).definition()["spec"]
        isolation.freeze(self._workspace(spec["workdir"]), code["frozen"], code["snapshot"], spec["shared"])

    def _order(self, sweep: str, order: Order) -> None:
        folder = SweepFolder(self._node_paths, sweep)
        with self._lock:
            driver = self.sweeps.get(sweep)
            spec = driver.spec if driver else folder.spec()
            last = driver.order if driver else folder.order(spec)
            if not self._workspace(spec["workdir"]).frozen.held_by(order["code"]["frozen"]):  # it has missed a retry
                order["code"] = last["code"]
            if driver:
                driver.take_order(order)  # first, so that a stop works on a full disk
            if (order["round"], order["stop"]) >= (last["round"], last["stop"]):
                with contextlib.suppress(*([OSError] if driver and order["stop"] else [])):
                    folder.write("order", order)

    def _await(self, sweep: str, wait: float) -> None:
        with self._lock:
            if (driver := self.sweeps.drivers.get(sweep)) and not driver.ledger.is_at_rest:
                self._lock.wait_for(lambda: driver.ledger.is_at_rest, wait)
                return
        time.sleep(min(wait, 0.2))

    def _read_trials(self, sweep: str, only: int | None = None) -> Trials:
        with self._lock:
            if driver := self.sweeps.drivers.get(sweep):
                return summaries.list_trials(driver.definition, driver.ledger, only)
        folder = SweepFolder(self._node_paths, sweep)
        definition = folder.definition()
        return summaries.list_trials(definition, Journal(folder, definition).ledger, only)

    def _empty(self, sweep: str, workdir: str, only_look: bool) -> Removal:
        trials = [one for one in all_folders(self._node_paths) if sweep_of(os.path.basename(one.path)) == sweep]
        if any((state := control.current_state(trial)) and not state["over"] for trial in trials):
            raise AgentError("one of its trials is still running", "Stop it first.")
        if only_look:
            return Removal(freed=0, has_outputs=any(map(cleaning.count_own_files, trials)))
        folder, workspace = SweepFolder(self._node_paths, sweep), self._workspace(workdir)
        freed = sum(self._remove_trial(trial, workspace) for trial in trials)
        rounds = folder.order(folder.definition()["spec"])["round"] if folder.exists() else 0
        for holder in (sweep, *(f"{sweep}r{number + 1}" for number in range(rounds + 1))):
            isolation.unfreeze(workspace, holder)
        return Removal(freed=freed, has_outputs=False)

    def _remove_trial(self, trial: JobFolder, workspace: Workspace) -> int:
        return isolation.discard(workspace, os.path.basename(trial.path)) + cleaning.remove_record(trial)

    def _remove(self, sweep: str) -> Removal:
        folder = SweepFolder(self._node_paths, sweep)
        with self._lock:
            self.sweeps.forget(sweep)
            freed = remove_tree(f"{folder.path}/definition.json") + remove_tree(folder.path)
        return Removal(freed=freed, has_outputs=False)

    def _workspace(self, workdir: str) -> Workspace:
        return Workspace(self._node_paths.resolve(workdir))
