"""What watching the ranks costs a job, and how soon `ranks` answers."""

import json
import random
import re
import shutil
import time

from spin_agent.shared.ranks.evidence import Clock, Collective, Place, RankEvidence, Timeline
from spin_agent.shared.ranks.findings import judge
from tests.cluster import wait_until

from ..lab import PROGRAMS, Lab
from ..registry import benchmark
from ..rows import Row, at_most, ratio_at_most
from ..sampling import check, interleave, seconds

SIMULATED, PER_NODE = 8192, 8
STEPS, PER_STEP = 8, 4  # as much as a node sends of each rank in so large a job
CULPRIT = 5


@benchmark("analysis", repeats=3)
def analysis(settings):
    """Judging the evidence of 8,192 simulated ranks."""
    size = max(SIMULATED // settings.shrink, 2 * PER_NODE)
    clocks = {f"node{number}": Clock(number, 0.0005) for number in range(size // PER_NODE + 1)}
    for kind in ("hang", "mismatch", "slow"):
        evidence = [simulate(rank, size, kind) for rank in range(size)]
        (samples,) = interleave(settings.repeats, lambda: time_judge(evidence, clocks, kind))  # noqa: B023
        yield Row(f"judging {size:,} simulated ranks: {kind}", "s", samples, target=at_most(1))


def time_judge(evidence, clocks, kind):
    began = time.perf_counter()
    finding = judge(evidence, clocks).finding
    elapsed = time.perf_counter() - began
    check(finding and finding[:2] == (kind, [CULPRIT]), f"the finding is {finding}")
    return elapsed


def simulate(rank, size, kind):
    """Ranks shard within their node, and replicate across the nodes."""
    node, local = divmod(rank, PER_NODE)
    chance, is_culprit = random.Random(rank), rank == CULPRIT
    lag = 0.06 if is_culprit and kind == "slow" else 0.0

    def arrival(step, call):
        return node + 0.3 * step + 0.01 * call + lag + chance.uniform(0, 0.002)

    calls = [
        [(call % 2, (step * PER_STEP + call) // 2, arrival(step, call)) for call in range(PER_STEP)]
        for step in range(STEPS)
    ]
    groups = [(name, 0, STEPS * PER_STEP // 2) for name in (f"shard-{node}", f"copy-{local}")]
    op = "barrier" if is_culprit else "all_reduce"
    call = Collective(op=op, group="0", number=9, members=[(0, size, 1)], elements=1, is_new=False, has_started=False)
    is_waiting = kind == "mismatch" or (kind == "hang" and not is_culprit)
    return RankEvidence(
        rank=rank,
        node=f"node{node}",
        pid=rank,
        gpu=local,
        world=size,
        condition="running",
        still=0.0 if kind == "slow" else 94.0,
        usual_pause=0.0,
        is_recorded=True,
        entered={"0": 8 + is_waiting},
        last=call,
        waiting=call if is_waiting else None,
        step=0.3,
        place=Place(file="train.py", line=60, function="main"),
        is_in_call=is_waiting,
        frames=[],
        activity=None,
        timeline=Timeline(groups=groups, steps=calls, is_timed=False),
        profile=None,
    )


@benchmark("answer", repeats=3)
def answer(settings):
    """`spinctl ranks` on 16 real ranks on 2 nodes, whose recorders are full."""
    per_node = max(PER_NODE // settings.shrink, 2)
    with Lab.open(2) as lab:
        shutil.copy(PROGRAMS / "paced_ranks.py", lab.project)
        switch = lab.cluster.root / "projects" / "mode"
        switch.write_text("healthy")
        job = lab.detach("--push", "--all", "--grace", "0", "--", "python", "paced_ranks.py", str(per_node), switch)
        try:
            lab.await_log(job, "full", timeout=300)
            for mode, limit in (("healthy", 1), ("slow", 3), ("hang", 1)):
                switch.write_text(mode)
                kind = None if mode == "healthy" else mode
                wait_until(lambda: kind_of(lab.json("ranks")) == kind, f"a {mode} job", 120)  # noqa: B023
                (samples,) = interleave(settings.repeats, lambda: time_ranks(lab, kind, 2 * per_node))  # noqa: B023
                work = f"`ranks` on {2 * per_node} ranks, 2 nodes: {mode}"
                yield Row(work, "s", seconds(samples), target=at_most(limit))
        finally:
            lab.spin("stop", job)


def kind_of(found):
    return found["finding"] and found["finding"]["kind"]


def time_ranks(lab, kind, size):
    sample = lab.time_spin("ranks", "--json")
    found = json.loads(sample.stdout.read_text())
    check((kind_of(found), len(found["ranks"])) == (kind, size), f"the answer is {found['finding']}")
    return sample


@benchmark("step", repeats=3)
def step(settings):
    """A DDP step with the worker hook and without, and the processor time of the hook's thread."""
    with Lab.open(1) as lab:
        shutil.copy(PROGRAMS / "timed_steps.py", lab.project)
        duration = max(10 / settings.shrink, 2)
        ours, theirs = interleave(
            settings.repeats, lambda: time_steps(lab, True, duration), lambda: time_steps(lab, False, duration)
        )
    (with_hook, shares), (without, _) = (zip(*samples, strict=True) for samples in (ours, theirs))
    yield Row("a DDP step with the worker hook", "ms", with_hook, "without", without, ratio_at_most(1.01))
    yield Row("the hook's thread in a rank that trains: CPU", "% of a core", shares, target=at_most(1))


def time_steps(lab, has_hook, duration):
    lab.configure(worker_hook=has_hook)
    output = lab.spin("run", "--push", "--", "python", "timed_steps.py", str(duration)).stdout
    milliseconds, threads, share = map(float, re.search(r"step (\S+) threads (\S+) share (\S+)", output).groups())
    check(threads == has_hook, f"the hook has {threads:g} threads")
    return milliseconds, share


@benchmark("start", repeats=5)
def start(settings):
    """What the hook adds to the start of a Python that is a rank."""
    with Lab.open(1) as lab:
        shutil.copy(PROGRAMS / "timed_starts.py", lab.project)
        ours, theirs = interleave(settings.repeats, lambda: time_starts(lab, True), lambda: time_starts(lab, False))
    added = [with_hook - without for with_hook, without in zip(ours, theirs, strict=True)]
    yield Row("what the hook adds to a worker's start and exit", "ms", added, target=at_most(20))


def time_starts(lab, has_hook):
    lab.configure(worker_hook=has_hook)
    output = lab.spin("run", "--push", "--", "python", "timed_starts.py").stdout
    check(("hooked" in output) == has_hook, f"the workers printed {output!r}")
    return float(output.split()[-1])
