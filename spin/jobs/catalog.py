"""Finding a project's jobs, by asking the nodes."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from spin.config import Node
from spin.core.parallel import Results, each
from spin.errors import SpinError, UsageError, combine, name_some
from spin.jobs.info import JobInfo, describe, missing_report
from spin.jobs.outages import help_once
from spin.jobs.recent import RecentJobs
from spin.jobs.troubles import warn_of_troubles
from spin.transport.context import Context
from spin_agent.shared import saves
from spin_agent.shared.jobs import Report, Spec, may_rejoin, sweep_of, trial_id
from spin_agent.shared.operations.jobs import Listing, Search, list_jobs

if TYPE_CHECKING:
    from spin.jobs.sweep_info import SweepView
    from spin_agent.shared.operations.sweeps import Trials


@dataclass(frozen=True)
class JobList:
    jobs: list[JobInfo]  # newest first
    unreachable: list[str]


class Catalog:
    def __init__(
        self,
        context: Context,
        job: str | None = None,
        nodes: Sequence[Node] = (),
        *,
        only: Sequence[str] | None = None,
        search: Search | None = None,
        trials: Literal["running"] | None = None,
    ) -> None:
        """Ask all members, or only `nodes`, for all of the project's jobs and sweeps, or for one or `only` some by id.

        A sweep's trials are left out, unless they are named or `trials` asks for them.
        """
        self._context = context
        self._recent = RecentJobs(context.project.name, context.config.name)
        self.errors: dict[str, SpinError] = {}
        self.specs: dict[str, Spec] = {}
        self.sweeps: dict[str, SweepView] = {}  # also of the jobs that were queued for any nodes
        self._reports: dict[str, dict[str, Report]] = collections.defaultdict(dict)  # by job, then by node
        self._asked = {node.name: node for node in nodes or context.members}
        wanted = [job] if job else None if only is None else list(only)
        self._ask(wanted, search)
        if trials and (running := [trial for view in self.sweeps.values() for trial in view.running_trials]):
            self._ask(running)
        if search and search["reference"] is None:
            self._keep_latest()
        self._help_through_outages(self._asked)

        if self.errors:
            answered, launched = self._asked.keys() - self.errors.keys(), self._recent.read()
            unseen = [
                spec for spec in launched if answered.isdisjoint(spec["members"]) and spec["id"] not in self.sweeps
            ]
            self.specs.update((spec["id"], spec) for spec in unseen if wanted is None or spec["id"] in wanted)
        self._describe()

    @classmethod
    def matching(cls, context: Context, reference: str | None) -> Catalog:
        """Only the jobs that `find` needs for this reference."""
        if not isinstance(reference, str | None):
            raise UsageError(f"{reference!r} does not name a job", "Give its id or its name, as text.")
        if reference and sweep_of(reference):
            return cls(context, reference)
        return cls(context, search=Search(reference=reference, owner=context.owner))

    def is_placed(self, job: str) -> bool:
        """Whether it is a job that has its nodes."""
        return job not in self.sweeps or bool(self._reports[job])

    def has_kept_saves(self, job: str) -> bool:
        """Whether it looked after its checkpoint paths itself, rather than leave them to a job beside it."""
        newest = saves.newest(report["saves"] for report in self._reports[job].values())
        return newest is not None and not newest.get("kept_by_another")

    def read_trials(self, sweep: str, only: int | None = None) -> Trials:
        from spin_agent.shared.operations.sweeps import read_trials

        node = self._asked[self.sweeps[sweep].freshest]
        return self._context.connections.call(node, read_trials(sweep=sweep, only=only))

    def _ask(self, only: list[str] | None, search: Search | None = None) -> None:
        request = list_jobs(project=self._context.project.name, only=only, full=False, search=search)
        nodes = [node for name, node in self._asked.items() if name not in self.errors]
        self._take(self._context.connections.call_each(nodes, request))
        self._fetch_full_reports(self._asked)

    def _keep_latest(self) -> None:
        """Each node has sent its own latest job, and so of the older ones some reports are missing."""
        specs = {**{sweep: view.spec for sweep, view in self.sweeps.items()}, **self.specs}
        latest = max((spec["submitted"] for spec in specs.values() if spec["role"] != "setup"), default=0)
        for job in (job for job, spec in specs.items() if spec["submitted"] < latest):
            for found in (self.specs, self.sweeps, self._reports):
                found.pop(job, None)

    def _describe(self) -> None:
        answered, clocks = self._asked.keys() - self.errors.keys(), self._context.connections.clock_offsets()
        self.specs.update((sweep, view.spec) for sweep, view in self.sweeps.items() if not self.is_placed(sweep))
        self.jobs = [
            describe(spec, self._reports[job], silent, clocks)
            if self.is_placed(job)
            else self.sweeps[job].describe(silent)
            for job, spec in sorted(self.specs.items(), key=lambda item: item[1]["submitted"], reverse=True)
            for silent in [set(spec["members"]) - answered]
        ]

    def _take(self, answers: Results[Node, Listing]) -> None:
        for node, error in answers.errors.items():
            self.errors[node.name] = error
            for reports in self._reports.values():
                reports.pop(node.name, None)
        for node, listing in answers.values.items():
            for problem in listing["unreadable"]:
                self._context.reporter.warn(f"{node.name}: {problem}")
            self.specs.update(listing["specs"])
            for job, report in listing["reports"].items():
                self._reports[job][node.name] = report
            for sweep, (spec, summary) in listing["sweeps"].items():
                from spin.jobs.sweep_info import SweepView

                self.sweeps.setdefault(sweep, SweepView(spec, {})).summaries[node.name] = summary

    def _fetch_full_reports(self, nodes: dict[str, Node]) -> None:
        """Ask another member about each job whose first rank is away, or disagrees with the rest."""
        wanted: dict[Node, list[str]] = collections.defaultdict(list)

        def ask(node: Node) -> Listing:
            request = list_jobs(project=self._context.project.name, only=wanted[node], full=True)
            return self._context.connections.call(node, request)

        while True:
            for job, reports in self._reports.items():
                if name := missing_report(self.specs[job], reports) if job in self.specs else next(iter(reports), None):
                    wanted[nodes[name]].append(job)
                    del reports[name]  # the answer replaces it, unless the record has just been removed
            if not wanted:
                return
            self._take(each(wanted, ask))
            wanted.clear()

    def _help_through_outages(self, nodes: dict[str, Node]) -> None:
        for job, spec in self.specs.items():
            reports = self._reports[job]
            if may_rejoin(spec) and not all(report["over"] for report in reports.values()):
                silent = {name for name in spec["members"] if name in self.errors}
                help_once(self._context, spec, nodes, reports, silent)
        self._fetch_full_reports(nodes)
        if self.sweeps:
            from spin.jobs import sweep_recovery

            sweep_recovery.help_once(self._context, self.sweeps.values())

    @property
    def of_interest(self) -> list[JobInfo]:
        """A `setup` is a job too, but one that succeeded is not listed."""
        return [job for job in self.jobs if self.specs[job.id]["role"] != "setup" or job.state != "succeeded"]

    def listing(self, reference: str | None) -> JobList:
        if reference is not None:
            return JobList([self.find(reference)], list(self.errors))
        self._recent.replace(self.specs[job.id] for job in self.of_interest)
        return JobList(self.of_interest, list(self.errors))

    def find(self, reference: str | None) -> JobInfo:
        """By id, name (the latest) or unique prefix; a trial also as SWEEP.NUMBER. With none, the owner's latest."""
        if not isinstance(reference, str | None):
            raise UsageError(f"{reference!r} does not name a job", "Give its id or its name, as text.")
        if reference is None:
            matches = [job for job in self.of_interest if job.owner == self._context.owner][:1]
        else:
            matches = [job for job in self.jobs if job.id == reference]
            matches = matches or [job for job in self.jobs if job.name == reference][:1]
            matches = matches or [job for job in self.jobs if reference and job.id.startswith(reference)]
            matches = matches or self._find_trial(reference)
        if len(matches) == 1:
            warn_of_troubles(self._context.reporter, matches[0].id, self._reports[matches[0].id])
            return matches[0]
        if matches:
            raise UsageError(f"{reference} could be {name_some(job.id for job in matches)}", "Give more of the id.")
        if len(self.errors) == len(self._context.members):
            raise combine(self.errors.values())
        name, project = self._context.config.name, self._context.project.name
        silent = f" ({name_some(self.errors)} did not answer)" if self.errors else ""
        if reference is None:
            raise SpinError(
                f"you have no job of {project} on {name}{silent}", f"`spinctl run {name} -- CMD` starts one."
            )
        raise UsageError(f"{project} has no job {reference} on {name}{silent}", f"`spinctl jobs {name}` lists them.")

    def _find_trial(self, reference: str) -> list[JobInfo]:
        name, _, number = reference.rpartition(".")
        sweep = next((job for job in self.jobs if job.sweep and name and name in (job.name, job.id[: len(name)])), None)
        if sweep and sweep.sweep and re.fullmatch(r"[0-9]{1,9}", number) and int(number) < sweep.sweep.total:
            if not (records := self.read_trials(sweep.id, int(number))["trials"]):
                raise SpinError(f"trial {reference} has not started", "`spinctl results` shows the state of each.")
            reference = trial_id(sweep.id, int(number), records[0]["run"])
        if sweep_of(reference):
            self._ask([reference])
            self._describe()
        return [job for job in self.jobs if job.id == reference]

    def find_placed(self, reference: str | None) -> JobInfo:
        """As `find`, for what needs a job's nodes."""
        found = self.find(reference)
        if found.sweep:
            name = found.name or found.id
            raise UsageError(
                f"{name} is a sweep, and this is for one job", f"Name one of its trials, such as {name}.0."
            )
        if not self.is_placed(found.id):
            raise SpinError(f"job {found.id} is {found.state}, and no node that answers has its files")
        return found

    def find_to_stop(self, reference: str | None) -> JobInfo:
        """A name can stand for many jobs, and means the owner's one that is not over."""
        own = [job for job in self.jobs if job.owner == self._context.owner and reference in (None, job.name)]
        running = [job for job in own if job.state in ("queued", "running")]
        if len({self.specs[job.id]["folder"] for job in running}) > 1:  # the tasks of one command have one
            raise UsageError(
                f"several jobs are running or queued: {name_some(job.id for job in running)}",
                "Give the id of the one to stop.",
            )
        if running:
            return running[0]
        found = own[0] if reference and own else self.find(reference)
        if reference and found.name == reference and found.owner != self._context.owner:
            raise UsageError(f"the job named {reference} is {found.owner}'s", f"To stop it, give its id, {found.id}.")
        return found
