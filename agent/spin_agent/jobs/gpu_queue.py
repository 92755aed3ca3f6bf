"""Who gets this node's GPUs next: first come, first served.

A job may claim only what leaves enough free for every job ahead of it. So none is ever delayed by a later one; and
since jobs join the queues of all their nodes in one order, none can wait for another in a circle.

After an upgrade, the earlier version's agent still holds the jobs that it queued. They count as ahead of ours.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable, Mapping, NamedTuple, Sequence

from ..channel import in_background
from ..places import Places
from ..refusal import Refusal
from . import claims
from .claims import Claim
from .folder import queued_elsewhere
from .model import Spec

_TICK = 0.1
_OTHERS_TICK = 0.6  # while someone else's process is in the way; each look costs two runs of nvidia-smi


class Wish(NamedTuple):
    gpus: int
    holder: str


class Ticket:
    """One job's place in this node's queue."""

    def __init__(self, spec: Spec, env: Mapping[str, str], places: Places) -> None:
        self.env = env
        self.cards = claims.usable(env)
        self.count, self.holder = self._wish(spec)
        self._places = places
        self._earlier_elsewhere = {other["id"] for other in queued_elsewhere(places)}
        self.granted: Callable[[Claim], None] | None = None  # None while the job waits for something else
        if self.count > len(self.cards):
            raise Refusal(f"it has {len(self.cards)} GPUs, and the job asks for {self.count}", "Ask for fewer.")

    def behind(self, ours: Sequence[Ticket]) -> list[Wish]:
        """What is wanted by the jobs ahead of it: those of another version's agent, then `ours`."""
        theirs = queued_elsewhere(self._places) if self._earlier_elsewhere else []
        wishes = [self._wish(spec) for spec in theirs if spec["id"] in self._earlier_elsewhere]
        return wishes + [Wish(other.count, other.holder) for other in ours]

    def _wish(self, spec: Spec) -> Wish:
        count = min(spec["gpus"], len(self.cards)) if spec["gpus_optional"] else spec["gpus"]
        return Wish(count, f"job {spec['id']} of {spec['owner']}")


class GpuQueue:
    def __init__(self) -> None:
        self.submitting = threading.Lock()  # held by a controller while it adds a job to several nodes' queues
        self._lock = threading.Lock()
        self._tickets: list[Ticket] = []
        self._serving = False

    def claim_now(self, ticket: Ticket) -> Claim:
        users = claims.used_by_others(ticket.env) if ticket.count else {}
        with self._lock:
            users.update(claims.claimed(ticket.cards))
            ahead = ticket.behind(self._tickets)
            if claim := _claim(ticket, users, ahead):
                return claim
            facts = [f"GPU {index} is held by {user}" for index, user in sorted(users.items())]
            facts += [f"{other.holder} waits for {other.gpus}" for other in ahead[:3]]
        raise Refusal(
            f"it cannot spare {ticket.count} of its GPUs: {'; '.join(facts)}", "Add --queue to wait for them."
        )

    def demand(self, env: Mapping[str, str]) -> tuple[int, int]:
        """How many GPUs are busy or waited for, and how many there are."""
        cards = claims.usable(env)
        busy = {**claims.used_by_others(env), **claims.claimed(cards)}
        return len(busy) + sum(ticket.count for ticket in list(self._tickets)), len(cards)

    def join(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets.append(ticket)
            if not self._serving:
                self._serving = True
                in_background(self._serve)

    def leave(self, ticket: Ticket) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._tickets.remove(ticket)

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._serving = bool(self._tickets)
                if not self._serving:
                    return
                hopeful = self._next_in_line()
            if hopeful is None:
                time.sleep(_TICK)
            elif not self._grant(hopeful):
                time.sleep(_OTHERS_TICK)

    def _next_in_line(self) -> Ticket | None:
        """The first job that Spin's own claims leave room for. This is cheap, and usually there is none."""
        cards = self._tickets[0].cards
        room = len(cards) - len(claims.claimed(cards))
        for ticket in self._tickets:
            room -= ticket.count
            if room < 0:
                return None
            if ticket.granted:
                return ticket
        return None

    def _grant(self, ticket: Ticket) -> bool:
        try:
            users = claims.used_by_others(ticket.env)
        except Refusal:
            return False  # nvidia-smi may recover
        with self._lock:
            if ticket not in self._tickets or ticket.granted is None:
                return True
            ahead = ticket.behind(self._tickets[: self._tickets.index(ticket)])
            claim = _claim(ticket, {**users, **claims.claimed(ticket.cards)}, ahead)
            if claim:
                self._tickets.remove(ticket)
                ticket.granted(claim)
            return claim is not None


def _claim(ticket: Ticket, users: Mapping[int, str], ahead: Sequence[Wish]) -> Claim | None:
    free = [gpu for gpu in ticket.cards if gpu["index"] not in users]
    fits = not ticket.count or len(free) >= sum(wish.gpus for wish in ahead) + ticket.count
    return claims.take(free, ticket.count, ticket.holder) if fits else None
