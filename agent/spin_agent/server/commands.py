"""Requests about the node itself: its GPUs, ports and terminals, and commands that are not jobs."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from typing import IO, Iterator, Sequence

from spin_agent.jobs.folder import JobFolder
from spin_agent.links.session import Session
from spin_agent.server.tunnels import Tunnel
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import nodes, streams
from spin_agent.shared.rpc import Handlers, in_background
from spin_agent.sync import job_code
from spin_agent.sync.workspace import Workspace
from spin_agent.system import gpus, processes, programs, shell
from spin_agent.system.capture import Shell
from spin_agent.system.login import LoginEnvironment

_OUTPUT_LIMIT = 16 << 20
_GRACE = 2.0


class MachineService:
    def __init__(self, session: Session, login: LoginEnvironment) -> None:
        self._session = session
        self._login = login

    def handlers(self) -> Handlers:
        table = self._session.streams
        return {
            **nodes.gpus.served_by(self._gpus),
            **nodes.gpu_shares.served_by(lambda *, env, parts: {"shares": gpus.shares(env, parts)}),
            **nodes.execute.served_by(self._execute),
            **streams.open_port.served_by(lambda *, port: table.add(Tunnel(port))),
            **streams.open_shell.served_by(self._open_shell),
            **streams.open_job_input.served_by(self._open_job_input),
        }

    def _gpus(self, base_env: dict[str, str] | None) -> nodes.Gpus:
        found, problem = gpus.query(self._login.get(base_env))
        return {"gpus": found, "problem": problem}

    def _execute(self, argv: Sequence[str], setting: nodes.Setting) -> nodes.Executed:
        with self._entered(setting) as entered, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            env, cwd = entered.env, entered.cwd
            programs.check_sizes(argv, env)
            warnings = [*self._login.login(setting["base_env"])["warnings"], *programs.warnings(argv, cwd)]
            child = subprocess.Popen(
                argv,
                executable=programs.locate(argv[0], env, cwd),
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=entered.preexec(),
            )
            waiter = in_background(child.wait)
            while waiter.is_alive() and not self._session.closed.is_set():
                waiter.join(0.1)
            if child.returncode is None:
                raise AgentError("the controller has gone")
            stdout, stderr = _head_and_tail(out), _head_and_tail(err)
        exit_code = processes.exit_code(child.returncode)
        return {"exit_code": exit_code, "warnings": warnings, "stdout_size": len(stdout), "payload": stdout + stderr}

    def _open_shell(self, setting: nodes.Setting, size: Sequence[int]) -> streams.Opened:
        from spin_agent.server.terminals import InteractiveShell

        return self._session.streams.add(InteractiveShell(self._entered(setting), size))

    def _open_job_input(self, job: str) -> streams.Opened:
        from spin_agent.server.terminals import JobInput

        return self._session.streams.add(JobInput(JobFolder.of(self._session.node_paths, job)))

    @contextlib.contextmanager
    def _entered(self, setting: nodes.Setting) -> Iterator[Shell]:
        """Yield the activated environment and the folder. Whatever is started in it ends with the block."""
        workspace = Workspace(self._session.node_paths.resolve(setting["workdir"]))
        folder = workspace.folder_of(setting["folder"])
        with job_code.visit(workspace, setting["folder"]), self._activated(setting, folder) as entered:
            yield entered

    @contextlib.contextmanager
    def _activated(self, setting: nodes.Setting, workspace: str) -> Iterator[Shell]:
        cwd = os.path.normpath(os.path.join(workspace, setting["subdir"]))
        os.makedirs(cwd, exist_ok=True)
        marker = os.urandom(8).hex()
        own = {"SPIN_NODE_NAME": self._session.node_paths.node, "SPIN_WORKSPACE": workspace, processes.MARKER: marker}
        try:
            login = self._login.login(setting["base_env"])
            activated = shell.activate(setting["activate"], {**login["env"], **own}, workspace, cwd, login)
            yield activated._replace(env={**activated.env, "PWD": activated.cwd, **setting["env"]})
        finally:
            kill_at = time.monotonic() + _GRACE
            processes.end(marker, lambda: kill_at)


def _head_and_tail(file: IO[bytes]) -> bytes:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= _OUTPUT_LIMIT:
        return file.read(size)
    half = _OUTPUT_LIMIT // 2
    head = file.read(half)
    file.seek(size - half)
    return head + f"\n[spin: {size - _OUTPUT_LIMIT} bytes left out; `run` keeps more]\n".encode() + file.read(half)
