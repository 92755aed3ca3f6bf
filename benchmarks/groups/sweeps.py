"""What a sweep costs while it waits, how soon it fills a free place, and how it compares with GNU parallel."""

import itertools
import json
import shlex
from typing import NamedTuple

from tests.cluster import wait_until

from .. import peers, usage
from ..lab import FAR, Lab
from ..registry import benchmark
from ..rows import MB, Row, at_most, ratio_at_most
from ..sampling import check, interleave, seconds

NODES = 4
_TIMED = "echo began $(date +%s.%N); sleep 1; echo ended $(date +%s.%N)"


class Cost(NamedTuple):
    seconds: float
    disk: float
    memory: float


@benchmark("waiting", repeats=3)
def waiting(settings):
    """Submitting 1,000 and 10,000 trials, and what they hold on a node while they wait."""
    few, many = 1000 // settings.shrink, 10_000 // settings.shrink
    small, large = interleave(settings.repeats, lambda: cost_of(few), lambda: cost_of(many))
    for field, work, unit, limit in (
        ("seconds", "submitting {:,} trials, 4 nodes, far", "s", 2),
        ("disk", "what {:,} waiting trials add to a node's disk", "MB", 10),
        ("memory", "what {:,} waiting trials add to the agent's memory", "MB", 20),
    ):
        base, scaled = ([getattr(cost, field) for cost in costs] for costs in (small, large))
        yield Row(work.format(few), unit, base, target=at_most(limit))
        yield Row(work.format(many), unit, scaled, f"{few:,} trials", base, ratio_at_most(10))


def cost_of(count):
    """On nodes that are connected and have the project. Each trial has values of its own, as with a table."""
    with Lab.open(NODES, FAR) as lab:
        lab.spin("push")
        agents = usage.agents(lab)
        disk, memory = megabytes_on(lab), usage.resident_megabytes(agents)
        taken = lab.time_spin("sweep", "-d", *drawn(count), "--", "sh", "-c", "sleep infinity # {lr} {width}")
        wait_until(lambda: lab.json("jobs")["jobs"][0]["sweep"]["running"] == NODES, "a trial on each node")
        cost = Cost(taken.seconds, megabytes_on(lab) - disk, usage.resident_megabytes(agents) - memory)
        lab.spin("stop")
    return cost


def drawn(count):
    return ["--trials", str(count), "-p", "lr=1e-5..1e-1:log", "-p", "width=16..4096:log"]


def megabytes_on(lab):
    return max(sum(path.lstat().st_blocks for path in lab.home(node).rglob("*")) for node in lab.nodes) * 512 / MB


@benchmark("throughput", repeats=3)
def throughput(settings):
    """200 one-second trials on 4 nodes, against GNU parallel over connections that are open already."""
    count = 200 // settings.shrink
    with Lab.open(NODES, on_disk=True) as lab:
        lab.spin("push")
        peers.connect(lab)
        logins = ",".join(f"1/{shlex.join(peers.ssh(node, '')[:-1])}" for node in lab.nodes)
        parallel = ["parallel", "--will-cite", "-S", logins, f"{_TIMED} # {{}}", ":::", *map(str, range(count))]
        ours, theirs = interleave(
            settings.repeats,
            lambda: lab.time_spin("sweep", "-p", f"n=1..{count}", "--", "sh", "-c", f"{_TIMED} # {{n}}"),
            lambda: lab.time(parallel),
        )
        check(theirs[-1].stdout.read_text().count("ended") == count, "parallel did not run every trial")
        gaps = gaps_between_trials(lab, count)
    work = f"{count} one-second trials, 4 nodes"
    yield Row(work, "s", seconds(ours), "GNU parallel, ControlPersist", seconds(theirs), ratio_at_most(1))
    yield Row("one trial's last line to the next one's first, on a node", "s", gaps, target=at_most(0.3))


def gaps_between_trials(lab, count):
    lines = [json.loads(line) for line in lab.spin("logs", "--json").stdout.splitlines()]
    check(len(lines) == 2 * count, "the sweep did not run every trial once")
    gaps = []
    for node in lab.nodes:
        times = sorted(float(line["text"].split()[-1]) for line in lines if line["node"] == node)
        gaps += [began - ended for ended, began in itertools.pairwise(times[1:])][::2]
    return gaps
