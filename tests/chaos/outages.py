"""What can be done to a job that has restarts left, which must then go on. Each fault is mended in the end."""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable
from typing import NamedTuple

from tests.jobs.support import agents


class Outage(NamedTuple):
    inject: Callable  # of the trial and a node
    mend: Callable | None = None
    target: str = "rank"  # or "spare", or "all"
    is_harmless: Callable = lambda scenario: False  # whether the attempt must go on through it
    loses_disk: bool = False
    needs_takeover: bool = False  # it is mended only once the job runs on a spare


def _kill(processes):
    """Another fault may have been quicker."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


def _raise(trial, node):
    (trial.folder / f"raise.{node}").touch()


def _kill_worker(trial, node):
    _kill(one for one in trial.world.job_processes(node) if "trainer.py" in one.cmdline)


def _cut(trial, node):
    trial.world.cluster.cut(node)


def _heal(trial, node):
    trial.world.cluster.heal(node)


def _crash(trial, node):
    trial.world.cluster.crash(node)
    trial.down.add(node)


def _lose_power(trial, node):
    _cut(trial, node)  # so that not even its kernel says goodbye
    _crash(trial, node)


def _lose_disk(trial, node):
    _lose_power(trial, node)
    for path in trial.world.home(node).iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _boot(trial, node):
    _heal(trial, node)
    if node in trial.down:
        trial.down.remove(node)
        trial.world.cluster.boot(node)


def _has_no_spare(scenario):
    return not scenario.spares


def _always(scenario):
    return True


OUTAGES = {
    "worker exception": Outage(_raise),
    "worker killed": Outage(_kill_worker),
    "supervisor killed": Outage(lambda trial, node: _kill(trial.world.supervisors(node))),
    "agent killed": Outage(lambda trial, node: _kill(agents(trial.world, node)), is_harmless=_always),
    "outage": Outage(_cut, _heal, is_harmless=_has_no_spare),
    "outage of all": Outage(_cut, _heal, target="all", is_harmless=_has_no_spare),
    "reboot": Outage(_crash, _boot),
    "power cut": Outage(_lose_power, _boot),
    "power cut of all": Outage(_lose_power, _boot, target="all"),
    "disk lost": Outage(_lose_disk, _boot, loses_disk=True),
    "spare cut off": Outage(_cut, _heal, target="spare", is_harmless=lambda scenario: scenario.ranks > 1),
    "spare rebooted": Outage(_crash, _boot, target="spare", is_harmless=_always),
    "takeover, cable": Outage(_cut, _heal, needs_takeover=True),
    "takeover, disk": Outage(_lose_disk, _boot, loses_disk=True, needs_takeover=True),
}
