"""Watching launchers from outside, since one may not load the hook, as after `export PYTHONPATH=.` in a script."""

from __future__ import annotations

import os
import threading
from typing import Callable, Mapping

from spin_agent.jobs.output.diagnosis import may_outlive_workers
from spin_agent.jobs.run import command_lines, launchers, stacks, wrappers
from spin_agent.system import processes
from spin_agent.worker import launch_checks
from spin_agent.worker.launch_checks import Place

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0  # most launchers start early, and each check reads all of /proc
_HELD_UP = (
    "torchrun is set up for a single node, but Spin's PET_* variables tell it to wait for the others. To span the "
    "nodes, leave out --standalone, --nnodes and --rdzv_endpoint. For a copy on each, run with --no-torch-env"
)


def watch(env: Mapping[str, str], over: threading.Event, say: Callable[[str], None]) -> None:
    """Check the processes of the command that was given `env`, until it ends or one warning has been given."""
    if env.get(launch_checks.VARIABLE) != "warn":
        return
    place, pause = Place.of(env), _FIRST_PAUSE
    while not over.wait(pause):
        pause = min(pause * 1.25, _LONGEST_PAUSE)
        for process in processes.find(env[processes.MARKER]):
            if (text := _mismatch(process, place)) and not over.is_set():
                say(f"warning: {text}")
                return


def _mismatch(process: processes.Process, place: Place) -> str | None:
    if stacks.HOOK_FOLDER in (process.variable("PYTHONPATH") or "") and process.variable(stacks.VARIABLE):
        return None
    launcher = command_lines.parse(wrappers.arguments(process.pid))
    if launcher is None:
        return None
    env = _environment(process)
    text = launchers.mismatch(launcher, env, place, launch_checks.is_this_machine)
    return _HELD_UP if text == launch_checks.TORCHRUN_ALONE and env.get("PET_NODE_RANK", "0") != "0" else text


def will_fail_the_job(launcher: int | None, command: int, marker: str) -> bool:
    """Whether the job is sure to fail once this launcher has a failed worker. None stands for any torchrun."""

    def is_meant(process: processes.Process) -> bool:
        if launcher:
            return process.pid == launcher
        found = command_lines.parse(wrappers.arguments(process.pid))
        return found is not None and found.name == command_lines.TORCHRUN

    candidates = list(filter(is_meant, processes.find(marker)))
    return bool(candidates) and all(
        not may_outlive_workers(wrappers.arguments(process.pid), _environment(process))
        and wrappers.pass_failure_on(process.pid, command, marker)
        for process in candidates
    )


def _environment(process: processes.Process) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in os.fsdecode(process.environment).split("\0"))
