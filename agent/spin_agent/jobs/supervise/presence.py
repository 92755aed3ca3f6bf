"""Failure detection: which members one member hears, and so which of them it reports to.

A member watches the candidates for coordinator, up to the first that it hears. If it hears none before itself, it is
the coordinator, and watches everybody. A watched member is *present*, or *absent* once it has been silent for
`lost_after` seconds, and is present again when it is heard. Time in which this member was not running does not count.
"""

from __future__ import annotations

import collections
from typing import Collection, Iterable, Iterator, Sequence

# Only the first few members may coordinate, and fewer are asked at once, so an outage does not make all call all.
CANDIDATES, _WIDEST_WINDOW = 16, 8

CONTROLLER_TIMEOUT = 12.0  # a controller that follows a job is heard at least every 5 s
_VOUCHED_FOR = 30.0


class Presence:
    def __init__(self, order: Sequence[str], me: str, lost_after: float, connected_by: float, now: float) -> None:
        """Until `connected_by`, nobody is absent while the first connections are still being made."""
        self.position = order.index(me)
        self.coordinator: str | None = None  # None if every candidate is absent
        # When each was last heard, or first expected. The one that has been silent longest is first.
        self.present: collections.OrderedDict[str, float] = collections.OrderedDict()
        self.absent: dict[str, float] = {}
        self.unheard: set[str] = set()  # present only because they have not been watched for long
        self.refused: set[str] = set()  # their machines answer, but no supervisor does
        self._order, self._me, self._lost_after, self._connected_by = order, me, lost_after, connected_by
        self._window = 1  # how many candidates are asked at once
        self._watched = 0  # how many members, from the first
        self._choose_coordinator(now)

    def hear(self, member: str, now: float) -> bool:
        """Return whether that is news."""
        has_returned, is_first = self.absent.pop(member, None) is not None, member in self.unheard
        self.unheard.discard(member)
        self.refused.discard(member)
        if has_returned or member in self.present:
            self.present[member] = now
            self.present.move_to_end(member)
        if has_returned:
            self._choose_coordinator(now)
        return has_returned or is_first

    def excuse(self, lapse: float, now: float) -> None:
        for heard in (self.present, self.absent):
            heard.update({member: min(last + lapse, now) for member, last in heard.items()})

    def advance(self, now: float, on_beat: bool) -> bool:
        """Return whether a member has become absent."""
        before = len(self.absent)
        is_connecting = now < self._connected_by and self.unheard and not self.absent
        while not is_connecting and self.present and now - next(iter(self.present.values())) > self._lost_after:
            member, last = self.present.popitem(last=False)
            self.absent[member] = last
            self.unheard.discard(member)
        is_news = len(self.absent) > before
        if on_beat:
            # Many members may be lost together, and trying successors one by one would take `lost_after` for each.
            is_searching = self.absent and self.coordinator in self.unheard
            self._window = min(2 * self._window, _WIDEST_WINDOW) if is_searching else 1
        if on_beat or is_news:
            self._choose_coordinator(now)
        return is_news

    def silent_since(self, when: float) -> Iterator[str]:
        """The present members that were last heard before then."""
        for member, last in self.present.items():
            if last >= when:
                return
            yield member

    def _choose_coordinator(self, now: float) -> None:
        candidates = self._order[:CANDIDATES]
        lead = next((at for at, member in enumerate(candidates) if member not in self.absent), CANDIDATES)
        self.coordinator = candidates[lead] if lead < CANDIDATES else None
        if self.coordinator == self._me:
            self._watch(len(self._order), now)
        else:
            self._watch(min(lead + self._window, self.position, CANDIDATES), now)

    def _watch(self, count: int, now: float) -> None:
        for member in self._order[self._watched : count]:
            if member != self._me:
                self.present[member] = now
                self.unheard.add(member)
        for member in self._order[count : self._watched]:
            self.present.pop(member, None)
            self.absent.pop(member, None)
            self.unheard.discard(member)
        self._watched = count


class Controller:
    """What a controller has said. Members that cannot tell whose cable is out take it as a third voice."""

    def __init__(self) -> None:
        self.is_following = False  # it will be heard again, or say that it leaves
        self._heard = float("-inf")
        self._unreachable: frozenset[str] = frozenset()
        self._attempt = 0

    def hear(self, unreachable: Collection[str], attempt: int, now: float, following: bool) -> None:
        self._unreachable, self._attempt, self._heard = frozenset(unreachable), attempt, now
        self.is_following |= following

    def is_attached(self, now: float) -> bool:
        return now - self._heard <= _VOUCHED_FOR

    def misses(self, members: Iterable[str], attempt: int, now: float) -> bool:
        """Whether it cannot reach these members either, and has seen no later attempt on any other."""
        return self.is_attached(now) and self._attempt <= attempt and self._unreachable.issuperset(members)

    def was_last_heard_with(self, peers_heard: float, slack: float) -> bool:
        """Whether it has not been heard since the peers were. That suggests that this member is the one cut off."""
        return self.is_following and peers_heard - CONTROLLER_TIMEOUT <= self._heard <= peers_heard + slack

    def is_overdue(self, now: float) -> bool:
        return now - self._heard > CONTROLLER_TIMEOUT
