"""Bringing one manifest to many nodes, for push and copy: stage everywhere, and only then apply everywhere.

The node that lacks least is the seed. The controller fills it, and the others fetch from each other down a binary
tree while that goes on. Whatever peers could not supply, the controller sends itself.
"""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from typing import TYPE_CHECKING, TypeVar

from spin.config import Node, fold_names
from spin.core.parallel import Results, each, gather, start, start_each
from spin.errors import Conflict, ConnectionLost, Refused, SpinError, Unreachable, combine, flatten, name_some
from spin.sync.content import Content
from spin.transport.context import Context
from spin.transport.link import Link
from spin_agent.shared.operations import Request, sync

if TYPE_CHECKING:
    from spin_agent.shared.jobs import Contact

T = TypeVar("T")
Advance = Callable[[int], None]
_DIRECT_BYTES = 256 << 10  # to all nodes together
_PROGRESS_INTERVAL = 0.5
SPARE_TIMEOUT = 5.0  # seconds for a spare to answer, once all other nodes have


def new_token() -> str:
    return os.urandom(16).hex()


def sources_of(position: int) -> list[int]:
    """The positions in the tree that a node fetches from: first its parent's, then each further ancestor's."""
    return [(position - 1) // 2, *sources_of((position - 1) // 2)] if position else []


def spares_among(context: Context, nodes: Collection[Node]) -> set[Node]:
    """Those that a transfer can do without. If it goes to spares alone, there are none."""
    spares = set(context.config.spares).intersection(nodes)
    return spares if len(spares) < len(nodes) else set()


def await_links(links: dict[Node, futures.Future[Link]], spares: set[Node], timeout: float) -> Results[Node, Link]:
    """Wait for the nodes, and then for `timeout` more for the spares. A dead one takes far longer to fail."""
    futures.wait([link for node, link in links.items() if node not in spares])
    late = futures.wait(links.values(), timeout).not_done
    results = gather({node: link for node, link in links.items() if link not in late})
    for node in (node for node, link in links.items() if link in late):
        results.errors[node] = Unreachable("it does not answer", nodes=[node.name])
    return results


class Distribution:
    def __init__(
        self,
        context: Context,
        content: Content,
        *,
        token: str,
        copy: bool = False,
        force: bool = False,
        dry_run: bool = False,
        stays: Callable[[str], bool] = lambda path: False,
        spare_timeout: float = SPARE_TIMEOUT,
    ) -> None:
        """`stays` says whether a path that has left the manifest is merely ignored now, and so must not be deleted."""
        self._context = context
        self._connections = context.connections
        self._content = content
        self._force = force
        self._dry_run = dry_run
        self._stays = stays
        self._spare_timeout = spare_timeout
        self._token = token
        self._copy = copy
        self._links: dict[Node, Link] = {}  # a transfer lives in one connection
        self._replies: dict[Node, sync.Staged] = {}
        self._contacts: dict[Node, Contact] | None = None

    def run(self, connections: Results[Node, Link]) -> tuple[dict[Node, sync.Staged], dict[Node, sync.Applied]]:
        """Return what each node planned and did. Spares that fail are left out, with a warning."""
        self._links = self._tolerating_spares(connections) if connections.values else connections.all()
        applied = {}
        try:
            self._stage()
            if not self._dry_run:
                self._check_conflicts()
                self._fill()
                applied = self._apply()
        except BaseException:
            for link in self._links.values():
                link.close()  # this cancels its requests and releases its lock; staged files are kept
            raise
        for node in self._links.keys() - applied.keys():  # applying has released the others
            self._links[node].send(sync.release(token=self._token))
        return {node: self._replies[node] for node in self._links}, applied

    # Planning.

    def _stage(self) -> None:
        self._delta, payload = self._content.guess(len(self._links))
        released = list(filter(self._stays, self._delta["removed"])) if self._delta else []
        while True:
            results = self._stage_on_all(self._request(released, payload))
            if not any(isinstance(error, Refused) and error.code == "busy" for error in results.errors.values()):
                break
            self._wait_for_locks()
        self._replies = results.values  # first: a spare that writes a disk for other nodes must not be left out
        self._tolerating_spares(results)

        if lacking := [node for node, reply in self._replies.items() if not (reply["plan"] or reply["shared_with"])]:
            self._send_manifest(lacking, released)
        more = {node: list(filter(self._stays, plan["dropped"])) for node, plan in self._plans().items()}
        again = [node for node in more if more[node]]
        self._replies.update(self._on(again, lambda node: self._stage_on(node, released + more[node], payload)))

    def _stage_on_all(self, request: Request[sync.Staged]) -> Results[Node, sync.Staged]:
        """A warm connection may turn out to be dead. If it delivers the request later, that only stages."""

        def working(node: Node, link: Link) -> Link:
            return link if link.await_greeting() else self._connections.link(node)

        replies = {node: link.send(request) for node, link in self._links.items()}
        importlib.import_module("spin.sync.results")  # needed later, and free while the replies are on their way
        doubtful = {node: start(working, node, link) for node, link in self._links.items() if not link.is_greeted}
        confirmed = await_links(doubtful, spares_among(self._context, self._links), self._spare_timeout)
        for node, link in confirmed.values.items():
            if link is not self._links[node]:
                self._links[node], replies[node] = link, link.send(request)
        results = gather({node: reply for node, reply in replies.items() if node not in confirmed.errors})
        results.errors.update(confirmed.errors)
        return results

    def _stage_on(self, node: Node, released: list[str], payload: bytes | None = None) -> sync.Staged:
        return self._links[node].call(self._request(released, payload))

    def _request(self, released: list[str], payload: bytes | None) -> Request[sync.Staged]:
        return sync.stage(
            workdir=self._context.workdir,
            token=self._token,
            owner=self._context.owner,
            snapshot=self._content.snapshot,
            delta=self._delta,
            released=released,
            copy=self._copy,
            force=self._force,
            dry_run=self._dry_run,
            payload=payload or b"",
        )

    def _wait_for_locks(self) -> None:
        """Another transfer holds some of the nodes. Release all, then lock them in name order, to avoid deadlock."""
        workdir, owner, told = self._context.workdir, self._context.owner, False
        while True:
            self._on(list(self._links), lambda node: self._links[node].call(sync.release(token=self._token)))
            try:
                for node in sorted(self._links, key=lambda node: node.name):
                    wait = 2 + os.urandom(1)[0] / 128
                    self._links[node].call(sync.reserve(workdir=workdir, token=self._token, owner=owner, wait=wait))
                return
            except Refused as error:
                if error.code != "busy":
                    raise
                if not told:
                    self._context.reporter.note(f"{error.nodes[0]}: {error.cause}; waiting")
                told = True
                time.sleep(0.1)

    def _send_manifest(self, lacking: list[Node], released: list[str]) -> None:
        """Send the whole manifest to nodes that lack it. A large one is sent once, and they fetch it from peers."""
        packed = self._content.packed_manifest()
        informed = list(self._plans())
        informed += [self._content.holder] if self._content.holder else []
        relayed = len(packed) * len(lacking) > _DIRECT_BYTES and len(informed) + len(lacking) > 1

        def stage(node: Node) -> sync.Staged:
            link, sources = self._links[node], self._contacts_of(informed[:2]) if relayed and informed else []
            if sources:
                request = sync.fetch_manifest(pem=self._connections.pem, sources=sources, token=self._token)
                if link.call(request)["fetched"] and (reply := self._stage_on(node, released))["plan"]:
                    return reply
            link.call(sync.give_manifest(payload=packed))
            return self._stage_on(node, released)

        if relayed and not informed:
            first = start_each(lacking[:1], stage)
            self._contacts_of([])
            self._replies.update(self._tolerating_spares(first()))
            informed, lacking = [node for node in lacking[:1] if node in self._links], lacking[1:]
        elif relayed:
            self._contacts_of([])
        self._replies.update(self._on(lacking, stage))

    def _check_conflicts(self) -> None:
        if not self._force and (found := conflicts(self._plans(), self._context.owner)):
            raise combine(found)

    # Filling.

    def _fill(self) -> None:
        missing = {node: plan["missing_bytes"] for node, plan in self._plans().items()}
        holder = self._content.holder
        relays = bool(holder) or len(missing) > 1
        with self._context.reporter.progress("sending", sum(missing.values())) as advance:
            while incomplete := [node for node in self._plans() if missing[node]]:
                if not relays or sum(missing[node] for node in incomplete) <= _DIRECT_BYTES:
                    self._upload(incomplete, advance)
                    return
                seed = holder or min(self._plans(), key=missing.__getitem__)
                followers = [node for node in incomplete if node != seed]
                before = dict(missing)
                missing.update(self._relay(seed, followers, before, advance))
                cut_off = [node for node in followers if node in self._links and missing[node]]
                if (
                    cut_off
                    and (seed == holder or seed in self._links)
                    and all(missing[n] == before[n] for n in cut_off)
                ):
                    names = fold_names(node.name for node in cut_off)
                    self._context.reporter.warn(
                        f"{names} cannot get the content from {seed.name}, so it is sent directly, which is slower. "
                        "If a firewall is between them, open `peer_ports:`."
                    )
                    relays = False
                else:
                    self._on(cut_off, lambda node: self._links[node].call(sync.expect()))

    def _relay(self, seed: Node, followers: list[Node], missing: dict[Node, int], advance: Advance) -> dict[Node, int]:
        """Return the bytes that each still lacks."""
        tree = [seed, *followers]
        self._contacts_of([])

        def fetch(node: Node) -> int:
            link, lacking = self._links[node], missing[node]
            sources = self._contacts_of(tree[at] for at in sources_of(tree.index(node)))
            fetched = link.send(sync.fetch(pem=self._connections.pem, sources=sources, token=self._token))
            while True:
                done = futures.wait([fetched], _PROGRESS_INTERVAL).done
                before, lacking = lacking, (fetched.result() if done else link.call(sync.progress()))["missing_bytes"]
                advance(before - lacking)
                if done:
                    return lacking

        fetching = start_each(followers, fetch)
        if missing.get(seed):
            self._upload([seed], advance)
        return {**self._tolerating_spares(fetching()), seed: 0}

    def _upload(self, nodes: list[Node], advance: Advance) -> None:
        from spin.sync.upload import upload

        def fill(node: Node) -> None:
            link = self._links[node]
            upload(link, self._content, link.call(sync.missing())["chunks"], advance)

        self._on(nodes, fill)

    def _contacts_of(self, nodes: Iterable[Node]) -> list[Contact]:
        if self._contacts is None:
            holder = [self._content.holder] if self._content.holder else []
            self._contacts = self._connections.listen([*self._links, *holder]).values
        return [self._contacts[node] for node in nodes if node in self._contacts]

    # Applying.

    def _apply(self) -> dict[Node, sync.Applied]:
        busy = [node for node, plan in self._plans().items() if not plan["idle"]]
        try:
            return self._tolerating_spares(gather({node: self._links[node].send(sync.apply()) for node in busy}))
        except SpinError as error:
            for one in flatten(error):
                one.next_step = f"{one.next_step} Other nodes may have the new files; the next push mends that.".strip()
            raise

    # Asking many nodes.

    def _plans(self) -> dict[Node, sync.Planned]:
        """The plans of the nodes that do the work. Of nodes that share a disk, only one has a plan."""
        return {node: plan for node in self._links if (plan := self._replies[node]["plan"])}

    def _on(self, nodes: Iterable[Node], function: Callable[[Node], T]) -> dict[Node, T]:
        return self._tolerating_spares(each(nodes, function))

    def _tolerating_spares(self, results: Results[Node, T]) -> dict[Node, T]:
        writes_for_others = {reply["shared_with"] for reply in self._replies.values()}
        for node, error in list(results.errors.items()):
            if node in self._context.config.spares and error.nodes and node.name not in writes_for_others:
                self._context.reporter.warn(f"the spare {node.name} is left out: {error.cause}")
                del results.errors[node]
                if link := self._links.pop(node, None):
                    link.close()
        return results.all()


def conflicts(plans: dict[Node, sync.Planned], owner: str) -> list[SpinError]:
    found: list[SpinError] = []
    next_step = "Nothing was changed. `pull` fetches the node's version; --force moves it aside."
    for node, plan in plans.items():
        if other := plan["other_owner"]:
            advice = "Nothing was changed. Put {user} in `workdir:` to have your own, or take it over with --force."
            found.append(Conflict(f"the workspace belongs to {other}, and you are {owner}", advice, nodes=[node.name]))
        for reason in dict.fromkeys(plan["conflicts"].values()):
            paths = name_some(path for path, why in plan["conflicts"].items() if why == reason)
            found.append(Conflict(f"{paths}: {reason}", next_step, nodes=[node.name]))
    return found


def retrying(action: Callable[[], T], also: type[SpinError] = ConnectionLost, tries: int = 3) -> T:
    """Start a transfer again if a connection breaks. What was staged is kept, so little is sent twice."""
    for _ in range(tries - 1):
        try:
            return action()
        except SpinError as error:
            if not all(isinstance(one, ConnectionLost | also) for one in flatten(error)):
                raise
    return action()
