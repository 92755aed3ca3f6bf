"""The agent's requests for `doctor` and `top`."""

from __future__ import annotations

import os
import resource
import shutil
import threading
import time
from typing import Callable, cast

from spin_agent.doctor import host, probing
from spin_agent.links.session import Session
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import doctor
from spin_agent.shared.operations.nodes import Setting
from spin_agent.shared.rpc import Handlers
from spin_agent.system import gpus, nccl, network, shell
from spin_agent.system.capture import Shell
from spin_agent.system.gpus import users, visibility
from spin_agent.system.login import LoginEnvironment

_FIRST_CPU_SAMPLE = 0.25


class DoctorService:
    def __init__(self, session: Session, login: LoginEnvironment) -> None:
        self._session = session
        self._login = login
        self._ticks: host.Ticks | None = None
        self._cancelled: set[str] = set()
        self._sampling = threading.Lock()

    def handlers(self) -> Handlers:
        return {
            **doctor.clock.served_by(lambda: doctor.Clock(time=time.time())),
            **doctor.usage.served_by(self._usage),
            **doctor.gpu_usage.served_by(self._gpu_usage),
            **doctor.examine.served_by(self._examine),
            **doctor.all_reduce.served_by(self._all_reduce),
            **doctor.cancel_probes.served_by(self._cancel),
        }

    def _usage(self) -> doctor.Usage:
        with self._sampling:
            before = self._ticks
            if before is None:
                before = host.cpu_ticks()
                time.sleep(_FIRST_CPU_SAMPLE)
            now = self._ticks = host.cpu_ticks()
        cpu = 100 * (now.busy - before.busy) / (now.total - before.total) if now and before and now != before else None
        return {"cpu": cpu, "memory": host.memory()}

    def _gpu_usage(self, base_env: dict[str, str] | None) -> doctor.GpuUsage:
        found = gpus.inventory(self._node_env(base_env))
        return {"gpus": list(found.gpus), "problem": found.problem, "health": list(found.health)}

    def _examine(self, setting: Setting, token: str, timeout: float) -> doctor.Facts:
        from_login = self._plain_shell(setting)
        activated, activation_problem = from_login, None
        try:
            activated = self._activate(setting, from_login)
        except AgentError as error:
            activation_problem = error.cause
        env = activated.env
        found = gpus.inventory(env, with_apps=True)
        computing = [host.gpu_process(app) for app in found.apps if users.is_computing(app)]
        python = None if activation_problem else probing.find_python(activated)
        soft, hard = activated.limits.get("RLIMIT_NOFILE") or resource.getrlimit(resource.RLIMIT_NOFILE)
        cancelled = self._is_cancelled(token)
        versions = probing.run(python, "versions.py", activated, [{}], timeout, cancelled) if python else {}
        return doctor.Facts(
            activation_problem=activation_problem,
            python_path=python,
            versions=cast(doctor.Versions, versions),
            has_torchrun=shutil.which("torchrun", path=env.get("PATH")) is not None,
            hides_gpus=visibility.hides_all(env),
            visibility_mistake=None if found.problem else visibility.select(found, env).mistake,
            gpu_vendor=found.vendor,
            gpus=list(found.gpus),
            gpu_problem=found.problem,
            gpu_health=list(found.health),
            gpu_processes=None if found.claim_problem else computing,
            disks=list(filter(None, map(host.space, (from_login.cwd, self._session.node_paths.folder)))),
            shared_memory=host.space("/dev/shm"),
            open_files=(soft, hard),
            at_logout=host.at_logout(env),
        )

    def _all_reduce(
        self,
        setting: Setting,
        token: str,
        timeout: float,
        rank_envs: list[dict[str, str]],
        master: str,
        address: str | None,
        steers_nccl: bool,
    ) -> doctor.Timing:
        plain = self._plain_shell(setting)
        own_address = network.own_address(address, master)
        if interface := network.interfaces().get(own_address or ""):
            plain.env.setdefault("GLOO_SOCKET_IFNAME", interface)  # as for a job
        activated = self._activate(setting, plain)
        if steers_nccl:
            activated.env.update(nccl.steer(activated.env, activated.cwd, own_address))
        python = probing.find_python(activated)
        if python is None:
            raise AgentError("Python is no longer on PATH")
        timing = probing.run(python, "all_reduce.py", activated, rank_envs, timeout, self._is_cancelled(token))
        return cast(doctor.Timing, timing)

    def _cancel(self, token: str) -> None:
        self._cancelled.add(token)

    def _is_cancelled(self, token: str) -> Callable[[], bool]:
        return lambda: token in self._cancelled or self._session.closed.is_set()

    def _plain_shell(self, setting: Setting) -> Shell:
        workspace = self._session.node_paths.resolve(setting["workdir"])
        os.makedirs(workspace, exist_ok=True)
        if not os.access(workspace, os.W_OK):
            raise AgentError(f"{workspace} is not writable", "Set `workdir:` to a folder that you can write.")
        return Shell({**self._node_env(setting["base_env"]), "SPIN_WORKSPACE": workspace}, workspace, {}, None)

    def _node_env(self, base_env: dict[str, str] | None) -> dict[str, str]:
        return {**(base_env or self._login.get()), "SPIN_NODE_NAME": self._session.node_paths.node}

    @staticmethod
    def _activate(setting: Setting, plain: Shell) -> Shell:
        activated = shell.activate(setting["activate"], plain.env, plain.cwd, plain.cwd)
        return activated._replace(env={**activated.env, **setting["env"]})
