"""Slow ranks, and what must not be taken for one."""

import random

import pytest

from spin_agent.jobs.run.ranks import recorder
from spin_agent.shared.ranks.evidence import Clock
from tests.agent.shared.ranks.simulated import Job, at, calling
from tests.agent.shared.ranks.test_hangs import MESH, blamed


def profiled(job, slow):
    for rank in job.ranks:
        there = at("data.py", 88) if rank.number in slow else calling("all_gather", 60)
        rank.profile = [(at("train.py", 50), False, 0.67), (there, rank.number not in slow, 0.33)]
    return job


def test_a_slow_rank_is_named_with_its_lag_and_its_line():
    judgement = profiled(Job(8).train(extra={6: 0.048}), slow=[6]).judge()
    message = "rank 6 arrives 48 ms after the others at every step, mostly from data.py:88"
    assert judgement.finding == ("slow", [6], message)
    assert (judgement.waits[0], judgement.waits[6]) == pytest.approx((0.048, 0), abs=0.001)


def test_a_whole_node_can_be_slow():
    assert blamed(Job().train(extra={2: 0.03, 3: 0.03}).judge()) == ("slow", [2, 3])


def test_clocks_that_differ_neither_make_nor_hide_a_slow_rank():
    skews, clocks = {"node0": 3600.0, "node1": -0.05}, {"node0": Clock(3600.0, 0.001), "node1": Clock(-0.05, 0.001)}
    assert Job(skews=skews).train().judge(clocks=clocks).finding is None
    assert blamed(Job(skews=skews).train(extra={3: 0.02}).judge(clocks=clocks)) == ("slow", [3])


def test_a_lag_within_the_clocks_error_needs_a_profile_that_agrees():
    clocks = {"node0": Clock(0, 0.04), "node1": Clock(0, 0.04)}
    skewed = Job(skews={"node1": 0.04}).train()
    assert skewed.judge(clocks=clocks)[::3] == (None, True)
    assert profiled(skewed, slow=[]).judge(clocks=clocks).finding is None
    slow = profiled(Job().train(extra={2: 0.04, 3: 0.04}), slow=[2, 3])
    assert blamed(slow.judge(clocks=clocks)) == ("slow", [2, 3])


def test_small_delays_add_up_only_if_the_ranks_block_in_between():
    blocking, overlapping = Job(), Job(backend="nccl")
    for job in (blocking, overlapping):
        for _ in range(15):
            job.compute(0, {1: 0.002})
            for layer in range(20):
                job.compute(0.004, {1: 0.002} if job is blocking else None)
                job.collective(elements=100 + layer, blocks=job is blocking or layer == 19)
    assert profiled(blocking, slow=[1]).judge().finding.message.startswith("rank 1 arrives 42 ms after")
    for rank in overlapping.ranks:
        rank.profile = [(at("train.py", 50), rank.number != 1, 1.0)]
    assert overlapping.judge().finding is None


def hybrid(job, extra, layers=3, steps=20):
    for _ in range(steps):
        job.compute(0.1, extra)
        for op in ["all_gather"] * layers + ["reduce_scatter"] * layers:
            job.compute(0.001)
            for group in ("shard-0", "shard-1"):
                job.collective(op, group)
        for group in ("copy-0", "copy-1"):
            job.collective("all_reduce", group)
    return job


def test_a_rank_that_is_late_from_waiting_in_another_group_is_not_slow():
    assert blamed(hybrid(Job(groups=MESH), {3: 0.03}).judge()) == ("slow", [3])


def test_a_slow_rank_is_found_though_only_its_own_groups_wait():
    job = Job(backend="nccl", groups=MESH)
    job.compute(0, {3: 0.05})  # the others' Python runs ahead, and no collective holds it back
    for _ in range(20):
        job.compute(0.1)
        for group in MESH:
            job.collective(group=group, blocks=False)
    assert blamed(job.judge()) == ("slow", [3])


def test_a_huge_job_sends_few_entries_and_still_finds_the_rank(monkeypatch):
    monkeypatch.setattr(recorder, "_ALL_TIMELINES", 0)
    job = hybrid(Job(groups=MESH), {3: 0.05}, layers=40)
    assert blamed(job.judge()) == ("slow", [3])
    assert max(sum(map(len, one["timeline"]["steps"])) for one in job.evidence()) <= 32


def test_a_slow_gpu_shows_in_nccls_timings_though_its_python_is_on_time():
    job = Job(backend="nccl", skews={"node1": 5.0})
    for _ in range(20):
        job.compute(0.1)
        for number, entry in enumerate(job.collective()):
            entry["duration_ms"] = 2.0 if number == 1 else 27.0
    assert job.judge().finding.message.startswith("rank 1 arrives 25 ms after")


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_without_those_timings_it_says_what_it_cannot_see(backend):
    notes = Job(backend=backend).train(20).judge().notes
    assert any("TORCH_NCCL_ENABLE_TIMING" in note for note in notes) == (backend == "nccl")


@pytest.mark.parametrize("seed", range(4))
def test_jitter_and_work_on_rank_0_now_and_then_are_not_slowness(seed):
    chance, job = random.Random(seed), Job(8)
    for step in range(40):
        job.compute(0, {0: 1.0} if step % 4 == 0 else None)
        job.train(1, {rank: chance.expovariate(100) for rank in range(8)})
    assert job.judge().finding is None


def test_a_rank_that_was_slow_is_not_named_while_the_job_stands_still():
    job = Job().train(20, {1: 0.05})
    assert blamed(job.judge()) == ("slow", [1])
    job.stand_still(5)
    assert job.judge().finding is None


@pytest.mark.parametrize("steps", [2, 3, 4, 20])
def test_the_layers_of_the_first_steps_are_not_taken_for_steps(steps):
    job = Job()
    for _ in range(steps):
        job.compute(0.25)
        job.collective("all_gather", elements=5000)
        for _ in range(4):
            job.compute(0.02, {0: 0.005})
            job.collective("all_gather")
    assert job.judge().finding is None


def test_a_metric_every_few_steps_does_not_change_the_pace():
    job = Job()
    for _ in range(8):
        job.train(5).collective(elements=1)
    job.stand_still(0)
    assert job.evidence()[0]["step"] == pytest.approx(0.096, abs=0.002)
