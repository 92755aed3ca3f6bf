"""Drawing the plans, and running one job to see whether Spin names what was planted."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from spin import SyncSet
from tests.cluster import LocalCluster, wait_until
from tests.world import World

PROJECT = Path(__file__).with_name("project")
MODELS = ("ddp", "fsdp", "ddp", "hsdp")
KINDS = {
    "exception": "exception",
    "abort": "signal",
    "segfault": "signal",
    "sleep": "hang",
    "deadlock": "hang",
    "chatter": "hang",
    "gil": "hang",
    "barrier": "mismatch",
    "broadcast": "mismatch",
    "slow": "slow",
}
HEALTHY = ("evaluation", "late-start", "saving", "late-data", "steady")
_PLANTS = (*KINDS, "exception", "gil", "slow", "slow")
_WATCHERS = ("ranks", "timeout", "ranks", "stall-timeout", "hang-timeout")
_LIMIT = 8.0  # seconds, for each kind of timeout
_LONGEST = 120.0


@dataclass(frozen=True)
class Plan:
    what: str
    model: str
    rank: int
    step: int = 6
    amount: float = 0.0  # seconds, or for a slow rank the share of a step
    watcher: str = "ranks"  # what is to find a hang: `spinctl ranks`, or the verdict after some timeout
    is_forked: bool = True

    def __str__(self):
        amount = f" by {self.amount:.0%}" if self.what == "slow" else ""
        how = [self.model, self.watcher] if KINDS.get(self.what) in ("hang", "mismatch") else [self.model]
        return f"{self.what}{amount} on rank {self.rank} ({', '.join(how)}{'' if self.is_forked else ', not forked'})"


def draw(plants, healthy, seed, unforked_every):
    chance, plans = random.Random(seed), []
    for number in range(plants + healthy):
        model, step = chance.choice(MODELS), chance.randrange(5, 10)
        is_forked = number % unforked_every != unforked_every - 1
        if number < plants:
            what = _PLANTS[number % len(_PLANTS)]
            # Output holds off --stall-timeout, and a loaded machine takes too long to start an unforked job.
            unfit = ("stall-timeout",) if what == "chatter" else ()
            watcher = chance.choice([one for one in _WATCHERS if one not in unfit]) if is_forked else "ranks"
            amount = chance.choice([0.2, 0.2, 0.3, 0.5, 1.0])
            plans.append(Plan(what, model, chance.randrange(4), step, amount, watcher, is_forked))
        else:
            what = HEALTHY[(number - plants) % len(HEALTHY)]
            rank = 0 if what in ("evaluation", "saving") else chance.randrange(4)
            plans.append(Plan(what, model, rank, step, chance.choice([1.0, 6.0, 14.0, 24.0]), "ranks", is_forked))
    return plans


class Bench(NamedTuple):
    world: World
    nodes: SyncSet
    torchrun: list[str]  # the command of the forked one


@contextlib.contextmanager
def open_bench():
    """Two local nodes, with the project pushed."""
    with LocalCluster(2) as cluster, contextlib.closing(World(cluster)) as world:
        world.write({path.name: path.read_bytes() for path in PROJECT.glob("*.py")})
        torchrun = [sys.executable, "forked_torchrun.py", str(cluster.root / "torchrun")]
        server = world.start_program(torchrun, stderr=subprocess.STDOUT)
        assert server.stdout.readline() == "ready\n"
        with mock.patch.dict(os.environ, world.env), SyncSet.load("myset", world.project) as nodes:
            nodes.push()
            yield Bench(world, nodes, torchrun)


def carry_out(bench, plan):
    """Return what Spin got wrong, or None."""
    kind = KINDS.get(plan.what)
    is_live = kind in (None, "slow") or (kind in ("hang", "mismatch") and plan.watcher == "ranks")
    launcher = bench.torchrun if plan.is_forked else [sys.executable, "-m", "torch.distributed.run"]
    watcher = plan.watcher if kind in ("hang", "mismatch") else None
    job = bench.nodes.run(
        [*launcher, "--nproc-per-node=2", "train.py"],
        nodes="all",
        env={"PLAN": json.dumps({**asdict(plan), "timeout": _LIMIT if watcher == "timeout" else 600})},
        grace=1,
        stall_timeout=_LIMIT if watcher == "stall-timeout" else None,
        hang_timeout=_LIMIT if watcher == "hang-timeout" else None,
    )
    try:
        if kind is None:
            return _watch_healthy(job, plan)
        return _miss(plan, *_await_finding(job, plan)) if is_live else _check_verdict(job, plan)
    finally:
        job.stop(0)


def _has_reached(job, step):
    return any(line.text == f"step={step}" for line in job.logs(nodes="0", grep="^step="))


def _watch_healthy(job, plan):
    deadline = time.monotonic() + _LONGEST
    while not _has_reached(job, plan.step + 15):
        if finding := job.ranks().finding:
            return f"a false finding: {finding}"
        if time.monotonic() > deadline or job.info().is_over:
            return f"it did not train: {job.info().cause}"
        time.sleep(1)
    return None


def _await_finding(job, plan):
    """The first finding counts. A slow rank gets one look, after enough slow steps."""
    step = plan.step + (14 if plan.what == "slow" else 0)
    wait_until(lambda: time.sleep(1) or _has_reached(job, step) or job.info().is_over, "the plant", _LONGEST)
    deadline = time.monotonic() + (0 if plan.what == "slow" else 40)
    while not (found := job.ranks()).finding and time.monotonic() < deadline:
        time.sleep(2)
    finding = found.finding
    return (finding.kind, finding.ranks, finding.message) if finding else (None, [], str(found))


def _check_verdict(job, plan):
    cause = job.wait(_LONGEST).cause
    if KINDS[plan.what] not in ("hang", "mismatch"):
        kind = cause.detail if cause.detail == "exception" else cause.kind
        return _miss(plan, kind, [cause.worker], f"{cause.message} at {cause.file}:{cause.line}")
    stored = job.ranks().finding
    if not stored or stored.ranks != [cause.worker] or stored.message not in cause.message:
        return f"the verdict is {cause.message!r}, and the stored finding {stored}"
    return _miss(plan, stored.kind, stored.ranks, stored.message)


def _miss(plan, kind, ranks, message):
    lines = (PROJECT / "plants.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith(f"  # {plan.what}"))
    if (kind, ranks) == (KINDS[plan.what], [plan.rank]) and re.search(rf"plants\.py:{line}\b", message):
        return None
    return f"{kind} of {ranks}: {message}"
