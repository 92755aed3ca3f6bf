"""How a sweep's nodes agree on its ledger. This does no I/O and reads no clock, so it can be simulated.

- Each decree is chosen by a majority of the voters, in the election that chooses a job's next attempt.
- Every member calls every voter once a beat, and at once when it has news. A call and its answer are both the sender's
  whole status, with the decrees that the other lacks, so one that is lost, late or repeated does no harm.
- The first voter that reaches a majority proposes the decrees. Two that do so at once only slow each other.
- A member holds a lease from the moment of its calls, once a majority has answered that it is not `away` and not about
  to be. Its runs are given up only a lease and a grace after `away` was chosen, so they have ended by then.
"""

from __future__ import annotations

import math
from typing import Any, Callable, List, NamedTuple, Sequence, TypedDict, cast

from spin_agent.jobs.supervise import election
from spin_agent.jobs.supervise.status import Proposal, Vote
from spin_agent.jobs.sweeps import planner
from spin_agent.jobs.sweeps.ledger import Event, Ledger
from spin_agent.jobs.sweeps.planner import Report, Rules
from spin_agent.shared.sweeps import voters_among

Decree = List[Event]
_MOST_DECREES = 500  # in a message
_FIRST_PAUSE = 0.1  # seconds; at first a member may only not have been given the sweep yet


class Timing(NamedTuple):
    """In seconds."""

    beat: float
    longest_pause: float  # between calls to a member that does not answer
    silence: float  # after which a member's report no longer counts, and it is away
    leases: tuple[float, float]  # a short and a long one. The ledger says which counts, and never goes back
    time_to_die: float | None  # from a lease's end until no process is left. None for jobs, which have no lease


class Status(TypedDict):
    length: int  # of the sender's ledger
    first: int
    decrees: list[Decree]  # from `first` on
    report: Report
    proposal: Proposal | None  # this and the vote are about the decree that follows
    vote: Vote | None
    has_quorum: bool
    can_store: bool  # if not, it can neither lead nor learn of its runs, and so counts as silent


class Storage(NamedTuple):
    """Each returns whether it was stored. A vote must outlast a power cut, and so must the decrees before it."""

    vote: Callable[[Vote], bool]
    decree: Callable[[Decree], bool]
    decrees: Callable[[int, int], list[Decree]]  # reads from one index up to another


class _Peer:
    def __init__(self, length: int) -> None:
        self.status: Status | None = None
        self.heard = self.called = self.confirmed = -math.inf
        self.length = length
        self.needs = 0  # the length at which its ledger has all that concerns it
        self.told: object = None  # what was news when it was last called
        self.is_being_called = False
        self.pause = 0.0  # before the next call, after those that failed

    @property
    def is_down(self) -> bool:
        return self.pause > 0

    @property
    def may_lead(self) -> bool:
        return not self.is_down and (self.status is None or (self.status["has_quorum"] and self.status["can_store"]))


class Member:
    def __init__(
        self, rules: Rules, timing: Timing, me: str, ledger: Ledger, vote: Vote | None, storage: Storage, now: float
    ) -> None:
        self.ledger = ledger
        self.report = Report(
            capacity=0, endings=[], rungs=[], round=0, stop=False, snapshot=None
        )  # the caller's to set
        self.lease = -math.inf
        self._rules, self._timing, self._me, self._storage = rules, timing, me, storage
        self._voters = voters_among(rules.members)
        self._peers = {name: _Peer(ledger.length) for name in rules.members if name != me}
        self._vote = vote
        self._election: election.Election | None = None
        self._can_store = True
        self._began = now
        self._away_since = dict.fromkeys(ledger.away, now)

    @property
    def has_quorum(self) -> bool:
        return self._is_quorum({name for name in self._voters if name == self._me or not self._peers[name].is_down})

    def status_for(self, name: str) -> Status:
        length, first = self.ledger.length, min(self._peers[name].length, self.ledger.length)
        return Status(
            length=length,
            first=first,
            decrees=self._storage.decrees(first, min(length, first + _MOST_DECREES)),
            report=self.report,
            proposal=self._election.proposal if self._election else None,
            vote=self._vote,
            has_quorum=self.has_quorum,
            can_store=self._can_store,
        )

    def receive(self, name: str, status: Status, now: float) -> None:
        """Take a call. Its answer is `status_for`."""
        peer = self._peers[name]
        peer.status, peer.heard, peer.length = status, now, status["length"]
        if status["first"] <= self.ledger.length:
            all(self._learn(decree, now) for decree in status["decrees"][self.ledger.length - status["first"] :])
        if status["proposal"] and status["length"] == self.ledger.length:
            self._cast_vote(status["proposal"])

    def answered(self, name: str, status: Status | None, now: float) -> None:
        """Take the answer to a call, or None if there was none."""
        peer = self._peers[name]
        peer.is_being_called = False
        peer.pause = 0.0 if status else min(max(2 * peer.pause, _FIRST_PAUSE), self._timing.longest_pause)
        if status:
            self.receive(name, status, now)
            if self._confirms(status["length"], status["vote"]):
                peer.confirmed = peer.called

    def advance(self, now: float, wall: float) -> list[str]:
        """Return the members to call now. Each call must end in `answered`."""
        while self._lead(now, wall):
            pass
        self._renew_lease(now)
        is_busy = self.is_busy(now)
        due = [name for name in self._peers if self._is_due(name, now, is_busy)]
        for name in due:
            peer = self._peers[name]
            peer.is_being_called, peer.called, peer.told = True, now, self._news_for(name)
        return due

    def is_busy(self, now: float) -> bool:
        """Whether it must keep in touch. A job that no node has room for costs nothing while it waits."""
        ledger, reports = self.ledger, self._reports(now).values()
        if any((one["round"], one["stop"]) > (ledger.round, ledger.stopped) for one in reports) or self._is_undecided():
            return True
        if self._timing.time_to_die is None and not ledger.live:
            return ledger.is_placing and (any(report["capacity"] for report in reports) or not self.has_quorum)
        return not ledger.is_at_rest

    # Voting.

    def _is_quorum(self, voters: set[str]) -> bool:
        return 2 * len(voters.intersection(self._voters)) > len(self._voters)

    def _cast_vote(self, proposal: Proposal) -> bool:
        vote = election.answer(self._vote, proposal)
        if self._me in self._voters and vote != self._vote:
            self._can_store = self._storage.vote(vote)
            self._vote = vote if self._can_store else self._vote
        return vote == self._vote

    def _votes(self) -> dict[str, Vote]:
        statuses = {name: self._peers[name].status for name in self._voters if name != self._me}
        votes = {name: one["vote"] for name, one in statuses.items() if one and one["length"] == self.ledger.length}
        return {name: vote for name, vote in {**votes, self._me: self._vote}.items() if vote}

    def _is_undecided(self) -> bool:
        """A decree may have been chosen without our knowing."""
        return any(vote["accepted"] for vote in self._votes().values())

    def _learn(self, decree: Decree, now: float) -> bool:
        self._can_store = self.ledger.understands(decree) and self._storage.decree(decree)
        if not self._can_store:
            return False
        concerned = self.ledger.apply(decree)
        if self._election:  # the others hear of it from the one that proposed it
            for name in self._peers if self.ledger.is_at_rest else concerned - {self._me}:
                self._peers[name].needs = self.ledger.length
        self._vote = self._election = None
        self._away_since = {name: self._away_since.get(name, now) for name in self.ledger.away}
        return True

    # Leading.

    def _leads(self) -> bool:
        if self._me not in self._voters or not self.has_quorum:
            return False
        earlier = (self._peers[name] for name in self._voters[: self._voters.index(self._me)])
        return not any(peer.may_lead for peer in earlier)

    def _lead(self, now: float, wall: float) -> bool:
        """Take the election one step further. Return whether another may follow at once."""
        if not self._leads():
            self._election = None
            return False
        if self._election is None:
            if not (self._is_undecided() or self._plan(now, wall)):
                return False
            # Its own vote is stored before its ballot is sent, so a restart needs no new incarnation.
            self._election = election.Election(self._voters.index(self._me), 0)
        earlier = self._election.proposal
        chosen = self._election.advance(
            self._votes(), self._is_quorum, lambda _: cast(Any, self._plan(now, wall) or [["nothing"]])
        )
        if chosen:
            return self._learn(cast(Decree, chosen), now)
        proposal = self._election.proposal
        if proposal is earlier or proposal is None:
            return False
        if not self._cast_vote(proposal):
            self._election = None
        return self._election is not None

    def _reports(self, now: float) -> dict[str, Report]:
        recent = {name: peer.status for name, peer in self._peers.items() if now - peer.heard < self._timing.silence}
        able = {name: status["report"] for name, status in recent.items() if status and status["can_store"]}
        return {self._me: self.report, **able}

    def _plan(self, now: float, wall: float) -> Decree:
        reports, time_to_die = self._reports(now), self._timing.time_to_die
        silent: Sequence[str] = []
        gone: Sequence[str] = []
        if time_to_die is not None and now - self._began >= self._timing.silence:
            silent = [name for name in self._peers if name not in reports]
            gone = [name for name, since in self._away_since.items() if now - since > self._term + time_to_die]
        return planner.plan(self._rules, self.ledger, reports, silent, gone, wall)

    # The lease.

    @property
    def _term(self) -> float:
        return self._timing.leases[self.ledger.has_long_leases]

    def _confirms(self, length: int, vote: Vote | None) -> bool:
        """Whether a voter in this state has had no part in declaring this member away."""
        accepted = cast(Decree, vote["accepted"]["plan"]) if vote and vote["accepted"] else []
        if self._me in self.ledger.away or length > self.ledger.length:
            return False
        return length < self.ledger.length or ["away", self._me] not in accepted

    def _renew_lease(self, now: float) -> None:
        if list(self._voters) == [self._me]:
            self.lease = math.inf  # no other member can decide anything
            return
        if self._me in self.ledger.away:  # or an old answer could buy a long lease after the short one had run out
            return
        own = now if self._confirms(self.ledger.length, self._vote) else -math.inf
        moments = sorted(own if name == self._me else self._peers[name].confirmed for name in self._voters)
        self.lease = max(self.lease, moments[len(moments) // 2] + self._term)

    # Calling.

    def _news_for(self, name: str) -> object:
        peer = self._peers[name]
        lacks = peer.length if peer.length < peer.needs else None
        if name not in self._voters:
            return lacks
        return lacks, self.report, self._election and (self.ledger.length, peer.length, self._election.proposal)

    def _is_due(self, name: str, now: float, is_busy: bool) -> bool:
        peer, is_voter = self._peers[name], name in self._voters
        has_waited = now - peer.called >= (peer.pause or self._timing.beat)
        if peer.is_being_called or (peer.is_down and not has_waited):
            return False
        can_catch_up = peer.length > self.ledger.length and self._can_store and not peer.is_down
        if is_voter and ((is_busy and has_waited) or can_catch_up):
            return True
        has_cause = peer.length < peer.needs or (is_voter and (is_busy or peer.told is not None))
        return has_cause and self._news_for(name) != peer.told
