"""What `setup` and the GPU queue cost."""

import re
import sys

from tests.fake_gpus import FakeGpus

from .. import usage
from ..lab import FAR, Lab
from ..registry import benchmark
from ..rows import Row, at_most
from ..sampling import check, interleave, seconds
from .supervision import busiest_share

QUEUED = 100
_ROUND_TRIP = 0.040


@benchmark("setup", repeats=9)
def setup(settings):
    """`run` with an unchanged `setup`, against `run` with none."""
    with Lab.open(2, FAR) as lab:

        def run(script):
            lab.configure(setup=script)
            lab.spin("status")  # so that neither side is charged for parsing the changed spin.yaml
            return lab.time_spin("run", "--all", "--", "true")

        lab.spin("push")
        run("echo >> runs")
        with_setup, without = interleave(settings.repeats, lambda: run("echo >> runs"), lambda: run(""))
        check(all((folder / "runs").read_text() == "\n" for folder in lab.workspaces()), "setup did not run just once")
    extra = [(ours - theirs) / _ROUND_TRIP for ours, theirs in zip(seconds(with_setup), seconds(without), strict=True)]
    yield Row("what an unchanged `setup` adds to `run`, 2 nodes, far", "round trips", extra, target=at_most(0.5))


@benchmark("queue", repeats=5)
def queue(settings):
    """How soon a queued job starts on 2 nodes, and what 100 waiting jobs cost. nvidia-smi is a stand-in."""
    with Lab.open(2) as lab:
        for node in lab.nodes:
            FakeGpus.on_node(lab.home(node), count=1)
        lab.spin("push")
        (delays,) = interleave(settings.repeats, lambda: time_handover(lab))
        holder = lab.detach("--all", "--gpus", "1", "--", "sleep", "infinity")
        count = QUEUED // settings.shrink
        submit = f"import spin\nnodes = spin.SyncSet.load('myset')\nfor _ in range({count}):\n"
        lab.program([sys.executable, "-c", submit + "    nodes.run(['true'], nodes='all', gpus=1, queue=True)"])
        states = [job["state"] for job in lab.json("jobs")["jobs"]]
        check(states.count("queued") == count, f"{states.count('queued')} jobs are queued, not {count}")
        share = busiest_share(usage.agents(lab))
        lab.spin("stop", holder)
        lab.spin("wait")
    yield Row("GPUs come free to a queued job's start, 2 nodes", "s", delays, target=at_most(1))
    yield Row(f"an agent that holds {count} queued jobs: CPU", "% of a core", [share], target=at_most(2))


def time_handover(lab):
    holder = lab.detach(
        "--all", "--gpus", "1", "--", "sh", "-c", "trap 'date +%s.%N; exit' TERM; sleep infinity & wait"
    )
    waiter = lab.detach("--all", "--gpus", "1", "--queue", "--", "date", "+%s.%N")
    lab.spin("stop", holder)
    freed, started = (
        re.findall(r"\] (\d+\.\d+)", lab.spin("logs", job, "--follow").stdout) for job in (holder, waiter)
    )
    check(len(freed) == len(started) == len(lab.nodes), "a job did not run on every node")
    return max(map(float, started)) - max(map(float, freed))
