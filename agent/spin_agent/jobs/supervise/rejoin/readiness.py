"""Getting a member that has come back ready to run the command again: its secrets, its login, its files, its GPUs.

Meanwhile it takes part in all decisions, and is given no rank. Each step is tried until it works, since after a reboot
a mount or a driver may be late.
"""

from __future__ import annotations

import json
import os
import subprocess
import threading
from typing import Any, Callable

from spin_agent.jobs.folder import first_plan
from spin_agent.jobs.run import environment
from spin_agent.jobs.run.runner import Runner
from spin_agent.jobs.supervise import claims
from spin_agent.jobs.supervise.rejoin.handover import Handover
from spin_agent.jobs.supervise.rejoin.peering import Peering
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Lack, NodeParams, Spec
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.paths import agent_command
from spin_agent.sync import job_code
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes
from spin_agent.system.capture import last_lines
from spin_agent.system.login import LoginEnvironment

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0


def folder_of(spec: Spec, workspace: str) -> str:
    """Where the job runs, whether that exists or not."""
    return Workspace(workspace).job_folder(spec["folder"]) if spec["isolate"] else workspace


class Readiness:
    """It fills in `params` and `claim`, which the supervisor and the runner share with it."""

    def __init__(
        self,
        spec: Spec,
        params: NodeParams,
        claim: list[int],
        handover: Handover,
        workspace: str,
        runner: Runner,
        peering: Peering,
        troubles: Troubles,
        on_change: Callable[[], object],
    ) -> None:
        self._spec, self._params, self._claim, self._on_change = spec, params, claim, on_change
        self._workspace, self._cwd = workspace, folder_of(spec, workspace)
        self._runner, self._peering, self._handover, self._troubles = runner, peering, handover, troubles
        self.lacks: Lack | None = "supervisor" if self._has_supplies() else "secrets"
        self._changed = threading.Condition()
        self._wants_to_serve = True
        self._is_closed = self._is_done = False

    def supply(self, supplies: Supplies) -> None:
        with self._changed:
            if self.lacks == "secrets":
                self._params["secrets"] = self._params["secrets"] or supplies["secrets"]
                self._params["base_env"] = self._params["base_env"] or supplies["base_env"]
                self._changed.notify_all()

    def run(self) -> None:
        steps: list[tuple[Lack, Callable[[], bool]]] = [
            ("secrets", self._get_secrets),
            ("supervisor", self._log_in),
            ("files", self._get_files),
            ("gpus", self._claim_gpus),
            ("supervisor", self._prepare),
        ]
        try:
            for lack, step in steps:
                pause = _FIRST_PAUSE
                while not self._try(step):
                    self._lack(lack)
                    with self._changed:
                        if self._is_closed or not (self._wants_to_serve or lack == "secrets"):
                            return
                        if not (lack == "secrets" and self._has_supplies()):
                            self._changed.wait(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                self._lack("supervisor")
            self._lack(None)
        finally:
            with self._changed:
                self._is_done = True
                self._changed.notify_all()

    def finish(self, timeout: float) -> None:
        """The job has ended. Wait this long for what `on_end` needs, which is no GPU."""
        with self._changed:
            self._wants_to_serve = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_done or self._is_closed, timeout)
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_done or self.lacks == "files")
        if self._params["base_env"] is None:  # it runs without the secrets, then
            self._try(self._log_in)

    def close(self) -> None:
        """Wait no longer for anything."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _lack(self, lack: Lack | None) -> None:
        with self._changed:
            self.lacks = lack
            self._changed.notify_all()
        self._on_change()

    def _try(self, step: Callable[[], bool]) -> bool:
        with self._troubles.noting("it has come back, but cannot serve yet"):
            return step()
        return False

    def _has_supplies(self) -> bool:
        params = self._params
        return params["secrets"].keys() == set(self._spec["secrets"]) and bool(
            params["base_env"] or not params["has_given_env"]
        )

    def _get_secrets(self) -> bool:
        if self._spec["secrets"] and not self._params["secrets"] and (found := self._peering.fetch_secrets()):
            self.supply(Supplies(secrets=found, base_env=None))
        if self._has_supplies():
            self._handover.leave(self._params, [])
        return self._has_supplies()

    def _log_in(self) -> bool:
        login = LoginEnvironment().login(self._params["base_env"])
        own_limits = self._params["login"]["limits"] if self._params["login"] else {}
        self._params["base_env"] = login["env"]
        self._params["login"] = {**login, "env": {}, "limits": {**own_limits, **login["limits"]}}
        return True

    def _get_files(self) -> bool:
        if not os.path.isdir(self._cwd):
            self._refill()
        job_code.return_to(Workspace(self._workspace), self._spec, self._params["name"])
        return True

    def _refill(self) -> None:
        if not (self._spec["isolate"] and self._wants_to_serve):
            raise AgentError(f"the job's folder is missing: {self._cwd}")
        self._lack("files")
        request: dict[str, Any] = {
            "spec": self._spec,
            "params": self._params,
            "root": self._workspace,
            "sources": self._peering.others,
            "marker": self._runner.marker,
        }
        # A process of its own, since `setup` may run for long, and the job's end must be able to stop it.
        done = subprocess.run(
            agent_command("jobs.refill"),
            input=json.dumps(request).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, processes.MARKER: self._runner.marker},
            check=False,
        )
        if done.returncode:
            raise AgentError(f"its files could not be restored: {last_lines(done.stdout.decode(errors='replace'))}")

    def _claim_gpus(self) -> bool:
        spec, params = self._spec, self._params
        if not spec["gpus"] or self._claim or not self._wants_to_serve:
            return True
        found = claims.supply(environment.before_claim(spec, params, first_plan(spec), self._cwd, self._runner.marker))
        count = min(spec["gpus"], len(found.devices)) if spec["gpus_optional"] else spec["gpus"]
        free = [device for device in found.devices if device.uuid not in found.users]
        claim = claims.take(free, count, claims.name_of(spec), found.vendor)
        if claim:
            self._claim += claim.descriptors
            params["devices"], params["gpu_env"] = claim.devices, claim.env
            self._handover.leave(params, claim.descriptors)
        return claim is not None

    def _prepare(self) -> bool:
        self._runner.prepare()
        return True
