"""A sweep's members on a network that loses, delays and splits, with agents that die and nodes that lose power.

The members are the real ones. What stands in for the rest of a node follows driver.py, trial.py and lease.py.
"""

import collections
import heapq
import itertools
import json
import math
import random

from spin_agent.jobs.sweeps.ledger import Ledger
from spin_agent.jobs.sweeps.member import Member, Storage, Timing
from spin_agent.jobs.sweeps.planner import Report, Rules

GRACE, TICK, CALL_TIMEOUT = 1.0, 0.1, 1.5
TIMING = Timing(beat=0.5, longest_pause=0.5, silence=2.0, leases=(3.0, 6.0), time_to_die=GRACE + 2 * TICK)


def ending(state, node=None, error=None, began=True):
    code = {"succeeded": 0, "failed": 1}.get(state)
    return {"state": state, "exit_code": code, "time": 0, "node": node, "error": error, "began": began, "metrics": None}


def wire(value):
    return json.loads(json.dumps(value))


class Node:
    def __init__(self, world, name, capacity):
        self.world, self.name, self.capacity = world, name, capacity
        self.decrees, self.synced, self.vote = [], 0, None  # its disk; `synced` decrees outlast a power cut
        self.jobs = {}  # also on its disk: by trial and run, the ending, or None while it runs
        self.processes = {}  # when each ends, and how
        self.lease = -math.inf
        self.is_disk_full = False
        self.member = None
        self.start_agent()

    def start_agent(self):
        ledger = Ledger(self.world.trials, None)
        for decree in self.decrees:
            ledger.apply(decree)
        vote = self.vote[1] if self.vote and self.vote[0] == len(self.decrees) else None
        storage = Storage(self._store_vote, self._store_decree, lambda first, end: self.decrees[first:end])
        self.member = Member(self.world.rules, self.world.timing, self.name, ledger, vote, storage, self.world.now)

    def lose_power(self):
        del self.decrees[self.world.rng.randint(self.synced, len(self.decrees)) :]
        self.member, self.lease = None, -math.inf
        for key in list(self.processes):
            self._end(key, "lost")

    def _store_vote(self, vote):
        if not self.is_disk_full:
            self.vote, self.synced = (len(self.decrees), wire(vote)), len(self.decrees)
        return not self.is_disk_full

    def _store_decree(self, decree):
        if not self.is_disk_full:
            assert self.world.chosen.setdefault(len(self.decrees), wire(decree)) == wire(decree), "two decrees differ"
            self.decrees.append(wire(decree))
        return not self.is_disk_full

    def supervise(self):
        for key, (when, state) in list(self.processes.items()):
            if when <= self.world.now:
                self._end(key, state)
            elif self.world.now >= self.lease:
                self._halt(key, "lost")

    def _halt(self, key, state):
        self.processes[key] = min(self.processes[key], (self.world.now + GRACE, state))

    def _end(self, key, state):
        del self.processes[key]
        self.jobs[key] = ending(state, self.name if state != "succeeded" else None, f"error of kind {'ab'[key[0] % 2]}")

    def step(self):
        member, world = self.member, self.world
        live = [(trial, run.number) for trial, run in member.ledger.on(self.name).items()]
        endings = [(*key, self.jobs[key]) for key in live if self.jobs.get(key)]
        member.report = Report(capacity=self.capacity, endings=endings, rungs=[], round=0, stop=False, snapshot=None)
        for name in member.advance(world.now, world.now):
            world.call(self, world.nodes[name])
        self.lease = max(self.lease, member.lease)
        for trial, run in member.ledger.on(self.name).items():
            key = (trial, run.number)
            if not member.ledger.is_wanted(run):
                self._halt(key, "stopped") if key in self.processes else self.jobs.setdefault(key, ending("returned"))
            elif key not in self.jobs and world.now < self.lease:
                self._start(key)

    def _start(self, key):
        world = self.world
        others = {other for node in world.nodes.values() for other in node.processes if other[0] == key[0]}
        assert others <= {key}, f"trial {key[0]} runs twice at once"
        world.starts[self.name] += 1
        self.jobs[key] = None
        self.processes[key] = (world.now + world.duration(self.name), world.result(key[0]))


class World:
    def __init__(self, seed, nodes, trials, size=1, capacity=1, timing=TIMING):
        self.rng, self.now, self.trials, self.timing = random.Random(seed), 0.0, trials, timing
        names = [f"n{number}" for number in range(nodes)]
        self.rules = Rules(names, names, size, None, long_run=10.0)
        self.chosen, self.starts, self.calls = {}, collections.Counter(), 0
        self.cuts, self.loss = set(), 0.0  # a cut is of one direction
        self.duration = lambda node: self.rng.choice([0.2, 1, 3, 15])
        self.result = lambda trial: "succeeded"
        self._events, self._order = [], itertools.count()
        self.nodes = {name: Node(self, name, capacity) for name in self.rules.members}

    def later(self, delay, action):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action))

    def call(self, caller, callee):
        member, status, is_over = caller.member, wire(caller.member.status_for(callee.name)), []
        self.calls += 1

        def finish(answer):
            if not is_over and caller.member is member:
                is_over.append(True)
                member.answered(callee.name, answer, self.now)
                caller.step()

        def arrive():  # perhaps long after the caller has given up
            if callee.member:
                callee.member.receive(caller.name, status, self.now)
                callee.step()
                answer = wire(callee.member.status_for(caller.name))
                self._send(callee, caller, lambda: finish(answer))

        self._send(caller, callee, arrive)
        self.later(CALL_TIMEOUT, lambda: finish(None))

    def _send(self, source, target, action):
        if (source.name, target.name) not in self.cuts and self.rng.random() >= self.loss:
            self.later(self.rng.uniform(0, 8) if self.rng.random() < self.loss else 0.002, action)

    def run(self, seconds, until=lambda: False):
        for _ in range(round(seconds / TICK)):
            end = self.now + TICK
            while self._events and self._events[0][0] <= end:
                self.now, _, action = heapq.heappop(self._events)
                action()
            self.now = end
            for node in self.nodes.values():
                node.supervise()
            for node in self.nodes.values():
                if node.member:
                    node.step()
            if until():
                return True
        return False

    def isolate(self, names):
        others = self.nodes.keys() - names
        self.cuts |= {*itertools.product(names, others), *itertools.product(others, names)}

    def break_something(self):
        rng, names = self.rng, self.rules.members
        node = self.nodes[rng.choice(names)]
        rng.choice(
            [
                node.lose_power,
                lambda: setattr(node, "member", None),
                lambda: setattr(node, "is_disk_full", True),
                lambda: self.isolate(rng.sample(names, rng.randint(1, len(names)))),
                lambda: self.cuts.update((rng.choice(names), rng.choice(names)) for _ in names),
                lambda: setattr(self, "loss", 0.3),
                self.mend,
                self.mend,
            ]
        )()

    def mend(self):
        self.cuts, self.loss = set(), 0.0
        for node in self.nodes.values():
            node.is_disk_full = False
            if not node.member:
                node.start_agent()

    def finish(self, seconds=2000):
        """Run until every member that is up is at rest, and return the ledger."""

        def ledgers():
            return [node.member.ledger for node in self.nodes.values() if node.member]

        assert self.run(seconds, lambda: all(ledger.is_at_rest for ledger in ledgers())), "the sweep is stuck"
        return ledgers()[0]
