"""The members' agreement, by simulation. It fails as soon as two decrees differ or a trial runs twice at once."""

import pytest

from spin_agent.jobs.sweeps.ledger import MOST_LOSSES
from tests.agent.jobs.sweeps.simulation import TIMING, World


def storm(seed, timing=TIMING):
    nodes = 1 + seed % 6
    world = World(seed, nodes, 25, size=1 + (seed % 4 == 3 and nodes > 1), capacity=1 + seed % 2, timing=timing)
    for _ in range(10):
        world.run(world.rng.choice([0.1, 0.3, 2, 9]))
        world.break_something()
    world.mend()
    return world, world.finish()


MORE_SEEDS = [pytest.param(range(first, first + 98), marks=pytest.mark.slow) for first in range(8, 400, 98)]


@pytest.mark.parametrize("seeds", [range(8), *MORE_SEEDS], ids=lambda seeds: f"from {seeds.start}")
def test_through_a_storm_every_trial_gets_one_result(seeds):
    for seed in seeds:
        world, ledger = storm(seed)
        assert sorted(ledger.finished) == list(range(25)), seed
        for trial, run in ledger.finished.items():
            ran = [world.nodes[node].jobs.get((trial, run.number)) for node in run.nodes]
            assert run.ending["state"] == "succeeded" or run.losses == MOST_LOSSES, seed
            assert run.losses == MOST_LOSSES or any(one and one["state"] == "succeeded" for one in ran), seed


def test_the_storms_would_notice_runs_that_are_given_up_too_soon():
    with pytest.raises(AssertionError, match="twice at once"):
        for seed in range(100):
            storm(seed, TIMING._replace(time_to_die=-2.5))


@pytest.mark.parametrize(("nodes", "dead"), [(2, ["n1"]), (3, ["n0"]), (4, ["n0", "n3"]), (6, ["n0", "n1", "n5"])])
def test_the_rest_finish_without_nodes_that_never_return(nodes, dead):
    world = World(0, nodes, 30)
    world.duration = lambda node: 2
    world.run(3)
    for name in dead:
        assert world.nodes[name].processes
        world.nodes[name].lose_power()
    ledger = world.finish()
    assert [run.ending["state"] for run in ledger.finished.values()] == ["succeeded"] * 30
    assert sum(world.starts.values()) == 30 + len(dead)


def test_a_trial_outlasts_its_agent_and_an_outage_shorter_than_the_lease():
    world = World(0, 3, 3)
    world.duration = lambda node: 30
    world.run(12)  # leases are long by now
    world.nodes["n0"].member = None
    world.isolate(["n2"])
    world.run(4.5)
    world.mend()
    world.finish()
    assert sum(world.starts.values()) == 3


def test_quick_nodes_take_more_and_a_place_is_filled_without_waiting_for_a_beat():
    world = World(0, 4, 70, timing=TIMING._replace(beat=2.0, silence=10.0, leases=(20.0, 20.0)))
    world.duration = lambda node: 4 if node == "n0" else 1
    world.finish()
    assert world.starts["n0"] <= 7 and world.now < 70 / 3.25 * 1.1 + 4


def test_calls_grow_with_the_nodes_and_not_with_their_square():
    def calls(nodes):
        world = World(0, nodes, nodes)
        world.duration = lambda node: 5
        world.finish()
        return world.calls

    assert calls(64) < 5 * calls(16)


def test_a_job_that_no_node_has_room_for_costs_no_calls():
    world = World(0, 4, 1, capacity=0, timing=TIMING._replace(time_to_die=None))
    world.run(20)
    assert world.calls == 0
    world.nodes["n3"].capacity = 1
    world.nodes["n0"].lose_power()
    assert world.finish().finished[0].nodes == ["n3"]


@pytest.mark.parametrize("full", ["n0", "n2", "n3"], ids=["the first", "a voter", "another"])
def test_the_rest_finish_without_a_node_whose_disk_is_full(full):
    world = World(0, 4, 20)
    world.duration = lambda node: 1
    world.run(1.5)
    world.nodes[full].is_disk_full = True
    ledger = world.nodes["n1"].member.ledger
    assert world.run(60, lambda: ledger.is_at_rest) and ledger.counts["succeeded"] == 20
    assert world.calls < 1500
