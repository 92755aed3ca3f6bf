"""The agent's part in an outage: bringing its jobs back, and passing on what a controller knows."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from spin_agent.jobs import keepalive, membership
from spin_agent.jobs.folder import JobFolder, all_folders, first_state, is_supervised
from spin_agent.jobs.supervise import control, watchdog
from spin_agent.jobs.warm import service as warm
from spin_agent.links.session import Session
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import NodeParams, Spec, State, report
from spin_agent.shared.operations import outages
from spin_agent.shared.operations.outages import Admitted, Advice, Advised, Invitation
from spin_agent.shared.paths import NodePaths, is_listening
from spin_agent.shared.rpc import Handlers, in_background
from spin_agent.system import network
from spin_agent.system.login import LoginEnvironment

_ADDRESS_TIMEOUT = 120.0  # seconds after a boot for which a node expects the address that it had
_RETURN_TIMEOUT = 10.0  # for a supervisor that is being started
_EFFECT_TIMEOUT = 3.0  # for advice to show in the record
_STILL_THERE = 20.0  # a session that ends this soon after its last advice was closed, and did not time out

_admitting = threading.Lock()


def main(node: str, home: str, state: str) -> None:
    """What `start_at_boot` runs."""
    node_paths = NodePaths(node, home, state)
    recoveries = [in_background(_recover_when_connected, folder) for folder in _abandoned(node_paths)]
    keepalive.at_boot(node_paths)
    for recovery in recoveries:
        recovery.join()


def _recover_when_connected(folder: JobFolder) -> None:
    """cron does not wait for the network, and a supervisor tells its peers the addresses that it finds at its start."""
    own = membership.read(folder.path)
    patient_until = time.monotonic() + _ADDRESS_TIMEOUT
    while own and _is_abandoned(folder) and not _is_connected(own, may_have_moved=time.monotonic() > patient_until):
        time.sleep(1)
    watchdog.recover(folder)


def _is_connected(own: membership.Membership, may_have_moved: bool) -> bool:
    me, known = own["params"]["name"], own["contacts"].get(own["params"]["name"])
    if not known or own["params"]["address"]:  # it has no peers, or they know it by a fixed address
        return True
    if may_have_moved:
        return any(network.source_towards(address) for address in own["master_addresses"].values())
    return own["master_addresses"].get(me, known["addresses"][0]) in network.interfaces()


def bring_back(node_paths: NodePaths) -> None:
    """Give a supervisor to each job that has lost its own and may go on."""
    if folders := _abandoned(node_paths):
        from spin_agent.jobs import boot  # here, since an agent compiles what it imports

        for folder in folders:
            control.current_state(folder, timeout=0)
        if any(folder.spec()["warm"] is not None for folder in folders):
            warm.open_pool(node_paths)
        boot.refresh(node_paths)


def _abandoned(node_paths: NodePaths) -> list[JobFolder]:
    return [folder for folder in all_folders(node_paths) if membership.exists(folder.path) and _is_abandoned(folder)]


def _is_abandoned(folder: JobFolder) -> bool:
    try:
        state = folder.state()
    except (OSError, AgentError):  # every listing names an unreadable record
        return False
    return state is not None and not state["over"] and not is_supervised(state)


class OutageService:
    def __init__(self, session: Session, login: LoginEnvironment) -> None:
        self._node_paths = session.node_paths
        self._login = login
        self._followed: dict[str, float] = {}  # when this controller last said that it follows each job
        session.cleanup.callback(self._unfollow_all)

    def handlers(self) -> Handlers:
        return {
            **outages.advise.served_by(self._advise),
            **outages.unfollow.served_by(self._unfollow),
            **outages.invite.served_by(self._invite),
            **outages.admit.served_by(self._admit),
            **outages.remove_boot_entry.served_by(self._remove_boot_entry),
        }

    def _advise(self, job: str, advice: Advice, full: bool) -> Advised:
        state, moved = self._state(job, _RETURN_TIMEOUT), None
        if not state["over"] and is_supervised(state) and membership.exists(self._folder(job).path):
            if advice["following"]:
                self._followed[job] = time.monotonic()
            moved = control.ask(state["socket"], "advise", timeout=10, advice=advice)["moved"]
            deadline = time.monotonic() + _EFFECT_TIMEOUT
            while _awaits_effect(advice, state) and time.monotonic() < deadline:
                time.sleep(0.05)
                state = self._state(job, 0)
        return Advised(report=report(state, full or state["node"] == state["plan"]["ranks"][0]), moved=moved)

    def _unfollow(self, job: str) -> None:
        if self._followed.pop(job, None) and (state := self._folder(job).state()) and not state["over"]:
            control.ask(state["socket"], "unfollow", timeout=10)

    def _unfollow_all(self) -> None:
        for job, last in list(self._followed.items()):
            if time.monotonic() - last < _STILL_THERE:
                with contextlib.suppress(OSError, AgentError):  # its supervisor has gone
                    self._unfollow(job)

    def _invite(self, job: str) -> Invitation:
        state, own = self._state(job, 0), membership.read(self._folder(job).path)
        if not (own and own["params"]["pem"]):
            raise AgentError(f"job {job} takes no member back")
        return Invitation(
            pem=own["params"]["pem"],
            contacts=own["contacts"],
            master_addresses=own["master_addresses"],
            waited=state["waited"],
            elapsed=time.time() - state["started"],
        )

    def _admit(self, spec: Spec, params: NodeParams, invitation: Invitation) -> Admitted:
        """Leave the record of a member whose supervisor has died. It then comes back as any such member does."""
        node_paths, folder, socket = self._node_paths, self._folder(spec["id"]), self._node_paths.socket(spec["id"])
        with _admitting:
            if folder.state() or is_listening(socket):  # it has the job after all, or is just starting it
                return Admitted(warnings=[])
            state = first_state(spec, params["name"], node_paths.resolve(spec["workdir"]), os.urandom(8).hex(), socket)
            state["supervisor"], state["waited"] = ("", 0, None), invitation["waited"]
            state["started"] -= invitation["elapsed"]
            folder.create(spec)
            contacts, addresses = invitation["contacts"], invitation["master_addresses"]
            own = membership.new(params, contacts, addresses, control.is_in_allocation(node_paths), lost_record=True)
            membership.write(folder.path, own)
            folder.save(state)
        self._state(spec["id"], _RETURN_TIMEOUT)
        return Admitted(warnings=control.start_at_boot(node_paths, spec, self._login.get(params["base_env"])))

    def _remove_boot_entry(self, base_env: dict[str, str] | None) -> outages.BootEntry:
        from spin_agent.jobs import boot

        return {"removed": boot.remove(self._node_paths, self._login.get(base_env))}

    def _folder(self, job: str) -> JobFolder:
        return JobFolder.of(self._node_paths, job)

    def _state(self, job: str, timeout: float) -> State:
        state = control.current_state(self._folder(job), timeout)
        if state is None:
            raise AgentError(f"there is no record of job {job}", code="unknown-job")
        return state


def _awaits_effect(advice: Advice, state: State) -> bool:
    is_told = advice["verdict"] is not None and advice["verdict"]["attempt"] >= state["plan"]["attempt"]
    return not state["over"] and (is_told or (advice["supplies"] is not None and state["lacks"] == "secrets"))
