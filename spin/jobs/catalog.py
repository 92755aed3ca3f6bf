"""Finding a project's jobs, by asking the nodes."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from spin.config import Node
from spin.core.parallel import Results, each
from spin.errors import SpinError, UsageError, combine, name_some
from spin.jobs.info import JobInfo, describe, missing_report
from spin.jobs.outages import help_once
from spin.jobs.recent import RecentJobs
from spin.jobs.troubles import warn_of_troubles
from spin.transport.context import Context
from spin_agent.shared.jobs import Report, Spec, may_rejoin
from spin_agent.shared.operations.jobs import Listing, list_jobs


@dataclass(frozen=True)
class JobList:
    jobs: list[JobInfo]  # newest first
    unreachable: list[str]


class Catalog:
    def __init__(self, context: Context, job: str | None = None, nodes: Sequence[Node] = ()) -> None:
        """Ask all members, or only `nodes`, for all of the project's jobs, or for one by its full id."""
        self._context = context
        self._recent = RecentJobs(context.project.name, context.config.name)
        self.errors: dict[str, SpinError] = {}
        self.specs: dict[str, Spec] = {}
        self._reports: dict[str, dict[str, Report]] = collections.defaultdict(dict)  # by job, then by node
        asked = {node.name: node for node in nodes or context.members}
        request = list_jobs(project=context.project.name, only=[job] if job else None, full=False)
        self._take(context.connections.call_each(asked.values(), request))
        self._fetch_full_reports(asked)
        self._help_through_outages(asked)

        answered = asked.keys() - self.errors.keys()
        if self.errors:
            launched = self._recent.read()
            unseen = [spec for spec in launched if answered.isdisjoint(spec["members"]) and job in (None, spec["id"])]
            self.specs.update((spec["id"], spec) for spec in unseen)
        clocks = context.connections.clock_offsets()
        self.jobs = [
            describe(spec, self._reports[spec["id"]], set(spec["members"]) - answered, clocks)
            for spec in sorted(self.specs.values(), key=lambda spec: spec["submitted"], reverse=True)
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

    @property
    def of_interest(self) -> list[JobInfo]:
        """A `setup` is a job too, but one that succeeded is not listed."""
        return [job for job in self.jobs if self.specs[job.id]["role"] != "setup" or job.state != "succeeded"]

    def listing(self, reference: str | None) -> JobList:
        self._recent.replace(self.specs[job.id] for job in self.of_interest)
        return JobList(self.of_interest if reference is None else [self.find(reference)], list(self.errors))

    def find(self, reference: str | None) -> JobInfo:
        """By id, name (the latest) or unique prefix. With none, the owner's latest."""
        if not isinstance(reference, str | None):
            raise UsageError(f"{reference!r} does not name a job", "Give its id or its name, as text.")
        if reference is None:
            matches = [job for job in self.of_interest if job.owner == self._context.owner][:1]
        else:
            matches = [job for job in self.jobs if job.id == reference]
            matches = matches or [job for job in self.jobs if job.name == reference][:1]
            matches = matches or [job for job in self.jobs if reference and job.id.startswith(reference)]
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

    def find_to_stop(self, reference: str | None) -> JobInfo:
        """A name can stand for many jobs, and means the owner's one that is not over."""
        own = [job for job in self.jobs if job.owner == self._context.owner and reference in (None, job.name)]
        running = [job for job in own if job.state in ("queued", "running")]
        if len(running) > 1:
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
