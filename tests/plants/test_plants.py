"""A sample of `make plants`, and what else takes real process groups."""

import json
import os
import signal

import pytest

from spin.jobs import hang_watch
from tests.cluster import wait_until
from tests.jobs.test_causes import TORCHRUNS
from tests.plants import trials
from tests.plants.trials import Plan

pytestmark = pytest.mark.slow

START = """\
import ctypes, datetime, os, sys, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
def join(seconds=600):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=seconds))
def train(steps):
    for _ in range(steps):
        time.sleep(0.02)
        dist.all_reduce(torch.ones(100))
"""
FIRST_LINE = START.count("\n") + 1
HANG = "join(); train(9)\nif rank == 2: time.sleep(600)\ntrain(1)"


@pytest.fixture(scope="module")
def bench():
    with trials.open_bench() as opened:
        yield opened


@pytest.fixture
def start(bench):
    jobs = []

    def run(script, torchrun=bench.torchrun, **settings):
        bench.world.write({"script.py": START + script})
        command = [*torchrun, "--nproc-per-node=2", "script.py"]
        jobs.append(bench.nodes.run(command, nodes="all", push=True, grace=1, **settings))
        return jobs[-1]

    yield run
    for job in jobs:
        job.stop(0)


def finding_of(job):
    wait_until(lambda: job.ranks().finding or job.info().is_over, "a finding", 90)
    found = job.ranks()
    assert found.finding, (found, job.info().cause)
    return found.finding


@pytest.mark.parametrize(
    "plan",
    [
        Plan("gil", "fsdp", 3, watcher="timeout"),
        Plan("chatter", "hsdp", 0, watcher="hang-timeout"),
        Plan("barrier", "ddp", 1, watcher="stall-timeout"),
        Plan("slow", "ddp", 2, amount=0.5),
        Plan("evaluation", "ddp", 0, amount=22),
    ],
    ids=str,
)
def test_a_plant_is_named(bench, plan):
    assert trials.carry_out(bench, plan) is None


def test_a_hang_shows_in_the_table_in_top_and_after_a_stop(bench, start):
    job = start(HANG)
    message = finding_of(job).message
    assert message.endswith(f"it is in script.py:{FIRST_LINE + 1}")
    header, waiting, hung, _, last = bench.world.spin("ranks").stdout.splitlines()
    assert header.split()[:3] == ["RANKS", "NODE", "GPU"]
    assert waiting.startswith("0-1,3 ") and "all_reduce #10" in waiting and waiting.endswith("script.py:9, train")
    assert hung.startswith("2 ") and "all_reduce #9" in hung
    assert last.startswith("hang: rank 2 ")
    top = bench.world.spin("top", "--once", env={"COLUMNS": "200"}).stdout
    assert all(part in top for part in ("ms/step", "output ", "hang: rank 2 ")), top
    job.stop()
    assert job.ranks().finding.ranks == [2]


def test_a_follower_is_told_once(start, monkeypatch, caplog):
    monkeypatch.setattr(hang_watch, "LASTED", 4.0)
    job = start(HANG, hang_timeout=25)
    assert job.follow(lambda node, data: None).exit_code == 124
    (told,) = [text for text in caplog.messages if "hangs" in text]
    assert "rank 2 " in told


def test_without_the_recorder_it_falls_back_to_stacks(start):
    job = start(HANG, env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert finding_of(job).ranks == [2]
    assert "falls back to stacks" in job.ranks().notes[0]


def test_without_torchs_private_functions_it_falls_back_to_stacks(start):
    job = start("del torch._C._distributed_c10d._dump_fr_trace\n" + HANG, hang_timeout=3)
    assert job.wait(90).cause.worker == 2
    assert "falls back to stacks" in job.ranks().notes[0]


@pytest.mark.parametrize("torchrun", TORCHRUNS)
@pytest.mark.parametrize(("plant", "kind"), [("time.sleep(600)", "hang"), ("dist.barrier()", "mismatch")])
def test_each_torch_names_the_rank_as_it_runs_and_after_its_timeout(start, torchrun, plant, kind):
    job = start(f"join(20); train(9)\nif rank == 2: {plant}\ntrain(1)", [torchrun])
    finding = finding_of(job)
    assert (finding.kind, finding.ranks) == (kind, [2]) and f"script.py:{FIRST_LINE + 1}" in finding.message
    cause = job.wait(90).cause
    assert (cause.worker, cause.line) == (2, FIRST_LINE + 1), cause


def test_a_rank_that_never_joins_is_blamed_for_the_timeout(start):
    cause = start("if rank == 3: time.sleep(600)\njoin(5)").wait(90).cause
    assert (cause.worker, cause.line) == (3, FIRST_LINE), cause
    assert "has not entered init_process_group" in cause.message


def test_hang_timeout_ends_a_job_whose_second_node_never_joins(start):
    cause = start("if rank >= 2: time.sleep(600)\njoin()", hang_timeout=4).wait(90).cause
    assert (cause.kind, cause.node, cause.line) == ("hang", "node1", FIRST_LINE), cause


def test_a_rank_that_raised_and_cannot_exit_is_named(start):
    job = start("join(); train(9)\nif rank == 2: import atexit; atexit.register(time.sleep, 600); [][0]\ntrain(1)")
    assert finding_of(job).message.endswith(f"it raised an exception in script.py:{FIRST_LINE + 1}, and has not exited")


def test_a_stopped_rank_is_blamed(start):
    job = start("join(); train(10**6)")
    wait_until(lambda: sum(bool(rank.step) for rank in job.ranks().ranks) == 4, "training", 90)
    os.kill(job.ranks().ranks[1].pid, signal.SIGSTOP)
    finding = finding_of(job)
    assert finding.ranks == [1], finding


def test_hang_timeout_spares_sends_that_are_not_recorded_and_work_after_the_group(start):
    script = """\
join(); train(3)
for _ in range(60):
    time.sleep(0.1)
    dist.send(torch.ones(1), rank + 1) if rank % 2 == 0 else dist.recv(torch.ones(1), rank - 1)
dist.destroy_process_group()
time.sleep(6)
"""
    assert start(script, hang_timeout=4).wait(90).state == "succeeded"


def test_hang_timeout_waits_for_a_breakpoint(bench, start):
    job = start("join(); train(9)\nif rank == 2: breakpoint()\ntrain(1)", hang_timeout=4)
    wait_until(lambda: job.info().is_over or any(rank.still > 12 for rank in job.ranks().ranks), "a long pause", 90)
    found = json.loads(bench.world.spin("ranks", "--json").stdout)
    assert (job.info().state, found["finding"]) == ("running", None)
    assert found["notes"][0].startswith("rank 2 is paused at a breakpoint, script.py:")
