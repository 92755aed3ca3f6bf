"""Starting a job on all of its nodes or on none: survey, find routes, prepare everywhere, then start."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from spin.config import Node, fold_names
from spin.errors import MissingProgram, Refused, SpinError, StartError, UsageError, combine, flatten, name_some
from spin.jobs.catalog import remember
from spin.jobs.options import RunOptions
from spin.jobs.rendezvous import Routes, find_routes
from spin.target import Target
from spin.transport.fleet import Results, each, start_each
from spin_agent.jobs.model import Seat, Spec
from spin_agent.network import LOOPBACK

T = TypeVar("T")
_NEEDS_RENDEZVOUS = r"torchrun|torch\.distributed|accelerate|deepspeed|MASTER_ADDR"


def launch(
    target: Target,
    ranks: Sequence[Node],
    spares: Sequence[Node],
    options: RunOptions,
    local_snapshot: Callable[[], str | None],
) -> Spec:
    return _Launch(target, ranks, spares, options).run(local_snapshot)


@contextlib.contextmanager
def as_start_errors() -> Iterator[None]:
    """Whatever goes wrong before a job runs has the exit code that says so."""
    try:
        yield
    except UsageError:
        raise
    except SpinError as error:
        raise combine(map(_as_start_error, flatten(error))) from None


class _Launch:
    def __init__(self, target: Target, ranks: Sequence[Node], spares: Sequence[Node], options: RunOptions) -> None:
        self._target = target
        self._fleet = target.fleet
        self._options = options
        self._ranks = list(ranks)
        self._spares = list(spares)

    @property
    def _members(self) -> list[Node]:
        return self._ranks + self._spares

    def run(self, local_snapshot: Callable[[], str | None]) -> Spec:
        git = start_each([self._target.project.root], _git_state)
        surveying = start_each(self._members, self._survey)
        local = start_each([0], lambda _: local_snapshot())
        surveys = self._dropping_spares(surveying())
        snapshot = self._agree_on_snapshot(surveys)
        routes = self._find_routes()
        spec = self._spec(snapshot, routes, surveys[self._ranks[0]]["port"], *git().all().values())
        self._start(spec, self._prepare(spec))
        if snapshot and local().values.get(0) != snapshot:
            self._target.reporter.warn("the project has changed since the last push; this job runs what was pushed")
        remember(self._target, spec)
        return spec

    def _survey(self, node: Node) -> dict[str, Any]:
        asking = {"ports": self._target.config.peer_ports, "wants_port": node == self._ranks[0]}
        return self._fleet.call(node, "survey", workdir=self._target.workdir, **asking)

    def _agree_on_snapshot(self, surveys: dict[Node, dict[str, Any]]) -> str | None:
        push = f"`spinctl push {self._target.config.name}`"
        holders: dict[str, list[str]] = {}
        for node in self._ranks:
            held = "an interrupted push" if surveys[node]["interrupted"] else surveys[node]["snapshot"] or "nothing"
            holders.setdefault(held, []).append(node.name)
        if len(holders) > 1 or surveys[self._ranks[0]]["interrupted"]:
            account = "; ".join(f"{fold_names(names)} has {held}" for held, names in holders.items())
            raise SpinError(f"the nodes do not hold one snapshot: {account}", f"Run {push}, or add --push.")
        snapshot: str | None = surveys[self._ranks[0]]["snapshot"]
        if snapshot is None:
            self._target.reporter.warn(f"this project was never pushed, so the workspace is empty; {push} sends it")
        for node in list(self._spares):
            if surveys[node]["snapshot"] != snapshot or surveys[node]["interrupted"]:
                self._drop(node, "it holds another snapshot")
        return snapshot

    def _find_routes(self) -> Routes:
        options = self._options
        if len(self._members) == 1:
            return Routes({self._ranks[0].name: LOOPBACK}, None, True)
        routes = find_routes(self._fleet, self._members, [self._ranks[0], *self._spares])
        if routes.problem and self._spares:
            for node in list(self._spares):
                self._drop(node, routes.problem.cause)
            return self._find_routes()
        if routes.problem:
            meets = options.torch_env and re.search(_NEEDS_RENDEZVOUS, " ".join(options.command))
            would_hang = meets and not routes.master_reached and not self._ranks[0].address
            if would_hang or options.restarts or options.stall_timeout:  # these two are the supervisors' to decide
                raise routes.problem
            self._target.reporter.warn(
                f"{routes.problem.cause}, so the nodes cannot watch each other: one's failure stops the rest only "
                "while `run`, `wait` or `logs --follow` is attached"
            )
        return routes

    def _spec(self, snapshot: str | None, routes: Routes, port: int, git: dict[str, object] | None) -> Spec:
        target, config, options = self._target, self._target.config, self._options
        return Spec(
            id=os.urandom(4).hex(),
            name=options.name,
            project=target.project.name,
            owner=target.owner,
            submitted=time.time(),
            snapshot=snapshot,
            git=git,
            command=list(options.command),
            env={**config.env, **options.env},
            members=[node.name for node in self._members],
            size=len(self._ranks),
            workdir=target.workdir,
            subdir=target.project.subdir,
            activate=config.activate,
            on_end=config.on_end,
            grace=options.grace,
            timeout=options.timeout,
            stall_timeout=options.stall_timeout,
            lost_after=config.lost_after,
            restarts=options.restarts,
            keep_going=options.keep_going,
            torch_env=options.torch_env,
            literal=options.literal,
            isolate=bool(options.isolate or options.restarts or options.from_job),
            shared=list(config.shared),
            from_job=options.from_job,
            log_limit=config.log_limit,
            linked=routes.problem is None,
            loopback=self._fleet.share_loopback(self._members),
            peer_ports=list(config.peer_ports) if config.peer_ports else None,
            master_addresses=routes.master_addresses,
            master_port=port,
        )

    def _prepare(self, spec: Spec) -> dict[str, Any]:
        """Return the supervisors' contacts."""
        pem = self._fleet.pem if spec["linked"] and len(spec["members"]) > 1 else None

        def prepare(node: Node) -> dict[str, Any]:
            base_env = self._fleet.transport.base_env(node)
            seat = Seat(name=node.name, pem=pem, base_env=base_env, address=node.address, slots=node.slots)
            return self._fleet.call(node, "prepare", spec=spec, seat=seat)

        try:
            prepared = self._dropping_spares(each(self._members, prepare))
        except BaseException:
            self._call_off(spec)
            raise
        if unseen := dict.fromkeys(path for node in self._ranks for path in prepared[node]["unseen"]):
            self._target.reporter.note(
                f"this job runs in a copy of the snapshot, and will not see {name_some(unseen)}; "
                "list what it needs under `shared:`, or use --from"
            )
        for node, reply in prepared.items():
            if reply["contact"] and node.address and not spec["loopback"]:
                reply["contact"]["addresses"] = [node.address]
        return {node.name: reply["contact"] for node, reply in prepared.items()}

    def _start(self, spec: Spec, contacts: dict[str, Any]) -> None:
        try:
            self._dropping_spares(self._fleet.call_each(self._members, "start", job=spec["id"], contacts=contacts))
        except BaseException:
            self._call_off(spec)
            raise

    def _call_off(self, spec: Spec) -> None:
        """A node that this does not reach abandons a prepared job by itself, and ends a started one as node-lost."""
        each(self._members, lambda node: self._fleet.notify(node, "abandon", job=spec["id"], workdir=spec["workdir"]))

    def _dropping_spares(self, results: Results[Node, T]) -> dict[Node, T]:
        for node in list(self._spares):
            if error := results.errors.pop(node, None):
                self._drop(node, error.cause)
        return results.all()

    def _drop(self, spare: Node, why: str) -> None:
        self._spares.remove(spare)
        self._target.reporter.warn(f"the spare {spare.name} is left out: {why}")


def _as_start_error(error: SpinError) -> SpinError:
    kind = MissingProgram if isinstance(error, Refused) and error.code == "127" else StartError
    return kind(error.cause, error.next_step, nodes=error.nodes)


def _git_state(root: Path) -> dict[str, object] | None:
    if not any((folder / ".git").exists() for folder in (root, *root.parents)):
        return None
    import subprocess

    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        output = subprocess.run(argv, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = output.decode(errors="replace").splitlines()
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    if headers.get("branch.oid", "(initial)") == "(initial)":
        return None
    return {"commit": headers["branch.oid"], "branch": headers["branch.head"], "dirty": len(lines) > len(headers)}
