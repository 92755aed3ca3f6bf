"""How each node of a set is doing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from spin.config import Node
from spin.core.parallel import each
from spin.errors import Unreachable
from spin.transport.context import Context
from spin_agent.shared.devices import Gpu
from spin_agent.shared.operations import start
from spin_agent.shared.operations.jobs import running
from spin_agent.shared.operations.nodes import gpus
from spin_agent.shared.operations.warm import WarmParent, warm_parents


@dataclass(frozen=True)
class NodeStatus:
    name: str
    spare: bool
    reachable: bool
    error: str | None = None
    snapshot: str | None = None
    up_to_date: bool = False  # whether the snapshot is the project as it is now
    workspace: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    gpu_problem: str | None = None
    jobs: list[str] = field(default_factory=list)  # running there, of any project
    queued: list[str] = field(default_factory=list)
    defect: str | None = None  # why the workspace holds no whole snapshot; a push mends it
    warm: list[WarmParent] = field(default_factory=list)  # the processes that hold imports for warm starts


@dataclass(frozen=True)
class Status:
    nodes: list[NodeStatus]


def status(context: Context, nodes: Sequence[Node], local_snapshot: str | None) -> Status:
    def read_node(node: Node) -> NodeStatus:
        link = context.connections.link(node)
        asked_preflight = link.send(start.preflight(workdir=context.workdir))
        asked_gpus = link.send(gpus(base_env=context.connections.transport.base_env(node)))
        asked_warm = link.send(warm_parents())
        jobs = link.call(running())["jobs"]
        preflight, found = asked_preflight.result(), asked_gpus.result()
        snapshot = None if preflight["defect"] else preflight["snapshot"]
        return NodeStatus(
            name=node.name,
            spare=node in context.config.spares,
            reachable=True,
            snapshot=snapshot,
            up_to_date=snapshot is not None and snapshot == local_snapshot,
            defect=preflight["defect"],
            workspace=preflight["workspace"],
            gpus=found["gpus"],
            gpu_problem=found["problem"],
            jobs=[job["id"] for job in jobs if not job["queued"]],
            queued=[job["id"] for job in jobs if job["queued"]],
            warm=asked_warm.result()["parents"],
        )

    answers = each(nodes, read_node)
    for node, error in answers.errors.items():
        reachable = not isinstance(error, Unreachable)
        answers.values[node] = NodeStatus(node.name, node in context.config.spares, reachable, error.explanation)
    return Status([answers.values[node] for node in nodes])
