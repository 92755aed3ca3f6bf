"""Ranks that exist only as the reports and Flight Recorder dumps that real ones would send to their supervisor."""

import pickle

from spin_agent.jobs.run.ranks.tracker import Tracker
from spin_agent.jobs.run.workers import Worker
from spin_agent.shared.ranks.findings import judge

PROJECT, TORCH = "/work", "/env/lib/python3.11/site-packages/torch"
PER_NODE = 2


def at(file, line, function="main"):
    return [(f"{PROJECT}/{file}", line, function)]


def calling(op, line):
    return [(f"{TORCH}/distributed/distributed_c10d.py", 3000, op), *at("train.py", line)]


class Rank:
    def __init__(self, job, number):
        self.job, self.number, self.node = job, number, f"node{number // PER_NODE}"
        self.time, self.entries, self.counts = 0.0, [], {}
        self.stack, self.profile, self.is_silent = at("train.py", 50), None, False
        self.worker = Worker(2**30 + number, "")
        self.worker.rank, self.worker.world_size, self.worker.has_group = number, job.size, True
        self.tracker = Tracker(self.worker, self.node, PROJECT, 0.0)

    def enter(self, op, group="0", elements=1000, **fields):
        self.counts[group] = self.counts.get(group, 0) + (not fields.get("is_p2p"))
        entry = {
            "process_group": (group, ""),
            "collective_seq_id": self.counts[group],
            "profiling_name": f"{self.job.backend}:{op}",
            "input_sizes": [[elements]],
            "time_created_ns": int(1e9 * (1e9 + self.time + self.job.skews.get(self.node, 0))),
            "state": "scheduled",
            "retired": False,
            "is_p2p": False,
        }
        self.entries.append(entry | fields)
        return self.entries[-1]

    def report(self, now, with_entries=True):
        groups = {name: ranks for name, ranks in self.job.groups.items() if self.number in ranks}
        members = {name: [(ranks.start, ranks.stop, ranks.step)] for name, ranks in groups.items()}
        recorded = self.entries[-2000:] if self.job.has_recorder else []
        entries = {"dumps": [pickle.dumps({"entries": recorded})], "since": 0, "members": members}
        fields = {
            "counters": [("0/0", (len(self.entries), sum(one["retired"] for one in recorded)))] if recorded else [],
            "numbers": [self.counts.get(name, 0) for name in groups],
            "stack": self.stack,
            "entries": entries if with_entries else None,
            "gpu": None,
            "profile": self.profile,
        }
        self.tracker.hear(fields, now)


class Job:
    def __init__(self, size=4, backend="gloo", groups=None, skews=None, has_recorder=True):
        self.size, self.backend, self.skews, self.has_recorder = size, backend, skews or {}, has_recorder
        self.groups = {"0": range(size), **(groups or {})}
        self.ranks = [Rank(self, number) for number in range(size)]
        self.now = 0.0

    def compute(self, seconds, extra=None):
        for rank in self.ranks:
            rank.time += seconds + (extra or {}).get(rank.number, 0)

    def collective(self, op="all_reduce", group="0", elements=1000, blocks=True):
        members = [self.ranks[number] for number in self.groups[group]]
        state = "completed" if self.backend == "nccl" else "scheduled"
        entries = [rank.enter(op, group, elements, retired=True, state=state) for rank in members]
        end = max(rank.time for rank in members) + 0.001
        for rank in members if blocks else ():
            rank.time = end
        return entries

    def train(self, steps=20, extra=None):
        """DDP with three buckets, of which only the last is waited for."""
        for _ in range(steps):
            self.compute(0.08, extra)
            for elements in (500, 1000, 2000):
                self.compute(0.005)
                self.collective(elements=elements, blocks=elements == 2000)
        return self

    def stand_still(self, seconds, change=lambda tick: None):
        for tick in range(int(2 * seconds) + 1):
            change(tick)
            self.now += 0.5
            for rank in self.ranks:
                if not (rank.is_silent and tick):
                    rank.report(self.now, with_entries=tick == 0)

    def evidence(self, has_failed=False, paused=()):
        found = []
        for rank in self.ranks:
            signalled = rank.stack if rank.is_silent else []
            is_paused = rank.number in paused
            found.append(rank.tracker.evidence(self.now, signalled, has_failed=has_failed, is_paused=is_paused))
            if not has_failed:
                rank.tracker.add_detail(found[-1])
        return found

    def judge(self, after=0.0, clocks=None, **options):
        self.stand_still(after)
        return judge(self.evidence(**options), clocks or {}, options.get("has_failed", False))
