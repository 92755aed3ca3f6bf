"""Seeded storms of every fault, several at once. SPIN_TEST_STORMS sets how many the slow tests run."""

import os
import random

import pytest

from spin_agent.jobs.supervise import election, quorum
from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.jobs.supervise.view import View
from spin_agent.shared import verdict
from tests.agent.jobs.supervise.simulation import CONTROLLER, FOR_EVER, LOST_AFTER, Simulation

QUICK, MANY = range(12), range(12, 12 + int(os.environ.get("SPIN_TEST_STORMS", 200)))
SEEDS = pytest.mark.parametrize("seeds", [QUICK, pytest.param(MANY, marks=pytest.mark.slow)], ids=["quick", "many"])
SILENCE_LIMIT = 40.0
CALM_AFTER = 250.0  # every fault that ever mends has by then


def stormy(seed, mends, ranks=None, spares=None, **rules):
    """A job under a few faults, some at the same moment. If it `mends`, none is for ever."""
    draw = random.Random(f"storm {seed}")
    ranks, spares = ranks or draw.randint(1, 5), spares or draw.randint(0, 4)
    limit = draw.choice([LOST_AFTER, SILENCE_LIMIT, SILENCE_LIMIT])
    job = Simulation(seed, ranks, spares, work=80, loss=draw.choice([0, 0.1, 0.4]), silence_limit=limit, **rules)
    if ranks > 1 and draw.random() < 0.3:  # for a sole rank its word is final, even when it is wrong
        job.attach()

    def some():
        count = draw.randint(1, min(len(job.names), 12))
        return job.names[:count] if draw.random() < 0.3 else draw.sample(job.names, count)

    def reboot_all(names, duration):
        for name in names:
            job.reboot(name, duration + draw.uniform(0, 20), refusing=draw.random() < 0.5)

    def fill_disk(name, duration):
        job.full_disks.add(name)
        job.at(job.now + duration, job.full_disks.discard, name)

    def strike_at_the_vote(fault):
        if job.proposals:
            job.at(job.now + draw.uniform(0, 2), *fault)
        elif job.now < 100:
            job.at(job.now + 0.1, strike_at_the_vote, fault)

    when, wipeable = 0.0, draw.choice(job.names)
    for _ in range(draw.randint(1, 6)):
        when = when + draw.uniform(0, 1) if when and draw.random() < 0.3 else draw.uniform(1, 70)
        duration = draw.choice([5, LOST_AFTER, 2 * LOST_AFTER, 70, *([] if mends else [FOR_EVER])])
        one = draw.choice(job.names)
        faults = [
            (job.fail, one),
            (job.fail, draw.choice(job.ranks)),
            (job.reboot, one, min(duration, 70), False, draw.random() < 0.5),
            (job.reboot, wipeable, min(duration, 70), len(job.names) > 1),  # or no record of the job would be left
            (reboot_all, job.names if draw.random() < 0.5 else some(), min(duration, 70)),
            (job.split, some(), duration),
            (job.split, [one], duration),
            (job.split, job.spares, duration),
            (job.block, some(), some(), duration),
            (job.block, [one], job.names, duration),
            (job.block, job.names, [one], duration),
            (job.block, job.names, job.names, duration),
            *([] if mends else [(job.crash, one), (fill_disk, one, duration)]),
        ]
        fault = draw.choice(faults)
        job.at(*((1, strike_at_the_vote, fault) if draw.random() < 0.3 else (when, *fault)))
    return job


def partitioned(seed):
    """Running ranks lose touch bit by bit while spares stand ready. Other storms rarely come near an overlap."""
    draw = random.Random(f"partition {seed}")
    network = {"loss": draw.choice([0, 0.1, 0.4]), "latency": draw.choice([0.05, 0.7])}
    job = Simulation(seed, draw.randint(2, 5), draw.randint(2, 4), restarts=3, silence_limit=SILENCE_LIMIT, **network)
    victims, when = draw.sample(job.ranks, draw.randint(1, 2)), draw.uniform(1, 20)
    faults = [(job.fail, draw.choice(job.ranks))] * draw.randint(0, 1)
    for one in victims:
        faults += [(job.block, [one], job.names), (job.block, job.names, [one])]
    for fault in draw.sample(faults, len(faults)):
        job.at(when, *fault)
        when += draw.uniform(0, LOST_AFTER)
    return job


def check_harsh(job):
    """Whatever is lost for good, attempts never overlap, and the job ends once a controller can say who is left."""
    job.run(until=CALM_AFTER + 100).check_safety()
    job.attach()
    job.run(until=job.now + 700)
    if len(job.ranks) > 1:
        job.check_safety()
    stuck = [name for name in job.unfinished() if not job.is_blocked(CONTROLLER, name)]
    assert not stuck, f"{stuck} never finished"
    verdicts = job.verdicts()
    assert verdict.best(verdicts) == verdict.best(reversed(verdicts))


@SEEDS
def test_no_storm_authorises_an_attempt_twice_or_lets_two_overlap(seeds):
    restarted = 0
    for seed in seeds:
        print("seed", seed)
        check_harsh(job := stormy(seed, mends=False, restarts=3))
        restarted += len(job.plans) > 1
    assert restarted > len(seeds) / 3


@SEEDS
def test_no_spare_starts_while_a_rank_that_is_cut_off_still_runs(seeds):
    replaced = 0
    for seed in seeds:
        print("seed", seed)
        job = partitioned(seed).run(until=CALM_AFTER / 2).check_safety()
        replaced += any(run.node in job.spares for run in job.runs)
    assert replaced > len(seeds) / 2


@SEEDS
def test_a_job_with_restarts_left_outlasts_every_storm_that_passes(seeds):
    for seed in seeds:
        print("seed", seed)
        job = stormy(seed, mends=True, restarts=20, rejoin_within=1000)
        job.run(until=CALM_AFTER + 700).check_safety()
        job.attach()  # for members that missed the end
        job.run(until=job.now + 100)
        assert (verdict.best(job.verdicts())["state"], job.unfinished()) == ("succeeded", [])


@SEEDS
def test_on_end_runs_once_however_a_storm_ends_the_job(seeds):
    for seed in seeds:
        print("seed", seed)
        job = stormy(seed, mends=True, restarts=seed % 3, rejoin_within=1000, on_end="true")
        job.detach()
        job.run(until=CALM_AFTER + 700).check_safety()
        assert len(job.on_ends) == 1
        job.attach()  # for members that missed the end, and outlived the one that stayed to tell them
        job.run(until=job.now + 100)
        assert (len(job.on_ends), job.unfinished()) == (1, [])


@pytest.mark.slow
def test_a_thousand_nodes_weather_a_storm():
    check_harsh(stormy(0, mends=False, ranks=980, spares=20, restarts=3))


_fenced_at, _answer = View.fenced_at, election.answer
MUTATIONS = {
    "any rank is a quorum": (quorum, "is_quorum", lambda voters, plan, roll: bool(voters & set(plan["ranks"]))),
    "no waiting for a lost rank": (View, "fenced_at", lambda view, member: 0),
    "too little waiting": (View, "fenced_at", lambda view, member: _fenced_at(view, member) - LOST_AFTER),
    "a rank that is cut off runs on": (Consensus, "_notice_losses", lambda self, now: None),
    "accepted plans are forgotten": (election, "answer", lambda vote, proposal: _answer(None, proposal)),
}


@pytest.mark.slow
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_the_storms_catch_a_broken_rule(mutation, monkeypatch):
    monkeypatch.setattr(*MUTATIONS[mutation])
    with pytest.raises(AssertionError, match=r"was authorised|ran attempt"):
        for seed in range(1000):
            partitioned(seed).run(until=CALM_AFTER / 2).check_safety()
            stormy(seed, mends=False, restarts=3).run(until=CALM_AFTER).check_safety()
