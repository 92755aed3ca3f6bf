"""Handing a sweep to its nodes, which then need no controller. All freeze the code before any is given the sweep."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from spin.config import Node, fold_names
from spin.core import parallel
from spin.errors import SpinError, combine, name_some
from spin.jobs.git import git_state_of
from spin.jobs.launch import report_warnings, starting_alone
from spin.jobs.members import Members, node_params
from spin.jobs.options import RunOptions
from spin.jobs.placement import Pool
from spin.jobs.preflight import Findings, Preflight
from spin.jobs.recent import RecentJobs
from spin.jobs.spec import build_spec
from spin.sync.push import Pusher
from spin.transport.connections import at_its_address
from spin.transport.context import Context
from spin_agent.shared.jobs import NodeParams, Spec
from spin_agent.shared.loopback import LOOPBACK
from spin_agent.shared.operations import sweeps
from spin_agent.shared.sweeps import Definition, Factor, Halving, parameters_of, voters_among
from spin_agent.shared.trial_commands import with_parameters


class Unfit(Exception):
    """The nodes cannot take it together. None has been given it."""

    def __init__(self, error: SpinError) -> None:
        self.error = error


@contextlib.contextmanager
def _nothing_given() -> Iterator[None]:
    try:
        yield
    except SpinError as error:
        raise Unfit(error) from None


class SweepLaunch:
    def __init__(self, context: Context, pusher: Pusher, pool: Pool, options: RunOptions) -> None:
        self._context, self._connections, self._pusher = context, context.connections, pusher
        self._pool, self._options = pool, options

    def run(self, kind: Literal["sweep", "job"], factors: list[Factor], halving: Halving | None, push: bool) -> Spec:
        context, nodes = self._context, self._answering()
        reading = None if push else parallel.start(self._pusher.current_snapshot)
        with _nothing_given():
            found = self.preflight(nodes, push)
        members, git = Members(nodes, [], context.reporter), git_state_of(context.project.root, found.snapshot)
        spec = build_spec(context, members, self._options, found, git)
        spec.update({"size": self._pool.size, "frozen": spec["id"]})
        routes = found.routes
        contacts = {
            node.name: at_its_address(node, routes.contacts[node.name], routes.loopback)
            for node in nodes
            if routes.contacts
        }
        try:
            with _nothing_given():
                devices = self._prepare(nodes, with_parameters(spec, 0, parameters_of(factors, 0)) if factors else spec)
            workers, patterns = [node.name for node in nodes if devices[node]], list(context.config.metrics)
            definition = Definition(
                kind=kind, spec=spec, workers=workers, factors=factors, halving=halving, patterns=patterns
            )

            def open_on(node: Node) -> None:
                params = self._params(node, nodes)
                request = sweeps.open_sweep(
                    definition=definition, params=params, devices=devices[node], contacts=contacts
                )
                self._connections.call(node, request)

            parallel.each(nodes, open_on).all()
        except BaseException:
            self._abandon(nodes, spec)
            raise
        with contextlib.suppress(SpinError):  # a file that cannot be read; the next push says which
            if reading and found.snapshot and reading.result() != found.snapshot:
                context.reporter.warn(f"the project has changed since the last push; this {kind} runs what was pushed")
        RecentJobs(context.project.name, context.config.name).add(spec)
        return spec

    def preflight(self, nodes: Sequence[Node], push: bool) -> Findings:
        options = self._options
        if push:
            options = dataclasses.replace(options, snapshot=self._pusher.push(list(nodes)).snapshot)
        voters = voters_among([node.name for node in nodes])
        called = [node for node in nodes if self._pool.size > 1 or node.name in voters]
        members = Members(nodes, [], self._context.reporter)
        return Preflight(self._context, members, options, starting_alone(self._context, self._pusher), called).run()

    def _answering(self) -> list[Node]:
        linked = parallel.each(self._pool.nodes, self._connections.link)
        self._pass_over(self._pool.nodes, linked.errors)
        return list(linked.values)

    def _params(self, node: Node, nodes: Sequence[Node]) -> NodeParams:
        return node_params(
            self._context, node, self._connections.pem if len(nodes) > 1 else None, self._options.secrets
        )

    def _prepare(self, nodes: Sequence[Node], first: Spec) -> dict[Node, list[str]]:
        """Return each node's devices."""

        def prepare(node: Node) -> sweeps.Prepared:
            members = [node.name, *(other.name for other in nodes if other != node)][: first["size"]]
            address = first["master_addresses"].get(node.name, LOOPBACK)
            example: Spec = {**first, "members": members, "master_addresses": {node.name: address}}
            return self._connections.call(node, sweeps.prepare_sweep(example=example, params=self._params(node, nodes)))

        answers = parallel.each(nodes, prepare)
        replies = answers.values
        short = {node: SpinError(*why, nodes=[node.name]) for node in replies if (why := replies[node]["shortage"])}
        self._pass_over(nodes, {**answers.errors, **short})
        report_warnings(self._context.reporter, {node: reply["warnings"] for node, reply in replies.items()})
        if unseen := dict.fromkeys(path for reply in replies.values() for path in reply["unseen"]):
            self._context.reporter.note(
                f"each run has a copy of the snapshot, and will not see {name_some(unseen)}; "
                "list what it needs under `shared:`"
            )
        return {node: replies[node]["devices"] if node in replies else [] for node in nodes}

    def _pass_over(self, nodes: Sequence[Node], errors: Mapping[Node, SpinError]) -> None:
        if len(nodes) - len(errors) < self._pool.size:
            raise combine(errors.values())
        for cause in dict.fromkeys(error.cause for error in errors.values()):
            names = fold_names(node.name for node, error in errors.items() if error.cause == cause)
            self._context.reporter.warn(f"{names} is passed over: {cause}")

    def _abandon(self, nodes: Sequence[Node], spec: Spec) -> None:
        request = sweeps.abandon_sweep(sweep=spec["id"], workdir=spec["workdir"])
        parallel.each(nodes, lambda node: self._connections.notify(node, request))
