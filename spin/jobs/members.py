"""The nodes of a job that is starting. It needs every rank, and goes on without a spare that fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from spin.config import Node
from spin.core import parallel
from spin.core.parallel import Results
from spin.errors import Gone, SpinError, Unreachable
from spin.reporter import Reporter
from spin.sync.distribution import SPARE_TIMEOUT, await_links
from spin.transport.connections import Connections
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

    def connect(self, connections: Connections, may_replace: bool) -> None:
        """Wait only briefly for spares. With `may_replace`, one that answers takes the rank of a node that does not."""
        linking = {node: parallel.start(connections.link, node) for node in self.all}
        results = await_links(linking, set(self.spares), SPARE_TIMEOUT)
        # Any other error, such as a refused login, is the user's to mend, and would not pass by itself.
        away = [node for node in self.all if _is_away(results.errors.get(node))]
        down = [node for node in self.ranks if node in away]
        ready = [node for node in self.spares if node in results.values]
        if may_replace and len(down) <= len(ready):
            for node, spare in zip(down, ready, strict=False):
                self.spares.remove(spare)
                self.ranks[self.ranks.index(node)] = spare
                self.absent.append(node)
                cause = results.errors.pop(node).cause
                self._reporter.warn(f"{node.name}: {cause}. The spare {spare.name} takes its place")
        for node in [node for node in self.spares if node in away]:
            self.spares.remove(node)
            self.absent.append(node)
            self._reporter.warn(f"the spare {node.name} is left out for now: {results.errors.pop(node).cause}")
        self.require_ranks(results)

    def require_ranks(self, results: Results[Node, T]) -> dict[Node, T]:
        """Raise the ranks' errors, and drop each spare that has one."""
        for node in list(self.spares):
            if error := results.errors.pop(node, None):
                self.drop(node, error.cause)
        return results.all()

    def drop(self, spare: Node, why: str) -> None:
        self.spares.remove(spare)
        self._reporter.warn(f"the spare {spare.name} is left out: {why}")


def _is_away(error: SpinError | None) -> bool:
    from spin.transport.ssh.ssh_errors import DENIED

    return isinstance(error, Unreachable) and not isinstance(error, Gone) and error.cause != DENIED[0]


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
