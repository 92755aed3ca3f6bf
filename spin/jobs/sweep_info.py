"""A sweep as the user sees it, or a job that is queued for any nodes: one description, from the members that answer."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection

from spin.jobs.conditions import moment
from spin.jobs.info import Cause, JobInfo, JobNode, JobState, SweepProgress, describe
from spin_agent.shared.jobs import Spec, trial_id
from spin_agent.shared.sweeps import Order, Summary, TrialRecord, voters_among
from spin_agent.shared.verdict import STOPPED_EXIT_CODE

_STARTING = 5.0  # seconds within which a node that has room has taken a trial


@dataclasses.dataclass
class SweepView:
    spec: Spec
    summaries: dict[str, Summary]  # by member

    @property
    def freshest(self) -> str:
        return max(self.summaries, key=lambda name: self.summaries[name]["length"])

    @property
    def best(self) -> Summary:
        return self.summaries[self.freshest]

    @property
    def order(self) -> Order:
        return max((one["order"] for one in self.summaries.values()), key=lambda order: (order["round"], order["stop"]))

    @property
    def is_stopped(self) -> bool:
        return self.order["stop"] or self.best["stopped"]

    @property
    def running_trials(self) -> list[str]:
        runs = self.best["running"] if self.best["kind"] == "sweep" else []
        return [trial_id(self.spec["id"], run["index"], run["run"]) for run in runs]

    def describe(self, silent: Collection[str]) -> JobInfo:
        bare = dataclasses.replace(describe(self.spec, {}, self.spec["members"], {}), nodes=[], cause=None)
        return self._of_sweep(bare) if self.best["kind"] == "sweep" else self._of_job(bare, silent)

    @property
    def _lacks_voters(self) -> bool:
        return all(one["lacks"] == "quorum" for one in self.summaries.values())

    @property
    def is_over(self) -> bool:
        """After a stop, the ledger may never hear of the end on nodes that are down."""
        if self.best["at_rest"] or not self.is_stopped or any(one["runs_here"] for one in self.summaries.values()):
            return self.best["at_rest"]
        is_elsewhere = [not self.summaries.keys() >= set(run["nodes"]) for run in self.best["running"]]
        return self._lacks_voters or (bool(is_elsewhere) and all(is_elsewhere))

    def _ended(self, info: JobInfo, state: JobState, exit_code: int) -> JobInfo:
        ended = moment(max(self.best["ended"] or 0, self.spec["submitted"]))
        return dataclasses.replace(info, state=state, exit_code=exit_code, ended=ended)

    def _of_sweep(self, info: JobInfo) -> JobInfo:
        best, counts = self.best, self.best["counts"]
        waiting = best["total"] - sum(counts.values())
        unrecorded = counts.get("running", 0) if self.is_over else 0  # stopped, with no majority left to say so
        progress = SweepProgress(
            total=best["total"],
            queued=0 if self.is_stopped else waiting,
            running=counts.get("running", 0) - unrecorded,
            succeeded=counts.get("succeeded", 0),
            failed=counts.get("failed", 0),
            stopped=counts.get("stopped", 0) + unrecorded + (waiting if self.is_stopped else 0),
            stopped_early=counts.get("cut", 0),
            paused=None if self.is_stopped or not waiting else best["paused"],
            excluded=best["excluded"],
            first_failure=self._first_failure(),
            warning=(None if self.is_over else self._obstacle()) or self._missing_metric(),
        )
        busy = {name for run in best["running"] for name in run["nodes"]}
        nodes = [
            JobNode(
                name, rank, "unknown" if name not in self.summaries else "running" if name in busy else "queued", None
            )
            for rank, name in enumerate(self.spec["members"])
        ]
        info = dataclasses.replace(info, sweep=progress, nodes=nodes, exit_code=None, ended=None)
        if not self.is_over:
            return dataclasses.replace(info, state="running" if waiting < best["total"] else "queued")
        state: JobState = "paused" if progress.paused else "failed" if progress.failed else "succeeded"
        info = self._ended(
            info, *(("stopped", STOPPED_EXIT_CODE) if self.is_stopped else (state, int(state != "succeeded")))
        )
        final = "stopped" if info.state == "paused" else info.state
        return dataclasses.replace(info, nodes=[dataclasses.replace(node, state=final) for node in nodes])

    def _first_failure(self) -> str | None:
        if not (run := self.best["first_failure"]) or not (ending := run["ending"]):
            return None
        name = f"{self.spec['name'] or self.spec['id']}.{run['index']}"
        return f"{name} failed on {ending['node'] or run['nodes'][0]}: {ending['error']}"

    def _missing_metric(self) -> str | None:
        if not (rule := self.best["missing_metric"]):
            return None
        return f"no trial has printed {rule['first_rung']} values of {rule['metric']}, so none can be stopped early"

    def _obstacle(self) -> str | None:
        if self._lacks_voters:
            first, *others = voters = voters_among(self.spec["members"])
            needed = f"a majority of {', '.join(voters)} to reach each other" if others else first
            return f"it waits for {needed}; to go on elsewhere, stop it and start another sweep with --rest-of"
        for name, summary in self.summaries.items():
            if summary["problem"]:
                return f"{name} cannot store its votes: {summary['problem']}"
            if summary["lacks"] == "secrets":
                return f"{name} waits for the secrets"
        if not self.best["running"] and time.time() - max(self.best["ended"] or 0, self.spec["submitted"]) > _STARTING:
            held = "GPUs" if self.spec["gpus"] else "nodes; a sweep with a higher --per-node can run beside them"
            return f"other jobs have the {held}"
        return None

    def _of_job(self, info: JobInfo, silent: Collection[str]) -> JobInfo:
        """No node that answers has a record of the job itself."""
        run = self.best["only_trial"]
        info = dataclasses.replace(info, state="queued", exit_code=None, ended=None)
        if run and any(name in silent for name in run["nodes"]):
            nodes = [JobNode(name, rank, "unknown", None) for rank, name in enumerate(run["nodes"])]
            return dataclasses.replace(info, state="unknown", nodes=nodes)
        if run and (error := self._why_no_record(run)):
            node = (run["ending"] and run["ending"]["node"]) or run["nodes"][0]
            nodes = [
                JobNode(name, at, "failed" if name == node else "stopped", None) for at, name in enumerate(run["nodes"])
            ]
            cause = Cause(node, "setup", error, None, "start", None, [])
            return dataclasses.replace(self._ended(info, "failed", 125), nodes=nodes, cause=cause)
        return self._ended(info, "stopped", STOPPED_EXIT_CODE) if self.is_stopped and self.is_over and not run else info

    def _why_no_record(self, run: TrialRecord) -> str | None:
        """Only its own first node can say that it is missing, since another's answer may be the later one."""
        own = self.summaries.get(run["nodes"][0])
        if own is None or (own["only_trial"] and own["only_trial"]["ending"]):
            return (run["ending"] and run["ending"]["error"]) or "its record of the job is gone"
        return None
