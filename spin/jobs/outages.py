"""Helping a job through an outage. The controller has no vote, but it knows things that the members may not:

- which members it cannot reach either, which makes it the third voice between two that have lost each other;
- the verdict of members that finished while another was away, and the address of one that has moved;
- the secrets, which no node has on disk;
- that a member answers without a record of the job, and so can be given it again.

A healthy job needs none of this, and costs no request.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping

from spin.config import Node, fold_names
from spin.core.parallel import each
from spin.errors import SpinError, UsageError
from spin.jobs import secrets
from spin.jobs.members import node_params
from spin.transport.context import Context
from spin_agent.shared.jobs import Report, Spec, Verdict, may_rejoin
from spin_agent.shared.operations import jobs, outages
from spin_agent.shared.rpc import in_background


class OutageHelp:
    """Any thread may pass on what it hears."""

    def __init__(self, context: Context, spec: Spec, nodes: Mapping[str, Node], *, following: bool = False) -> None:
        self._context, self._spec, self._nodes = context, spec, nodes
        # In these jobs one side of a split can be as large as the other, so the members must know who is watching.
        is_even = (spec["size"] == 1 and len(spec["members"]) > 1) or (spec["on_end"] and spec["size"] % 2 == 0)
        self.is_following = bool(following and spec["linked"] and is_even)
        self._lock = threading.Lock()
        self._attempt = 0
        self._absent: set[str] = set()  # those that do not answer, or will take no further part
        self._recordless: set[str] = set()  # those of them that are yet to be given the job again
        self._finished: tuple[str, Verdict] | None = None  # a member that has the verdict
        self._moved: dict[str, outages.Whereabouts] = {}
        self._followed: set[Node] = set()
        self._said: set[str] = set()

    @property
    def has_moves(self) -> bool:
        return bool(self._moved)

    def heard(self, name: str, report: Report) -> None:
        verdict = report["verdict"] if report["over"] else None
        with self._lock:
            self._attempt = max(self._attempt, report["attempt"])
            (self._absent.add if report["over"] and not verdict else self._absent.discard)(name)
            known = self._finished[1] if self._finished else None
            if verdict and self._spec["linked"] and (known is None or _precedence(verdict) > _precedence(known)):
                self._finished = (name, verdict)

    def missed(self, name: str, *, has_no_record: bool = False) -> None:
        with self._lock:
            self._absent.add(name)
            if has_no_record:
                self._recordless.add(name)

    def is_wanted_by(self, report: Report) -> bool:
        if report["over"] or report["queued"] or not may_rejoin(self._spec):
            return False
        is_waiting = report["waiting_for"] is not None and report["waiting_for"]["what"] != "back-off"
        return is_waiting or report["lacks"] in ("supervisor", "secrets") or self._finished is not None

    def advise(self, node: Node, report: Report) -> Report:
        """Return the member's report afterwards."""
        report = self._advise(node, report, None)
        if report["lacks"] == "secrets" and (supplies := self._supplies(node)):
            report = self._advise(node, report, supplies)
        return report

    def unfollow(self) -> None:
        """Nothing waits for this. If the program exits first, the agents see its connections close."""
        for node in list(self._followed):
            in_background(self._context.connections.notify, node, outages.unfollow(job=self._spec["id"]))

    def readmit(self, host: Node, report: Report) -> list[Node]:
        """Give the job to the members that lack it, with the help of one that has it. Return those that took it."""
        is_running = not (report["over"] or report["queued"] or self._finished)
        if not (self._recordless and is_running and self._spec["linked"] and self._attempt < self._spec["restarts"]):
            return []
        with self._lock:
            names, self._recordless = self._recordless, set()
        return [self._nodes[name] for name in sorted(names) if self._admit(self._nodes[name], host)]

    def _admit(self, node: Node, host: Node) -> bool:
        context, job = self._context, self._spec["id"]
        try:
            invitation = context.connections.call(host, outages.invite(job=job))
            params = node_params(context, node, invitation["pem"], {})
            admitted = context.connections.call(
                node, outages.admit(spec=self._spec, params=params, invitation=invitation)
            )
        except SpinError as error:
            context.reporter.warn(f"{node.name} has no record of job {job}, and cannot be given it: {error.cause}")
            return False
        context.reporter.note(f"{node.name} had no record of job {job}, and has been given it")
        for warning in admitted["warnings"]:
            context.reporter.warn(f"{node.name}: {warning}")
        return True

    def _advise(self, node: Node, report: Report, supplies: outages.Supplies | None) -> Report:
        verdict = self._verdict()
        with self._lock:
            advice = outages.Advice(
                attempt=self._attempt,
                unreachable=sorted(self._absent),
                following=self.is_following,
                verdict=verdict,
                moved=dict(self._moved),
                supplies=supplies,
            )
        request = outages.advise(job=self._spec["id"], advice=advice, full=report["ranks"] is not None)
        if self.is_following:
            self._followed.add(node)
        advised = self._context.connections.call(node, request)
        if advised["moved"]:
            with self._lock:
                self._moved[node.name] = advised["moved"]
        return advised["report"]

    def _verdict(self) -> Verdict | None:
        if self._finished and not self._finished[1]["nodes"] and self._finished[0] not in self._absent:
            name, request = self._finished[0], jobs.await_job(job=self._spec["id"], wait=0, full=True)
            try:
                self.heard(name, self._context.connections.call(self._nodes[name], request))
            except SpinError:  # the member that is being advised must not be taken for the one that failed
                self.missed(name)
        return self._finished[1] if self._finished and self._finished[1]["nodes"] else None

    def _supplies(self, node: Node) -> outages.Supplies | None:
        context, spec = self._context, self._spec
        if spec["owner"] != context.owner:  # a secret of the same name would be someone else's
            self._cannot_supply(f"only {spec['owner']} can give them")
            return None
        try:
            values = secrets.resolve(context.project.root, spec["secrets"])
        except UsageError as error:
            self._cannot_supply(f"{error.cause}. {error.next_step}")
            return None
        if values:
            self._say(f"sending the secret{'s' * (len(values) > 1)} {', '.join(values)} to {node.name} again")
        return outages.Supplies(secrets=values, base_env=context.connections.transport.base_env(node))

    def _cannot_supply(self, why: str) -> None:
        self._say(f"job {self._spec['id']} waits for its secrets: {why}", is_warning=True)

    def _say(self, text: str, is_warning: bool = False) -> None:
        with self._lock:
            if text not in self._said:
                self._said.add(text)
                (self._context.reporter.warn if is_warning else self._context.reporter.note)(text)


def help_once(
    context: Context, spec: Spec, asked: Mapping[str, Node], reports: dict[str, Report], silent: Collection[str]
) -> None:
    """Do what a command that does not follow the job can, and bring `reports` up to date."""
    helper = OutageHelp(context, spec, asked)
    for name in spec["members"]:
        if name in reports:
            helper.heard(name, reports[name])
        elif name in asked:
            helper.missed(name, has_no_record=name not in silent)
    for name in [name for name in spec["members"] if name in reports]:
        admitted = helper.readmit(asked[name], reports[name])
        request = jobs.await_job(job=spec["id"], wait=0, full=False)
        for node, report in context.connections.call_each(admitted, request).values.items():
            reports[node.name] = report
            helper.heard(node.name, report)

    def advise(names: list[str]) -> None:
        reports.update(each(names, lambda name: helper.advise(asked[name], reports[name])).values)

    advise([name for name, report in reports.items() if helper.is_wanted_by(report)])
    if helper.has_moves:
        advise([name for name, report in reports.items() if not report["over"]])


def remove_boot_entries(context: Context) -> None:
    """Undo `start_at_boot` on all members."""

    def remove(node: Node) -> bool:
        request = outages.remove_boot_entry(base_env=context.connections.transport.base_env(node))
        return context.connections.call(node, request)["removed"]

    results = each(context.members, remove)
    had_one = fold_names(node.name for node, removed in results.values.items() if removed)
    context.reporter.note(f"removed the boot entry on {had_one}" if had_one else "found no boot entry")
    results.all()
    if context.config.start_at_boot:
        context.reporter.warn("`start_at_boot` is still set, so the next job with restarts or on_end adds it again")


def _precedence(verdict: Verdict) -> tuple[bool, int, int, bool]:
    """A success counts most, then the latest attempt. Of two copies of a verdict, the one that names its nodes."""
    return verdict["state"] == "succeeded", verdict["attempt"], verdict["witnesses"], bool(verdict["nodes"])
