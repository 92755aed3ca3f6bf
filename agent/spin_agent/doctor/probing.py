"""Running the scripts in probes/ with the user's own Python. They leave no record and no process behind."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from typing import IO, Any, Callable, Mapping, Sequence

from spin_agent.shared.errors import AgentError
from spin_agent.system import processes
from spin_agent.system.capture import Shell
from spin_agent.system.programs import locate

_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "probes")
_ANSWER = "spin-probe:"


def find_python(activated: Shell) -> str | None:
    for name in ("python", "python3"):
        with contextlib.suppress(AgentError):
            return locate(name, activated.env, activated.cwd)
    return None


def run(
    python: str,
    script: str,
    activated: Shell,
    envs: Sequence[Mapping[str, str]],
    timeout: float,
    cancelled: Callable[[], bool],
) -> dict[str, Any]:
    """Start one process for each of `envs`, and wait until all have ended or one has failed.

    Returns what the first process reported, and under "error" why one failed.
    """
    marker = os.urandom(8).hex()
    # A probe sets an alarm for its last argument, so that it ends even if this agent is killed.
    argv = [python, os.path.join(_FOLDER, script), str(int(timeout) + 10)]
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in envs]
        children: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, marker, children)
        for env, output in zip(envs, outputs):
            env = {**activated.env, **env, processes.MARKER: marker}
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            try:
                children.append(subprocess.Popen(argv, env=env, cwd=activated.cwd, start_new_session=True, **streams))
            except OSError as failure:
                return {"error": failure.strerror}

        error = None
        while not error and not cancelled():
            codes = [child.poll() for child in children]
            if failures := [_why(code, output) for code, output in zip(codes, outputs) if code]:
                error = failures[0]
            elif None not in codes:
                break
            elif time.monotonic() > deadline:
                error = f"it did not finish in {timeout:.0f} s"
            else:
                time.sleep(0.05)
        return {**_answer(outputs[0]), "error": error}


def _end(marker: str, children: Sequence[subprocess.Popen[bytes]]) -> None:
    processes.end(marker, lambda: 0.0)  # it has nothing to save
    for child in children:
        child.wait()


def _lines(output: IO[bytes]) -> list[str]:
    return os.pread(output.fileno(), os.fstat(output.fileno()).st_size, 0).decode(errors="replace").splitlines()


def _answer(output: IO[bytes]) -> dict[str, Any]:
    answer: dict[str, Any] = {}
    for line in _lines(output):
        if line.startswith(_ANSWER):
            with contextlib.suppress(ValueError):
                answer.update(json.loads(line[len(_ANSWER) :]))
    return answer


def _why(code: int, output: IO[bytes]) -> str:
    if said := _answer(output).get("error"):
        return str(said)
    if code < 0:
        return f"it was killed by signal {-code} ({signal.strsignal(-code)})"
    said = [line.strip() for line in _lines(output) if line.strip() and not line.startswith(_ANSWER)]
    return said[-1][:400] if said else f"it exited with {code}"
