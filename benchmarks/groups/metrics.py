"""Comparing many trials, reading a long log, and what isolated jobs keep on disk."""

import csv
import json
import os
import random
import signal
import subprocess
import sys
import time

from tests.cluster import wait_until

from .. import usage
from ..lab import Lab
from ..registry import benchmark
from ..rows import MB, Row, at_most, ratio_at_most
from ..sampling import check, interleave, seconds

TRIALS, LOG_LINES, RUNS = 1000, 1_000_000, 49
_LINE = "iter %.0f: loss 3.5052, time 838.54ms, mfu 31.20%%"


@benchmark("results", repeats=5)
def results(settings):
    """`results` of 1,000 and of 10,000 trials on 4 nodes. Their endings are written for them, since none is run."""
    counts = [TRIALS // settings.shrink, 10 * TRIALS // settings.shrink]
    with Lab.open(4) as lab:
        lab.spin("push")
        winners = finished_sweeps(lab, counts)

        def table(count):
            sample = lab.time_spin("results", f"s{count}", "--by", "val_loss")
            rows = sample.stdout.read_text().splitlines()[1:]
            check(len(rows) == count and rows[0].split()[0] == winners[count], "the table is wrong")
            return sample

        def as_csv(count):
            sample = lab.time_spin("results", f"s{count}", "--by", "val_loss", "--csv")
            rows = list(csv.DictReader(sample.stdout.read_text().splitlines()))
            check(len(rows) == count and rows[0]["trial"] == winners[count], "the CSV is wrong")
            return sample

        few, many = counts
        samples = interleave(settings.repeats, lambda: table(few), lambda: table(many), lambda: as_csv(many))
    yield Row(f"`results` of {few:,} trials, 4 nodes, near, warm", "s", seconds(samples[0]), target=at_most(1))
    for work, found in (("`results`", samples[1]), ("`results --csv`", samples[2])):
        work = f"{work} of {many:,} trials, 4 nodes, near, warm"
        yield Row(work, "s", seconds(found), f"Spin, {few:,} trials", seconds(samples[0]), ratio_at_most(10))


def finished_sweeps(lab, counts):
    """Submit and stop a sweep of each size, and give its nodes the journal of one that has run. Returns the winners."""
    ids = {}
    for count in counts:
        space = ["-p", f"lr=1..{count // 10}", "-p", "seed=1..10"]
        ids[count] = lab.spin("sweep", "-d", "--name", f"s{count}", *space, "--", "sleep", "{lr}{seed}0").stdout.strip()
        lab.spin("stop", ids[count])
    for pid in usage.agents(lab):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: pid not in [process.pid for process in lab.cluster.processes()], "the agent's end")
    chance, winners = random.Random(0), {}
    for count, sweep in ids.items():
        losses = [chance.uniform(1, 4) for _ in range(count)]
        winners[count] = f"s{count}.{losses.index(min(losses))}"
        decrees = [decree for trial, loss in enumerate(losses) for decree in _run(trial, lab.nodes[trial % 4], loss)]
        journal = "".join(f"decree {json.dumps(decree)}\n" for decree in [*decrees, [["stop"]]])
        for node in lab.nodes:
            [folder] = lab.home(node).glob(f".local/state/spin/nodes/*/sweeps/{sweep}")
            (folder / "journal").write_text(journal)
    lab.connect()
    return winners


def _run(trial, node, loss):
    metrics = {"loss": loss - 0.1, "train_loss": loss - 0.05, "val_loss": loss, "time": 0.08, "mfu": 31.2}
    ending = {"state": "succeeded", "exit_code": 0, "time": time.time(), "node": None, "error": None, "began": True}
    return [["run", trial, [node], time.time() - 60]], [["end", trial, 0, node, {**ending, "metrics": metrics}]]


@benchmark("log", repeats=5)
def log(settings):
    """The first and later readings of a log that is nothing but numbers, against fetching it."""
    lines = LOG_LINES // settings.shrink
    with Lab.open(1) as lab:
        job = lab.detach("--push", "--", "seq", "-f", _LINE, str(lines))
        lab.spin("wait", job)

        def read():
            sample = lab.time_spin("results", job, "--json")
            found = json.loads(sample.stdout.read_text())["trials"][0]["metrics"]
            check(found.keys() == {"loss", "time", "mfu"} and found["loss"] == 3.5052, f"it read {found}")
            return sample

        [glances] = interleave(settings.repeats, lambda: lab.time_spin("top", job, "--once"))
        first, [later] = read(), interleave(settings.repeats, read)
        size = lab.time_spin("logs", job, "--raw").stdout.stat().st_size / MB
    work = f"a log of {lines:,} lines of 3 metrics, {size:.0f} MB"
    yield Row(f"{work}: `top --once`, before any reading", "s", seconds(glances))
    yield Row(f"{work}: the first `results`", "s", [first.seconds])
    yield Row(f"{work}: a later `results`", "s", seconds(later), "the first", [first.seconds], ratio_at_most(0.5))


@benchmark("frozen", repeats=1)
def frozen(settings):
    """The disk that 49 isolated runs of a 10 MB project keep, with one line changed before each."""
    runs, chance = max(RUNS // settings.shrink, 3), random.Random(0)
    with Lab.open(1) as lab:
        lab.write({f"src/{number // 10}/{number}.bin": chance.randbytes(MB // 10) for number in range(100)})
        program = f"""
import pathlib, spin
nodes = spin.SyncSet.load("myset")
for run in range({runs}):
    pathlib.Path("train.sh").write_text(f"echo {{run}} > out; test -s src/9/99.bin")
    assert nodes.run(["sh", "train.sh"], push=True, isolate=True).wait().state == "succeeded"
"""
        lab.program([sys.executable, "-c", program])
        [private] = [folder / ".spin" for folder in lab.workspaces()]
        check(len({path.read_text() for path in private.glob("jobs/*/out")}) == runs, "an output is lost")
        kept = int(subprocess.check_output(["du", "-sk", private]).split()[0]) * 1024 / MB
    work = f"the disk that {runs} isolated runs of a 10 MB project keep, with an edit before each"
    yield Row(work, "MB", [kept], "a copy for each", [10.0 * runs], at_most(20))
