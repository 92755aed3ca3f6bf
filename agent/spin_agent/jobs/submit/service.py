"""The controller's requests that lead to a job's start."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Sequence

from spin_agent.jobs.folder import running_in, running_nearby
from spin_agent.jobs.run import setup as setups
from spin_agent.jobs.submit import rehearsal
from spin_agent.jobs.submit.pending_jobs import PendingJobs
from spin_agent.links.service import PeerService
from spin_agent.shared.descriptors import allow_descriptors
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import NodeParams, Spec
from spin_agent.shared.operations import start
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers
from spin_agent.sync.workspace import Workspace
from spin_agent.system import network, processes, shell
from spin_agent.system.login import LoginEnvironment


class StartService:
    def __init__(self, node_paths: NodePaths, login: LoginEnvironment, jobs: PendingJobs, peers: PeerService) -> None:
        self.node_paths = node_paths
        self.login = login
        self.jobs = jobs
        self.peers = peers

    def handlers(self) -> Handlers:
        return {
            **start.preflight.served_by(self._preflight),
            **start.submit.served_by(self.submit),
            **start.abandon.served_by(self.jobs.abandon),
            **start.await_notices.served_by(self._await_notices),
            **start.relay_notices.served_by(self._relay_notices),
            **start.load.served_by(self._load),
            **start.master_port.served_by(_master_port),
        }

    def _preflight(self, workdir: str, setup: start.Setup | None = None) -> start.Preflight:
        workspace = Workspace(self.node_paths.resolve(workdir))

        def needs_setup() -> bool:
            return setup is not None and setups.is_needed(workspace, setup["run"], setup["when"])

        in_use = running_nearby(self.node_paths, workspace.root) if needs_setup() else []
        return start.Preflight(
            workspace=workspace.root,
            snapshot=workspace.pushed.read().snapshot,
            defect=workspace.defect(),
            needs_setup=needs_setup(),  # again: a job that has only just started has also just finished its setup
            in_use_by=in_use,
        )

    def submit(self, submission: start.Submission, payload: bytes = b"") -> start.Accepted:
        spec, params = submission["spec"], submission["params"]
        own_contact = None
        try:
            warnings = self.log_in(spec, params)
            if params["pem"] and submission["contacts"]:
                allow_descriptors(256 + 3 * len(submission["contacts"]))
                own_contact = self.peers.listen(params["pem"], spec["peer_ports"], spec["loopback"])
        except Exception:
            self.jobs.refuse(spec["id"])  # or the other members would wait for this one
            raise
        accepted = self.jobs.submit(submission, own_contact, payload)
        return {**accepted, "warnings": warnings + accepted["warnings"]}

    def log_in(self, spec: Spec, params: NodeParams) -> list[str]:
        """Fill the user's login environment into the parameters. Returns warnings about it."""
        login = self.login.login(params["base_env"])
        params["base_env"] = login["env"]
        params["login"] = {**login, "env": {}, "definitions": login["definitions"] if spec["activate"] else ""}
        return [] if spec["role"] == "setup" else list(login["warnings"])

    def _await_notices(self, job: str, known: list[str]) -> start.Notices:
        return {"notices": self.jobs.board(job).read_new(known)}

    def _relay_notices(self, job: str, member: str, notices: dict[str, Any]) -> None:
        self.jobs.board(job).relay(member, notices)

    def _load(
        self, workdir: str, base_env: dict[str, str] | None, activate: str | None, env: dict[str, str], of_gpus: bool
    ) -> start.Load:
        wanted = total = 0
        if of_gpus:
            login, root = self.login.login(base_env), self.node_paths.resolve(workdir)
            activated = login["env"]
            if activate and os.path.isdir(root):
                # It may fail only because `setup` has yet to run. If not, the job's start says so.
                with contextlib.suppress(AgentError), rehearsal.marked() as marker:
                    activated = shell.activate(activate, {**activated, processes.MARKER: marker}, root, root, login).env
            wanted, total = self.jobs.queue.demand({**activated, **env})
        return start.Load(jobs=len(running_in(self.node_paths, None)), gpus=total, gpus_wanted=wanted)


def _master_port(ports: Sequence[int] | None) -> start.Port:
    return {"port": network.master_port(ports)}
