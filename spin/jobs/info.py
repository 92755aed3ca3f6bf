"""A job as the user sees it: one description, made from the reports of the nodes that answer."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from spin.jobs import unlinked
from spin.jobs.conditions import LastSave, Progress, Waiting, last_save_of, moment, waiting_of
from spin_agent.shared import verdict as verdicts
from spin_agent.shared.jobs import FaultKind, FinalNodeState, FinalState, Report, Spec, Verdict
from spin_agent.shared.verdict import Evidence

JobState = Literal[FinalState, "queued", "running", "unknown", "paused"]  # only a sweep pauses
NodeState = Literal[FinalNodeState, "queued", "running", "unknown"]


@dataclass(frozen=True)
class Cause:
    node: str
    kind: FaultKind
    message: str
    worker_exit_code: int | None
    detail: str  # finer than the kind: exception, cuda-oom, oom-kill, ...
    worker: int | None  # its rank under torchrun
    lines: list[str]  # its traceback or last output; for a stall, the stacks
    file: str | None = None  # with `line`, the innermost frame in the user's own code
    line: int | None = None
    next_step: str | None = None


@dataclass(frozen=True)
class JobNode:
    name: str
    rank: int
    state: NodeState
    exit_code: int | None


@dataclass(frozen=True)
class SweepProgress:
    """How many of a sweep's trials are in each state."""

    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    stopped: int
    stopped_early: int
    paused: str | None  # the error that its first trials had in common
    excluded: dict[str, str]  # the nodes that get no more trials, and the error that theirs had in common
    first_failure: str | None  # the trial's name, and its error
    warning: str | None  # why trials may not be starting, or not be stopped early


@dataclass(frozen=True)
class JobInfo:
    id: str
    name: str | None
    owner: str
    state: JobState
    exit_code: int | None
    attempt: int
    started: datetime.datetime  # while it is queued, when it was submitted
    ended: datetime.datetime | None
    snapshot: str | None
    git: dict[str, object] | None
    command: list[str]
    env: dict[str, str]
    nodes: list[JobNode]
    cause: Cause | None
    isolated: bool
    task: str | None
    gpus: int
    secrets: list[str]  # their names
    waiting_for: Waiting | None = None
    not_restarted: str | None = None  # why a failed job with --restarts was not started again
    checkpoints: list[str] = field(default_factory=list)
    saves: LastSave | None = None
    progress: Progress | None = None  # of a running job, in a listing
    sweep: SweepProgress | None = None  # if this stands for a sweep; `nodes` are then those that its trials can go to
    metrics: dict[str, float | None] = field(default_factory=dict)  # the last values, in a listing; None for nan

    @property
    def is_over(self) -> bool:
        return self.ended is not None


def missing_report(spec: Spec, reports: Mapping[str, Report]) -> str | None:
    """The member from which `describe` needs a full report and has none. The first rank's is nearly always enough."""
    if not reports:
        return None
    name, agreed = _authority(spec, reports)
    return name if reports[name]["ranks"] is None and (agreed or reports[name]["attempt"]) else None


def _authority(spec: Spec, reports: Mapping[str, Report]) -> tuple[str, Verdict | None]:
    """A member that knows the last attempt's ranks, and the verdict on it that counts if all have finished."""
    if spec["linked"] and all(report["over"] for report in reports.values()):
        # After a split, a sole rank and its spare may both have run. A success counts, even in the earlier attempt.
        successes = {name: one for name, one in reports.items() if _has_succeeded(one)}
        reports = successes or reports
    attempt = max(report["attempt"] for report in reports.values())
    known = {name: report["verdict"] for name, report in reports.items() if report["attempt"] == attempt}
    best = None
    if spec["linked"] and all(report["over"] for report in reports.values()):
        best = verdicts.best(one for one in known.values() if one and one["attempt"] == attempt)
    names = [name for name, one in known.items() if not best or (one and {**one, "nodes": {}} == {**best, "nodes": {}})]
    name = max(names, key=lambda name: reports[name]["ranks"] is not None)
    return name, known[name] if best else None


def _has_succeeded(report: Report) -> bool:
    return report["verdict"] is not None and report["verdict"]["state"] == "succeeded"


def describe(
    spec: Spec, reports: Mapping[str, Report], silent: Collection[str], clocks: Mapping[str, float]
) -> JobInfo:
    """`silent` members did not answer. Any other member without a report has lost its record.

    `clocks` says how far ahead of ours each node's clock is.
    """
    attempt, ranks, verdict = 0, spec["members"][: spec["size"]], None
    running = any(not report["over"] for report in reports.values())
    if reports:
        name, agreed = _authority(spec, reports)
        attempt, ranks = reports[name]["attempt"], reports[name]["ranks"] or ranks
        verdict = None if running else _verdict(spec, reports, agreed, attempt, ranks, silent, clocks)

    queued = all(report["queued"] for report in reports.values() if not report["over"])
    started = spec["submitted"] + min((one["waited"] for one in reports.values() if not one["queued"]), default=0)
    ended = None
    if verdict:
        nodes = [JobNode(name, rank, *verdict["nodes"][name]) for rank, name in enumerate(ranks)]
        # By the clock of a node that saw the end; one that was rebooted closed its record whenever it came back.
        witnesses = [report for report in reports.values() if report["verdict"]] or list(reports.values())
        ended = started + max((report["ended"] or 0) - report["started"] for report in witnesses)
    else:
        nodes = [_live_node(name, rank, reports.get(name)) for rank, name in enumerate(ranks)]
    in_order = {name: reports[name] for name in (*ranks, *spec["members"]) if name in reports}
    return JobInfo(
        id=spec["id"],
        name=spec["name"],
        owner=spec["owner"],
        state=verdict["state"] if verdict else "unknown" if not running else "queued" if queued else "running",
        exit_code=verdict["exit_code"] if verdict else None,
        attempt=attempt,
        started=moment(started),
        ended=None if ended is None else moment(ended),
        snapshot=spec["snapshot"],
        git=spec["git"],
        command=spec["command"],
        env=spec["env"],
        nodes=nodes,
        cause=_cause(spec, verdict, reports) if verdict else None,
        isolated=spec["isolate"],
        task=spec["task"],
        gpus=spec["gpus"],
        secrets=spec["secrets"],
        waiting_for=waiting_of(in_order, clocks),
        not_restarted=verdict.get("not_restarted") if verdict else None,
        checkpoints=spec["checkpoints"],
        saves=last_save_of(in_order, clocks),
    )


def _verdict(
    spec: Spec,
    reports: Mapping[str, Report],
    best: Verdict | None,
    attempt: int,
    ranks: list[str],
    silent: Collection[str],
    clocks: Mapping[str, float],
) -> Verdict | None:
    """Every node that answers has finished. None means that the job may live on among those that do not."""
    waits = spec["rejoin_within"] > 0  # then members give a verdict only when nothing else can follow
    if best and (waits or best["state"] != "failed" or 2 * best["witnesses"] > len(spec["members"])):
        return best
    lost = unlinked.lost_members(reports)
    unheard = {name for name in ranks if name in silent and name not in lost}
    could_restart = attempt < spec["restarts"] and (bool(silent) if waits else 2 * len(silent) > len(spec["members"]))
    if could_restart or (unheard and spec["keep_going"] and not best):
        return None
    if best:
        return best

    evidence = [_evidence(name, reports.get(name), name in silent, clocks.get(name, 0.0)) for name in ranks]
    if unheard and all(verdicts.succeeded(item.outcome) for item in evidence if item.node not in unheard):
        return None
    return verdicts.judge(spec, unlinked.blaming_first(lost, evidence), attempt, 0, "")


def _evidence(name: str, report: Report | None, silent: bool, clock: float) -> Evidence:
    if report and report["outcome"]:
        return Evidence(name, (report["outcome_time"] or 0) - clock, report["outcome"])
    return Evidence(
        name, float("inf"), verdicts.lost("it does not answer" if silent else "its record of the job is gone")
    )


def _cause(spec: Spec, verdict: Verdict, reports: Mapping[str, Report]) -> Cause | None:
    cause = verdict["cause"]
    if cause is None:
        return None
    known = {one.name for one in fields(Cause)}
    values: dict[str, Any] = {name: value for name, value in cause.items() if name in known}
    own = reports[cause["node"]]["outcome"] if cause["node"] in reports else None
    if cause["kind"] == "node-lost" and own and own["fault"] and own["fault"]["kind"] == "node-lost":
        values["message"] = own["fault"]["message"]  # the others saw only silence; the node itself knows why
        if reports[cause["node"]]["queued"]:
            values["message"] = "its agent ended while the job was about to start"
    if spec["role"] == "setup" and cause["kind"] != "node-lost":
        values["kind"] = "setup"
    return Cause(**values)


def _live_node(name: str, rank: int, report: Report | None) -> JobNode:
    if report is None:
        return JobNode(name, rank, "unknown", None)
    result = report["outcome"]
    if result is None:
        return JobNode(name, rank, "stopped" if report["over"] else "queued" if report["queued"] else "running", None)
    return JobNode(name, rank, verdicts.node_state(result), result["exit_code"])
