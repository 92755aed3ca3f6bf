"""What only a controller can do for a sweep: bring back secrets, and put members in touch whose ports have changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from spin.config import Node
from spin.core.parallel import Results, each
from spin.errors import UsageError
from spin.jobs import secrets
from spin.jobs.sweep_info import SweepView
from spin.transport.context import Context
from spin_agent.shared.jobs import Contact, Spec
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.operations.sweeps import Resumed, resume_sweep


def help_once(context: Context, views: Iterable[SweepView]) -> None:
    reconnected: set[frozenset[str]] = set()  # sweeps on the same nodes share what they know of each other's ports
    for view in views:
        lacks, names = {summary["lacks"] for summary in view.summaries.values()}, frozenset(view.summaries)
        has_stragglers = view.best["at_rest"] and not all(one["at_rest"] for one in view.summaries.values())
        values = _secrets_of(context, view.spec) if "secrets" in lacks else None
        if values is not None or has_stragglers or ("quorum" in lacks and names not in reconnected):
            reconnect(context, view.spec["id"], [node for node in context.members if node.name in names], values)
            reconnected.add(names)


def _secrets_of(context: Context, spec: Spec) -> dict[str, str] | None:
    if spec["owner"] != context.owner:  # a secret of the same name would be someone else's
        return None
    try:
        return secrets.resolve(context.project.root, spec["secrets"])
    except UsageError as error:
        context.reporter.warn(f"{spec['name'] or spec['id']} waits for its secrets: {error.cause}. {error.next_step}")
        return None


def reconnect(
    context: Context, sweep: str, nodes: Sequence[Node], values: Mapping[str, str] | None
) -> Results[Node, Resumed]:
    """`values` are the secrets, or None to send nothing that is kept only in memory."""
    connections, contacts = context.connections, dict[str, Contact]()

    def resume(node: Node) -> Resumed:
        base_env = connections.transport.base_env(node)
        supplies = None if values is None else Supplies(secrets=dict(values), base_env=base_env)
        return connections.call(node, resume_sweep(sweep=sweep, contacts=contacts, supplies=supplies))

    answers = connections.call_each(nodes, resume_sweep(sweep=sweep, contacts={}, supplies=None))
    contacts.update({node.name: reply["contact"] for node, reply in answers.values.items() if reply["contact"]})
    return each(answers.values, resume) if answers.values else answers
