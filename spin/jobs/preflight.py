"""What must be known or done before a job can be submitted: the nodes' snapshot, `setup`, and the routes between them.

It takes three round trips or more, so its findings are remembered. The next job assumes them, and its nodes check.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from spin.config import Node, fold_names
from spin.core.cache import CacheFile
from spin.core.parallel import Results, start_each
from spin.errors import SpinError
from spin.jobs.members import Members
from spin.jobs.options import RunOptions
from spin.jobs.routes import Routes, alone, find_routes
from spin.transport.context import Context
from spin_agent.shared.jobs import Spec
from spin_agent.shared.operations import start

_NEEDS_RENDEZVOUS = r"torchrun|torch\.distributed|accelerate|deepspeed|MASTER_ADDR"

StartAlone = Callable[[Sequence[Node], RunOptions, str], Spec]  # on these nodes, which hold this snapshot


class Findings(NamedTuple):
    snapshot: str | None
    routes: Routes


def setup_of(context: Context) -> start.Setup | None:
    setup = context.config.setup
    return start.Setup(run=setup.run, when=setup.when) if setup else None


class Remembered:
    """The findings of the last preflight on these nodes."""

    def __init__(self, context: Context, ranks: Sequence[Node]) -> None:
        self._ranks = tuple(ranks)
        self._file = CacheFile("preflight", context.config.name, context.workdir, tuple(ranks))

    def read(self, last_pushed: str | None) -> Findings | None:
        record = self._file.read()
        # What the nodes held then, which may be someone else's push; unless this machine has pushed since.
        snapshot = record["held"] if record and record["pushed"] == last_pushed else last_pushed
        if snapshot and len(self._ranks) == 1:
            return Findings(snapshot, alone(self._ranks[0]))
        return Findings(snapshot, Routes(*record["routes"])) if snapshot and record else None

    def write(self, findings: Findings, last_pushed: str | None) -> None:
        """Routes with a problem are tested every time, so that it is said every time, and its end is noticed."""
        record = {"pushed": last_pushed, "held": findings.snapshot, "routes": tuple(findings.routes)}
        self._file.write({} if findings.routes.problem else record)


class Preflight:
    def __init__(
        self,
        context: Context,
        members: Members,
        options: RunOptions,
        start_alone: StartAlone,
        called: Sequence[Node] = (),
    ) -> None:
        """All nodes must reach those that are `called`; by default, the first and the spares."""
        self._called = called
        self._context = context
        self._members = members
        self._options = options
        self._start_alone = start_alone

    def run(self) -> Findings:
        context, members = self._context, self._members
        routing = start_each([tuple(members.all)], self._test_routes)  # beside the rest, to save round trips
        asking = start.preflight(workdir=context.workdir, setup=setup_of(context))
        found = members.require_ranks(context.connections.call_each(members.all, asking))
        snapshot = self._agree_on_snapshot(found)
        self._set_up(found, snapshot)
        return Findings(snapshot, self._settle_routes(routing().values))

    def _set_up(self, found: Mapping[Node, start.Preflight], snapshot: str | None) -> None:
        setup = self._context.config.setup
        due = {node: found[node]["in_use_by"] for node in self._members.all if found[node]["needs_setup"]}
        if not (setup and due):
            return
        if snapshot is None:
            raise SpinError("`setup` has no project to work on", "Push first, or add --push.")
        from spin.jobs.setup import set_up

        errors = set_up(self._context, setup, due, self._options, lambda job: self._start_alone([*due], job, snapshot))
        self._members.require_ranks(Results({}, errors))

    def _agree_on_snapshot(self, found: Mapping[Node, start.Preflight]) -> str | None:
        push = f"`spinctl push {self._context.config.name}`"
        holders: dict[str, list[str]] = {}
        for node in self._members.ranks:
            held = found[node]["defect"] or found[node]["snapshot"] or "nothing"
            holders.setdefault(held, []).append(node.name)
        if len(holders) > 1 or found[self._members.ranks[0]]["defect"]:
            account = "; ".join(f"{fold_names(names)} has {held}" for held, names in holders.items())
            raise SpinError(f"the nodes do not hold one snapshot: {account}", f"Run {push}, or add --push.")
        snapshot = found[self._members.ranks[0]]["snapshot"]
        if self._options.snapshot not in (None, snapshot):
            raise SpinError(
                f"another push has replaced snapshot {self._options.snapshot}, which this command had just pushed",
                "Run it again. To work on two versions at once, give each a `workdir:`.",
                nodes=[node.name for node in self._members.ranks],
            )
        if snapshot is None:
            self._context.reporter.warn(f"this project was never pushed, so the workspace is empty; {push} sends it")
        for node in list(self._members.spares):
            if found[node]["snapshot"] != snapshot or found[node]["defect"]:
                self._members.drop(node, "it holds another snapshot")
        return snapshot

    def _test_routes(self, members: Sequence[Node]) -> Routes:
        masters = self._called or [members[0], *members[len(self._members.ranks) :]]
        return find_routes(self._context.connections, members, masters)

    def _settle_routes(self, tested: Mapping[tuple[Node, ...], Routes]) -> Routes:
        options = self._options
        routes = tested.get(tuple(self._members.all)) or self._test_routes(self._members.all)
        if routes.problem and self._members.spares:
            for node in list(self._members.spares):
                self._members.drop(node, routes.problem.cause)
            return self._settle_routes({})
        if routes.problem:
            meets = options.torch_env and re.search(_NEEDS_RENDEZVOUS, " ".join(options.command))
            may_hang, address = meets and not routes.master_reached, self._members.ranks[0].address
            needs_peers = options.restarts or options.stall_timeout or options.waits or options.needs
            if (may_hang and not address) or needs_peers or routes.has_wrong_address:
                raise routes.problem
            warning = (
                f"{routes.problem.cause}, so the nodes cannot watch each other: one's failure stops the rest only "
                "while `run`, `wait` or `logs --follow` is attached"
            )
            if options.torch_env and not routes.master_reached:  # a script may hide a launcher, with a port of its own
                warning += ". Ranks that try to meet will wait until torch gives up, unless their own port is open"
            self._context.reporter.warn(warning)
        if self._members.absent and len(self._members.all) == 1:
            return routes._replace(loopback=False)  # so that the others can reach it when they come
        return routes
