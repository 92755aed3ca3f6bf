"""Requests about the node itself: its state, and quick commands that are not jobs."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from typing import IO, Any

from . import gpus, processes, shell
from .channel import Handlers, in_background
from .protocol import Frame
from .session import Session

_OUTPUT_LIMIT = 16 << 20
_GRACE = 2.0


class MachineService:
    def __init__(self, session: Session, login: shell.LoginEnvironment) -> None:
        self._session = session
        self._login = login

    def handlers(self) -> Handlers:
        return {"gpus": self._gpus, "exec": self._exec}

    def _gpus(self, base_env: dict[str, str] | None) -> dict[str, Any]:
        found, problem = gpus.query(base_env or self._login.get())
        return {"gpus": found, "problem": problem}

    def _exec(
        self,
        argv: list[str],
        workdir: str,
        subdir: str,
        base_env: dict[str, str] | None,
        activate: str | None,
        env: dict[str, str],
    ) -> Frame:
        workspace = self._session.places.resolve(workdir)
        cwd = os.path.normpath(os.path.join(workspace, subdir))
        os.makedirs(cwd, exist_ok=True)
        marker = os.urandom(8).hex()
        own = {"SPIN_NODE_NAME": self._session.places.node, "SPIN_WORKSPACE": workspace, processes.MARKER: marker}
        try:
            activated = shell.activate(activate, {**(base_env or self._login.get()), **own}, workspace, cwd)
            return self._run(argv, {**activated.env, "PWD": activated.cwd, **env}, activated.cwd)
        finally:
            kill_at = time.monotonic() + _GRACE
            processes.end(marker, lambda: kill_at)

    def _run(self, argv: list[str], env: dict[str, str], cwd: str) -> Frame:
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            child = subprocess.Popen(
                argv,
                executable=shell.locate(argv[0], env, cwd),
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            waiter = in_background(child.wait)
            while waiter.is_alive() and not self._session.closed.is_set():
                waiter.join(0.1)
            if child.returncode is None:
                return Frame({})  # nobody is listening any more
            out, err = _head_and_tail(stdout), _head_and_tail(stderr)
        return Frame({"exit_code": processes.exit_code(child.returncode), "stdout_size": len(out)}, out + err)


def _head_and_tail(file: IO[bytes]) -> bytes:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= _OUTPUT_LIMIT:
        return file.read(size)
    half = _OUTPUT_LIMIT // 2
    head = file.read(half)
    file.seek(size - half)
    return head + f"\n[spin: {size - _OUTPUT_LIMIT} bytes left out; `run` keeps more]\n".encode() + file.read(half)
