"""Which nodes a job goes to."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spin.config import Node, select_nodes
from spin.core.parallel import each
from spin.errors import SpinError, UsageError, combine
from spin.transport.context import Context
from spin_agent.shared.operations import start


class Pool(NamedTuple):
    """For placing late: any `size` of these nodes, whichever come free first."""

    nodes: Sequence[Node]
    size: int


def count_of_any(choice: str) -> int | None:
    match = re.fullmatch(r"any(?::(\d{1,6}))?", choice)
    return int(match[1] or 1) if match else None


def pool_of(context: Context, choice: str, among: str | None = None) -> Pool:
    if (count := count_of_any(choice)) is None:
        if among is not None:
            raise UsageError(
                "--among is for choosing nodes, and these are chosen already", "Use it with --nodes any:N."
            )
        nodes = place(context, choice, 0)
        return Pool(nodes, len(nodes))
    nodes = select_nodes(context.config, None if among == "all" else among)
    _require_fit(context, count, nodes)
    return Pool(nodes, count)


def _require_fit(context: Context, count: int, nodes: Sequence[Node]) -> None:
    if not 0 < count <= len(nodes):
        raise UsageError(f"any:{count} does not fit {context.config.name}", f"Ask for 1 to {len(nodes)} nodes.")


def place(context: Context, choice: str, gpus: int, env: Mapping[str, str] | None = None) -> tuple[Node, ...]:
    """`choice` is "all", "any[:N]", or names and positions. `gpus` is how many each node must have."""
    if (count := count_of_any(choice)) is not None:
        return _least_busy(context, count, gpus, env or {})
    return select_nodes(context.config, None if choice == "all" else choice)


def _least_busy(context: Context, count: int, gpus: int, env: Mapping[str, str]) -> tuple[Node, ...]:
    nodes, connections = context.config.nodes, context.connections
    _require_fit(context, count, nodes)

    def ask(node: Node) -> start.Load:
        config, base_env = context.config, connections.transport.base_env(node)
        request = start.load(
            workdir=context.workdir,
            base_env=base_env,
            activate=config.activate,
            env={**config.env, **env},
            of_gpus=gpus > 0,
        )
        return connections.call(node, request)

    loads = each(nodes, ask)
    fitting = {node: load for node, load in loads.values.items() if load["gpus"] >= gpus}
    if len(fitting) < count:
        wanted = f"{count} node{'s' * (count > 1)}" + (f" with {gpus} GPUs" if gpus else "")
        shortage = SpinError(f"the job asks for {wanted}, and there are {len(fitting)}", "Ask for less.")
        raise combine([shortage, *loads.errors.values()])
    for node, error in loads.errors.items():
        context.reporter.warn(f"{node.name} is passed over: {error.cause}")

    def busyness(node: Node) -> tuple[float, int]:
        load = fitting[node]
        return (load["gpus_wanted"] + gpus) / (load["gpus"] or 1), load["jobs"]

    chosen = sorted(fitting, key=busyness)[:count]
    return tuple(node for node in nodes if node in chosen)
