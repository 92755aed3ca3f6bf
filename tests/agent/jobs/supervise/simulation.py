"""A job's members on a simulated network, with simulated processes and disks. Everything follows from the seed."""

import collections
import heapq
import itertools
import json
import random

from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.jobs.supervise.memory import Revival
from spin_agent.jobs.supervise.part import Phase
from spin_agent.shared import verdict
from spin_agent.shared.jobs import AttemptPlan, Rules, fault, outcome

TICK = 0.25
LOST_AFTER, GRACE, REJOIN_WITHIN = 12.0, 5.0, 60.0
FOR_EVER = float("inf")
CONTROLLER = "controller"  # for `block` and `split`
_POLL = 5.0


class Run:
    """One member's processes in one attempt."""

    def __init__(self, node, plan, start):
        self.node, self.plan, self.start = node, plan, start
        self.end = FOR_EVER
        self.exit = None  # (when, outcome)


class Simulation:
    def __init__(self, seed, ranks, spares=0, *, loss=0.1, latency=0.7, work=FOR_EVER, consensus=Consensus, **rules):
        """An attempt succeeds after `work` seconds. A message is lost, or takes up to `latency`, or does so twice."""
        self.random = random.Random(seed)
        self.names = [f"n{index}" for index in range(ranks + spares)]
        self.ranks, self.spares = self.names[:ranks], self.names[ranks:]
        defaults = dict.fromkeys(["timeout", "stall_timeout", "hang_timeout", "on_end"]) | {
            "restarts": 0,
            "keep_going": False,
            "grace": GRACE,
            "silence_limit": LOST_AFTER,
            "rejoin_within": REJOIN_WITHIN,
        }
        self.rules = Rules(members=self.names, lost_after=LOST_AFTER, **defaults | rules)
        self.now = 0.0
        self.loss, self.latency, self.work = loss, latency, work
        self.runs = []
        self.plans = collections.defaultdict(list)  # every distinct plan that any member has adopted, by attempt
        self.on_ends = []  # who ran it
        self.silent = set()  # members whose processes print nothing
        self.full_disks = set()
        self.messages = self.proposals = 0  # how many were sent
        self.called = collections.defaultdict(set)
        self.members_consensus, self.live = {}, {}
        self._consensus = consensus
        self._clocks, self._disks = {}, {}
        self._refusing = set()
        self._running = {}
        self._blocks = []
        self._agenda = []
        self._order = itertools.count(1)
        self._next_poll = FOR_EVER
        for name in self.names:
            self._supervise(name, None)

    def _supervise(self, name, revival):
        def store(memory):
            if name not in self.full_disks:
                self._disks[name] = json.dumps(memory)
            return name not in self.full_disks

        self._clocks[name] = self.random.randrange(10**6)
        plan = AttemptPlan(attempt=0, ranks=self.ranks, spares=self.spares, port=1, delay=0, after=None)
        member = self._consensus(self.rules, name, plan, self.clock(name), store, revival)
        member.port = next(self._order)
        self.members_consensus[name] = self.live[name] = member

    def clock(self, name):
        return self._clocks[name] + self.now

    # Faults.

    def at(self, when, action, *arguments):
        heapq.heappush(self._agenda, (when, next(self._order), action, arguments))

    def block(self, senders, receivers, duration=FOR_EVER):
        self._blocks.append((set(senders), set(receivers), self.now + duration))

    def split(self, group, duration=FOR_EVER):
        rest = {*self.names, CONTROLLER} - set(group)
        self.block(group, rest, duration)
        self.block(rest, group, duration)

    def crash(self, name, refusing=False):
        """If `refusing`, the machine still answers calls."""
        if self.live.pop(name, None) and refusing:
            self._refusing.add(name)
        if run := self._running.pop(name, None):
            run.end = self.now

    def reboot(self, name, duration, wiped=False, refusing=False):
        if name in self.live:
            self.crash(name, refusing)
            self.at(self.now + duration, self.revive, name, wiped)

    def revive(self, name, wiped=False):
        before = self.members_consensus[name]
        self._refusing.discard(name)
        if before.phase is Phase.OVER and not wiped:
            return
        if wiped:
            self._disks.pop(name, None)
        memory = json.loads(self._disks.get(name, "null"))
        is_known = not wiped and before.plan["attempt"] == (memory["plan"]["attempt"] if memory else 0)
        result = (is_known and before.part.outcome) or verdict.lost("the node restarted")
        self._supervise(name, Revival(next(self._order), memory, result, self.now, wiped, began_on_end=True))

    def freeze(self, name, duration):
        """It does not run, and what it is sent meanwhile is lost."""
        self.at(self.now + duration, self.live.__setitem__, name, self.live.pop(name))

    def fail(self, name, after=0.0, collateral=False, message=None):
        found = fault("exit", "exception", message or f"{name} failed at {self.now}") | {"collateral": collateral}
        if (run := self._running.get(name)) and not run.exit:
            run.exit = (self.now + after, outcome(7, None, found))

    def finish(self, name):
        self._running[name].exit = (self.now, outcome(0))

    def stop(self, name):
        self.members_consensus[name].request_stop("stopped", GRACE)

    # The controller.

    def attach(self):
        self._next_poll = self.now

    def detach(self):
        self._next_poll = FOR_EVER
        for member in self.live.values():
            member.controller_left()

    def _poll(self):
        self._next_poll = self.now + _POLL
        reached = {name: one for name, one in self.members_consensus.items() if not self.is_blocked(CONTROLLER, name)}
        over = {name: one for name, one in reached.items() if one.phase is Phase.OVER}
        running = {name: one for name, one in reached.items() if name in self.live and name not in over}
        attempt = max((one.plan["attempt"] for one in (over | running).values()), default=0)
        final = verdict.best(one.verdict for one in over.values() if one.verdict)
        for name, member in running.items():
            member.vouch(set(self.names) - running.keys(), attempt, self.clock(name), following=True)
            if final:
                member.told(final)

    # Time.

    def run(self, until):
        while (self.live or self._agenda) and self.now < until:
            self.now += TICK
            while self._agenda and self._agenda[0][0] <= self.now:
                _, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)
            if self.now >= self._next_poll:
                self._poll()
            for name, consensus in list(self.live.items()):
                self._turn(name, consensus)
        return self

    def _turn(self, name, consensus):
        clock, had_run_on_end = self.clock(name), consensus.runs_on_end
        if name not in self.silent:
            consensus.part.last_output = clock
        for receiver, status in consensus.advance(clock):
            self._send(name, receiver, status)
        if consensus.runs_on_end and not had_run_on_end:
            self.on_ends.append(name)
        known = self.plans[consensus.plan["attempt"]]
        if not any(consensus.plan is plan or consensus.plan == plan for plan in known):
            known.append(consensus.plan)
        self._tend_processes(name, consensus, clock)
        if consensus.may_leave():
            del self.live[name]

    def _tend_processes(self, name, consensus, clock):
        run = self._running.get(name)
        if run is None:
            if consensus.phase is Phase.RUNNING:
                self.runs.append(self._running.setdefault(name, Run(name, consensus.plan, self.now)))
            return
        if run.exit is None and consensus.part.halted_by:
            took = self.random.choice([0, 0, self.rules["grace"] - TICK])
            run.exit = (self.now + took, outcome(143, consensus.part.halted_by))
        elif run.exit is None and self.now >= run.start + self.work:
            run.exit = (self.now, outcome(0))
        if run.exit and self.now >= run.exit[0]:
            consensus.part.exited(run.exit[1], clock, clock)
            consensus.part.cleared(clock)
            self._running.pop(name).end = self.now

    def is_blocked(self, sender, receiver):
        return any(sender in these and receiver in those and self.now < until for these, those, until in self._blocks)

    def _send(self, sender, receiver, status):
        self.messages += 1
        self.proposals += bool(status["proposal"])
        self.called[sender].add(receiver)
        if self.is_blocked(sender, receiver):
            return
        if receiver in self._refusing and not self.is_blocked(receiver, sender):
            self.live[sender].refused(receiver)
        # A member's last message is lost only in an outage, since it waits for the receiver to hang up.
        loss = 0 if status["over"] else self.loss
        for _ in range(1 + (self.random.random() < 0.05)):
            if self.random.random() >= loss:
                self.at(self.now + self.random.uniform(0, self.latency), self._deliver, receiver, status)

    def _deliver(self, receiver, status):
        if receiver in self.live:
            self.live[receiver].receive(status, self.clock(receiver))

    # What happened.

    def verdicts(self, names=None):
        return [found for name in names or self.names if (found := self.members_consensus[name].verdict)]

    def unfinished(self):
        return [name for name, member in self.live.items() if member.phase is not Phase.OVER]

    def check_safety(self):
        for attempt, plans in self.plans.items():
            assert len(plans) == 1, f"attempt {attempt} was authorised {len(plans)} times"
        spans = collections.defaultdict(list)
        for run in self.runs:
            spans[run.plan["attempt"]].append(run)
        for earlier, later in itertools.combinations(sorted(spans), 2):
            last, first = max(spans[earlier], key=lambda run: run.end), spans[later][0]
            assert last.end <= first.start, (
                f"{last.node} ran attempt {earlier} until {last.end}; {first.node} began {later} at {first.start}"
            )
        return self
