"""What can be done to a running job, and how the job should then end."""

from collections.abc import Callable
from typing import NamedTuple

from tests.jobs.support import agents, kill


class Fault(NamedTuple):
    inject: Callable
    kind: str | None  # of the cause; None if the job should not notice
    exit_codes: tuple[int, int]  # of a plain job, and under torchrun
    mend: Callable = lambda trial: None
    kills_the_logger: bool = False


def _workload(trial, *, launcher):
    running = [one for one in trial.world.job_processes(trial.victim) if "workload.py" in one.cmdline]
    return [one for one in running if _is_launcher(one) == launcher]


def _is_launcher(process):
    return process.cmdline[0] == "sh" or any(word.endswith("/torchrun") for word in process.cmdline)


FAULTS = {
    "worker exception": Fault(lambda trial: (trial.folder / f"raise.{trial.victim}").touch(), "exit", (1, 1)),
    "worker killed": Fault(lambda trial: kill(_workload(trial, launcher=False)), "signal", (137, 1)),
    "launcher killed": Fault(lambda trial: kill(_workload(trial, launcher=True)), "signal", (137, 137)),
    "supervisor killed": Fault(lambda trial: kill(trial.world.supervisors(trial.victim)), "node-lost", (125, 125)),
    "agent killed": Fault(lambda trial: kill(agents(trial.world, trial.victim)), None, (0, 0)),
    "node crash": Fault(
        lambda trial: trial.world.cluster.crash(trial.victim),
        "node-lost",
        (125, 125),
        mend=lambda trial: trial.world.cluster.boot(trial.victim),
        kills_the_logger=True,
    ),
    "cable pull": Fault(
        lambda trial: trial.world.cluster.cut(trial.victim),
        "node-lost",
        (125, 125),
        mend=lambda trial: trial.world.cluster.heal(trial.victim),
    ),
    "controller killed": Fault(lambda trial: trial.replace_controller(), None, (0, 0)),
}
