"""What only a controller can do for a sweep: bring back secrets, and put members in touch whose ports have changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from spin.config import Node
from spin.core.parallel import Results, each
from spin.errors import UsageError
from spin.jobs import secrets
from spin.jobs.sweep_info import SweepView
from spin.transport.context import Context
from spin_agent.shared.jobs import Contact
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.operations.sweeps import Tended, tend_sweep


def help_once(context: Context, view: SweepView) -> None:
    lacks, spec = {summary["lacks"] for summary in view.summaries.values()}, view.spec
    has_stragglers = view.best["at_rest"] and not all(one["at_rest"] for one in view.summaries.values())
    values = None
    if "secrets" in lacks and spec["owner"] == context.owner:  # a secret of the same name would be someone else's
        try:
            values = secrets.resolve(context.project.root, spec["secrets"])
        except UsageError as error:
            context.reporter.warn(
                f"{spec['name'] or spec['id']} waits for its secrets: {error.cause}. {error.next_step}"
            )
    if values is not None or "quorum" in lacks or has_stragglers:
        reunite(context, spec["id"], [node for node in context.members if node.name in view.summaries], values)


def reunite(
    context: Context, sweep: str, nodes: Sequence[Node], values: Mapping[str, str] | None
) -> Results[Node, Tended]:
    """`values` are the secrets, or None to send nothing that is kept only in memory."""
    connections, contacts = context.connections, dict[str, Contact]()

    def tend(node: Node) -> Tended:
        base_env = connections.transport.base_env(node)
        supplies = None if values is None else Supplies(secrets=dict(values), base_env=base_env)
        return connections.call(node, tend_sweep(sweep=sweep, contacts=contacts, supplies=supplies))

    answers = connections.call_each(nodes, tend_sweep(sweep=sweep, contacts={}, supplies=None))
    contacts.update({node.name: reply["contact"] for node, reply in answers.values.items() if reply["contact"]})
    return each(answers.values, tend) if answers.values else answers
