"""Starting a job: one request to each node, whose agents then start it on all of them or on none.

The request assumes what the last preflight found, and brings a small push along. If a node finds an assumption
outdated, nothing has run, and the job is submitted again after a full push and a new preflight.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING

from spin.config import Node, fold_names
from spin.core import parallel
from spin.errors import MissingProgram, Refused, SpinError, StartError, UsageError, combine, flatten, name_some
from spin.jobs import first_output, unlinked
from spin.jobs.git import git_state_of
from spin.jobs.members import Members, node_params
from spin.jobs.options import RunOptions
from spin.jobs.preflight import Findings, Preflight, Remembered, StartAlone, setup_of
from spin.jobs.recent import RecentJobs
from spin.jobs.routes import Routes
from spin.jobs.spec import build_spec
from spin.reporter import Reporter
from spin.sync.git import Clone
from spin.sync.push import Pusher
from spin.transport.connections import at_its_address
from spin.transport.context import Context
from spin_agent.shared.jobs import Contact, Spec
from spin_agent.shared.loopback import LOOPBACK
from spin_agent.shared.operations import start

if TYPE_CHECKING:
    from spin.sync.push import PreparedPush

_FOLLOWING = (start.CALLED_OFF, start.OUTDATED)


@contextlib.contextmanager
def as_start_errors() -> Iterator[None]:
    """Whatever goes wrong before a job runs has the exit code that says so."""
    try:
        yield
    except UsageError:
        raise
    except SpinError as error:
        raise combine(map(_as_start_error, flatten(error))) from None


class _Outdated(SpinError):
    """The nodes are not as the request assumed."""


class Launch:
    def __init__(self, context: Context, pusher: Pusher, members: Members, options: RunOptions) -> None:
        self._context = context
        self._connections = context.connections
        self._pusher = pusher
        self._members = members
        self._options = options
        self._remembered = Remembered(context, members.ranks)
        self._compares_project = False
        self._reading: Future[str | None] | None = None

    def run(self, *, push: bool, compare_project: bool) -> Spec:
        """With `compare_project`, the user is warned if the project is not what the nodes hold."""
        context, members = self._context, self._members
        self._compares_project = compare_project
        spec = self._submit_assuming(push)
        if spec is None:
            receivers = [*members.all, *context.config.spares]
            if members.spares:  # what a job needs or resumes from is on its own nodes, and not on a spare
                members.connect(self._connections, may_replace=not (self._options.needs or self._options.from_job))
                receivers = members.all
            if push:
                pushed = self._pusher.push(list(dict.fromkeys(receivers)))
                self._options = dataclasses.replace(self._options, snapshot=pushed.snapshot)
            members.require_ranks(parallel.each(members.all, self._connections.link))
            found = Preflight(context, members, self._options, starting_alone(context, self._pusher)).run()
            if not (members.spares or members.absent):
                self._remembered.write(found, self._pusher.last_snapshot())
            spec = self._submit(self._spec(found), found.routes)
        if spec["snapshot"] and self._project_differs_from(spec["snapshot"]):
            context.reporter.warn("the project has changed since the last push; this job runs what was pushed")
        RecentJobs(context.project.name, context.config.name).add(spec)
        return spec

    def _submit_assuming(self, push: bool) -> Spec | None:
        """Skip the preflight if the last one is remembered. Whether a spare is there must be asked each time."""
        context, ranks = self._context, self._members.ranks
        found = self._remembered.read(self._pusher.last_snapshot())
        if found is None or self._members.spares or (push and context.config.spares):
            return None
        connecting = parallel.start_each(ranks, functools.partial(self._connections.link, unconfirmed=True))
        prepared = self._pusher.prepare_small(ranks) if push else None
        connecting().all()
        if push and prepared is None:
            return None
        found = found._replace(snapshot=prepared.snapshot if prepared else self._options.snapshot or found.snapshot)
        try:
            return self._submit(self._spec(found), found.routes, assuming=True, push=prepared)
        except _Outdated:
            return None

    def _spec(self, found: Findings) -> Spec:
        root = self._context.project.root
        if self._compares_project and Clone.around(root):
            futures.wait([self._read_project()])  # reading it also notes whether it has been committed since
        return build_spec(self._context, self._members, self._options, found, git_state_of(root, found.snapshot))

    def _read_project(self) -> Future[str | None]:
        """Start to work out the project's snapshot, unless that has begun."""
        self._reading = self._reading or parallel.start(self._pusher.current_snapshot)
        return self._reading

    def _project_differs_from(self, snapshot: str) -> bool:
        try:
            return self._compares_project and self._read_project().result() != snapshot
        except SpinError:  # a file that cannot be read; the next push says which
            return False

    def _submit(self, spec: Spec, routes: Routes, assuming: bool = False, push: PreparedPush | None = None) -> Spec:
        nodes, spares, failed = self._members.all, set(self._members.spares), threading.Lock()

        def submit(node: Node) -> start.Accepted:
            try:
                submission = self._submission(node, spec, routes, assuming, push)
                if assuming and not (spec["waits"] or spec["terminal"]):
                    self._connections.prefetch(node, first_output.request(spec["id"]))
                return self._connections.call(
                    node, start.submit(submission=submission, payload=push.payload if push else b"")
                )
            except SpinError as error:
                # The others would wait for a node that never got the request.
                if node not in spares and not isinstance(error, Refused) and failed.acquire(blocking=False):
                    self._abandon(spec)
                raise

        try:
            with unlinked.relaying_notices(self._connections, spec, nodes):
                submitting = parallel.start_each(nodes, submit)
                if self._compares_project:
                    self._read_project()  # while the nodes work
                importlib.import_module("spin.jobs.job")  # needed next, and free while the replies are on their way
                results = submitting()
            replies = self._require_success(results, assuming)
        except BaseException:
            if not self._abandon(spec):
                stop = f"spinctl stop {self._context.config.name} {spec['id']}"
                self._context.reporter.warn(f"no node could be told to give up the job. If it starts, `{stop}` ends it")
            raise
        if push:
            push.finish({node: reply["pushed"] for node, reply in replies.items() if reply["pushed"] is not None})
        self._report(replies)
        return spec

    def _submission(
        self, node: Node, spec: Spec, routes: Routes, assuming: bool, push: PreparedPush | None
    ) -> start.Submission:
        leader = self._members.ranks[0]
        contacts: dict[str, Contact] = {}
        if spec["linked"] and routes.contacts:
            for peer in self._members.all[1:] if node == leader else [leader]:
                contacts[peer.name] = at_its_address(peer, routes.contacts[peer.name], routes.loopback)
            if node != leader:  # so that every start tests the address that torch will use
                contacts[leader.name] = {**contacts[leader.name], "addresses": [routes.master_addresses[leader.name]]}
        has_peers = bool(contacts or self._members.absent) or any(need["contact"] for need in spec["needs"])
        params = node_params(self._context, node, self._connections.pem if has_peers else None, self._options.secrets)
        assumed = start.Assumed(contact=routes.contacts.get(node.name), setup=setup_of(self._context))
        return start.Submission(
            spec=spec,
            params=params,
            shared_folders=self._context.config.shared_folders,
            contacts=contacts,
            assumed=assumed if assuming else None,
            push=push.request if push else None,
        )

    def _require_success(
        self, results: parallel.Results[Node, start.Accepted], assuming: bool
    ) -> dict[Node, start.Accepted]:
        """Raise the errors of the nodes that failed by themselves, and not of those that only followed them."""
        failures = [results.errors[node] for node in self._members.ranks if node in results.errors]
        codes = [error.code if isinstance(error, Refused) else None for error in failures]
        # If the job has started on any node, a second submission would run it twice.
        if assuming and start.OUTDATED in codes and None not in codes and not results.values:
            raise _Outdated("the nodes have changed")
        if failures:
            # To its peers, a node that is down looks like an outdated route.
            own = [error for error, code in zip(failures, codes, strict=True) if code not in _FOLLOWING]
            outdated = [error for error, code in zip(failures, codes, strict=True) if code == start.OUTDATED]
            raise combine(own or outdated or failures)
        return self._members.require_ranks(results)

    def _report(self, replies: Mapping[Node, start.Accepted]) -> None:
        reporter = self._context.reporter
        report_warnings(reporter, {node: reply["warnings"] for node, reply in replies.items()})
        if unseen := dict.fromkeys(path for node in self._members.ranks for path in replies[node]["unseen"]):
            reporter.note(
                f"this job runs in a copy of the snapshot, and will not see {name_some(unseen)}; "
                "list what it needs under `shared:`, or use --from"
            )
        if mismatch := replies[self._members.ranks[0]]["mismatch"]:
            reporter.warn(mismatch)

    def _abandon(self, spec: Spec) -> bool:
        """Return whether any rank has heard. The others then give up, or lose it as a running job would."""
        request = start.abandon(job=spec["id"], workdir=spec["workdir"])
        told = parallel.each(self._members.all, lambda node: self._connections.notify(node, request)).values
        return any(told[node] for node in self._members.ranks)


def starting_alone(context: Context, pusher: Pusher) -> StartAlone:
    """For starting `setup`, whose nodes need nothing of each other."""

    def start_alone(nodes: Sequence[Node], options: RunOptions, snapshot: str) -> Spec:
        members = Members(nodes, [], context.reporter)
        routes = Routes({}, True, {nodes[0].name: LOOPBACK}, SpinError("not tested"), False)
        spec = build_spec(context, members, options, Findings(snapshot, routes), None)
        spec.update({"activate": None, "on_end": None, "subdir": ""})
        return Launch(context, pusher, members, options)._submit(spec, routes)

    return start_alone


def report_warnings(reporter: Reporter, warnings: Mapping[Node, Sequence[str]]) -> None:
    """Each text once, with the nodes that gave it."""
    givers: dict[str, list[str]] = {}
    for node, texts in warnings.items():
        for text in dict.fromkeys(texts):
            givers.setdefault(text, []).append(node.name)
    for text, names in givers.items():
        reporter.warn(f"{fold_names(names)}: {text}")


def _as_start_error(error: SpinError) -> SpinError:
    kind = MissingProgram if isinstance(error, Refused) and error.code == "127" else StartError
    return kind(error.cause, error.next_step, nodes=error.nodes)
