"""Running a job's `activate` in the agent, to learn something before the job itself can start."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Iterator, Sequence

from spin_agent.jobs.folder import first_plan
from spin_agent.jobs.run import environment
from spin_agent.jobs.supervise import control
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import NodeParams, Spec, own_folder
from spin_agent.sync import job_code
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes


def check_command(spec: Spec, params: NodeParams, workspace: Workspace) -> Sequence[str]:
    """Find a missing program now, rather than after a night in the queue. Returns warnings."""
    with _rehearsal(workspace, spec) as (folder, marker):
        return environment.build(spec, params, first_plan(spec), folder, marker, os.devnull).warnings


def gpu_environment(spec: Spec, params: NodeParams, workspace: Workspace) -> dict[str, str]:
    """The environment that says which GPUs the job may claim."""
    if spec["activate"]:
        try:
            with _rehearsal(workspace, spec) as (folder, marker):
                return environment.before_claim(spec, params, first_plan(spec), folder, marker)
        except AgentError:
            if not spec["needs"]:  # else they may make what `activate` lacks
                raise
    return {**(params["base_env"] or {}), **spec["env"]}


@contextlib.contextmanager
def marked() -> Iterator[str]:
    """Yield a marker to run `activate` with. Whatever that starts ends with the block."""
    marker = os.urandom(8).hex()
    try:
        yield marker
    finally:
        processes.end(marker, time.monotonic)


@contextlib.contextmanager
def _rehearsal(workspace: Workspace, spec: Spec) -> Iterator[tuple[str, str]]:
    with job_code.visit(workspace, own_folder(spec)), marked() as marker, control.activating(workspace, spec) as folder:
        yield folder, marker
