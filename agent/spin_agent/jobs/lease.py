"""How long a sweep's trials may go on running on this node. The agent renews it, and each trial's supervisor obeys it.

A node that is cut off therefore ends its trials, even if its agent hangs, before the others run them again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time

from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec, sweep_of
from spin_agent.shared.paths import runtime_dir
from spin_agent.system import processes

_WIDTH = 128


class Lease:
    def __init__(self, sweep: str, job_folder: str) -> None:
        self._jobs, self._sweep, self._job_folder = os.path.dirname(job_folder), sweep, job_folder
        self._until = float("-inf")

    @classmethod
    def of(cls, spec: Spec, job_folder: str) -> Lease | None:
        sweep = sweep_of(spec["id"])
        return cls(sweep, job_folder) if sweep else None

    def has_lapsed(self) -> bool:
        if time.monotonic() >= self._until:
            self._until = read(self._jobs, self._sweep)
            if time.monotonic() >= self._until:
                with contextlib.suppress(OSError):
                    open(f"{self._job_folder}/lapsed", "w").close()
                return True
        return False


def has_ended(job_folder: str) -> bool:
    """Whether a trial was stopped by its lease, and not by its user."""
    return os.path.exists(f"{job_folder}/lapsed")


def renew(jobs_folder: str, sweep: str, until: float) -> None:
    """`until` is on the monotonic clock, which all processes share. Writing in place works on a full disk."""
    descriptor = os.open(_path(jobs_folder, sweep), os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, f"{until!r} {processes.boot_id()}".ljust(_WIDTH).encode())
    finally:
        os.close(descriptor)


def read(jobs_folder: str, sweep: str) -> float:
    with contextlib.suppress(OSError, ValueError, AgentError), open(_path(jobs_folder, sweep)) as file:
        until, _, boot = file.read().partition(" ")
        if boot.strip() == processes.boot_id():
            return float(until)
    return float("-inf")


def remove(jobs_folder: str, sweep: str) -> None:
    records.remove(_path(jobs_folder, sweep))


def _path(jobs_folder: str, sweep: str) -> str:
    return os.path.join(runtime_dir(), f"lease-{hashlib.sha256(os.fsencode(jobs_folder)).hexdigest()[:16]}-{sweep}")
