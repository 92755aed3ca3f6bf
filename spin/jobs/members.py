"""The nodes of a job that is starting. It needs every rank, and goes on without a spare that fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from spin.config import Node
from spin.core.parallel import Results
from spin.reporter import Reporter
from spin.transport.context import Context
from spin_agent.shared.jobs import NodeParams

T = TypeVar("T")


class Members:
    def __init__(self, ranks: Sequence[Node], spares: Sequence[Node], reporter: Reporter) -> None:
        self.ranks = list(ranks)
        self.spares = list(spares)
        self.absent: list[Node] = []  # spares that do not answer now, and are given the job when they do
        self._reporter = reporter

    @property
    def all(self) -> list[Node]:
        return self.ranks + self.spares

    def require_ranks(self, results: Results[Node, T]) -> dict[Node, T]:
        """Raise the ranks' errors, and drop each spare that has one."""
        for node in list(self.spares):
            if error := results.errors.pop(node, None):
                self.drop(node, error.cause)
        return results.all()

    def drop(self, spare: Node, why: str) -> None:
        self.spares.remove(spare)
        self._reporter.warn(f"the spare {spare.name} is left out: {why}")


def node_params(context: Context, node: Node, pem: str | None, secrets: Mapping[str, str]) -> NodeParams:
    base_env, setup = context.connections.transport.base_env(node), context.config.setup
    return NodeParams(
        name=node.name,
        pem=pem,
        base_env=base_env,
        address=node.address,
        slots=node.slots,
        secrets=dict(secrets),
        devices=None,
        gpu_env={},
        login=None,
        has_given_env=base_env is not None,
        setup=[setup.run, *setup.when] if setup else None,
        shared_folders=list(context.config.shared_folders),
    )
