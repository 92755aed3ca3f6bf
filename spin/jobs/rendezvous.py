"""Finding, by test between the nodes, the address at which the others reach rank 0."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spin.config import Node, fold_names
from spin.errors import SpinError, name_some
from spin.transport.fleet import Fleet, each
from spin_agent.network import LOOPBACK

_HASTY, _PATIENT = 0.05, 3.0  # how long the other addresses get, once one has answered


class Routes(NamedTuple):
    master_addresses: dict[str, str]  # of each node that may come to hold rank 0
    problem: SpinError | None  # if the nodes cannot all connect to each other
    master_reached: bool


def find_routes(fleet: Fleet, members: Sequence[Node], masters: Sequence[Node]) -> Routes:
    if fleet.share_loopback(members):
        return Routes({node.name: LOOPBACK for node in masters}, None, True)
    contacts = fleet.listen(members).all()
    pairs = [(node, master) for master in masters for node in members if node != master]
    pairs += [(members[0], node) for node in members if node not in masters]  # supervisors call both ways

    def probe(patience: float) -> dict[tuple[Node, Node], list[str]]:
        def one(pair: tuple[Node, Node]) -> list[str]:
            return list(
                fleet.call(pair[0], "probe", pem=fleet.pem, contact=contacts[pair[1]], patience=patience)["reached"]
            )

        return each(pairs, one).all()

    reached = probe(_HASTY)
    if all(reached.values()) and not all(_common(master, contacts, reached) for master in masters):
        reached = probe(_PATIENT)
    common = {master: _common(master, contacts, reached) for master in masters}
    addresses = {master.name: (common[master] or contacts[master]["addresses"] or [LOOPBACK])[0] for master in masters}

    problem = None
    next_step = "Give it the `address:` at which they reach it, and let `peer_ports:` through any firewall."
    if failed := [pair for pair, found in reached.items() if not found]:
        target = failed[0][1]
        sources = fold_names(source.name for source, other in failed if other == target)
        tried = name_some(contacts[target]["addresses"]) or "no address: it has none"
        problem = SpinError(
            f"{sources} cannot reach {target.name} (tried {tried}, port {contacts[target]['port']})", next_step
        )
    elif not common[masters[0]]:
        problem = SpinError(f"no one address of {masters[0].name} is reached by all the other nodes", next_step)
    return Routes(addresses, problem, bool(common[masters[0]]))


def _common(master: Node, contacts: Mapping[Node, Any], reached: Mapping[tuple[Node, Node], list[str]]) -> list[str]:
    results = [found for (_, target), found in reached.items() if target == master]
    return [address for address in contacts[master]["addresses"] if all(address in found for found in results)]
