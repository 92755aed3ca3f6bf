"""A sweep's trials, as the user sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, cast

from spin.jobs.catalog import Catalog
from spin_agent.shared.jobs import trial_id
from spin_agent.shared.sweeps import TrialRecord, count_trials, parameters_of

TrialState = Literal["queued", "running", "succeeded", "failed", "stopped"]


@dataclass(frozen=True)
class Trial:
    index: int
    params: dict[str, str]
    state: TrialState
    stopped_early: bool = False
    job: str | None = None  # the id of the run that counts
    nodes: tuple[str, ...] = ()
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    metrics: dict[str, float] | None = None  # the last value of each, if they were stored when it ended
    error: str | None = None


@dataclass(frozen=True)
class SweepTrials:
    id: str
    name: str | None
    parameters: list[str]
    trials: list[Trial]
    metric: str | None  # that trials are stopped early by
    maximize: bool


def trials_of(catalog: Catalog, sweep: str) -> SweepTrials:
    found = catalog.read_trials(sweep)
    factors, rule = found["factors"], found["halving"]
    records = {record["index"]: record for record in found["trials"]}
    view = catalog.sweeps[sweep]
    idle: TrialState = "stopped" if view.is_stopped else "queued"
    unended: TrialState = "stopped" if view.is_stopped and view.is_over else "running"
    trials = [
        _trial(sweep, records[index], params, unended) if index in records else Trial(index, params, idle)
        for index in range(count_trials(factors))
        for params in [parameters_of(factors, index)]
    ]
    names = [name for factor in factors for name in factor["names"]]
    metric, maximize = (rule["metric"], rule["maximize"]) if rule else (None, False)
    return SweepTrials(sweep, catalog.specs[sweep]["name"], names, trials, metric, maximize)


def _trial(sweep: str, record: TrialRecord, params: dict[str, str], unended: TrialState) -> Trial:
    index, ending = record["index"], record["ending"]
    job, nodes = trial_id(sweep, index, record["run"]), tuple(record["nodes"])
    if ending is None:
        return Trial(index, params, unended, job=job, nodes=nodes, started=record["started"])
    return Trial(
        index,
        params,
        state=cast(TrialState, ending["state"]),
        stopped_early=record["cut"],
        job=job,
        nodes=nodes,
        started=record["started"],
        ended=max(ending["time"], record["started"]),  # they are from two nodes' clocks
        exit_code=ending["exit_code"],
        metrics=ending["metrics"],
        error=f"{ending['node']}: {ending['error']}" if ending["error"] and ending["node"] else ending["error"],
    )
