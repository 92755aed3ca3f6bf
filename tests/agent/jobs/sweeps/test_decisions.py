"""Pausing, retrying, stopping early and sharing devices: the pure functions."""

import math
import random

import pytest

from spin_agent.jobs.sweeps import halving, planner
from spin_agent.jobs.sweeps.ledger import MOST_LOSSES, Ledger
from spin_agent.jobs.sweeps.shares import Want, capacities
from tests.agent.jobs.sweeps.simulation import ending


class Sweep:
    def __init__(self, trials, nodes="ab"):
        self.ledger, self.rules = Ledger(trials, None), planner.Rules(nodes, nodes, 1, None)
        self.order = {"round": 0, "stop": False, "snapshot": None}
        self.ran = []

    def run(self, result):
        """`result` gives the ending of a trial on a node, or None to leave it running."""
        while True:
            reports = {node: self._report(node, result) for node in self.rules.members}
            if not (decree := planner.plan(self.rules, self.ledger, reports, [], [], 0.0)):
                return self.ledger
            self.ran += [event[1] for event in decree if event[0] == "run"]
            self.ledger.apply(decree)

    def _report(self, node, result):
        endings = [(trial, run.number, result(trial, node)) for trial, run in self.ledger.on(node).items()]
        return {"capacity": 1, "endings": [one for one in endings if one[2]], "rungs": [], **self.order}


def no_module(trial, node):
    return ending("failed", node, f"FileNotFoundError: 'data/{trial}.bin' at step {trial}")


@pytest.mark.parametrize("nodes", ["a", "ab", "abcdefgh"])
def test_a_sweep_whose_first_trials_fail_alike_pauses(nodes):
    sweep = Sweep(100, nodes)
    assert sweep.run(no_module).paused.startswith("FileNotFoundError")
    assert 5 <= len(sweep.ran) <= max(6, len(nodes))


def test_failures_that_differ_or_follow_a_success_do_not_pause_it():
    differing = Sweep(20).run(lambda trial, node: ending("failed", node, "ABC"[trial % 3]))
    later = Sweep(20).run(lambda trial, node: no_module(trial, node) if trial > 1 else ending("succeeded"))
    assert len(differing.finished) == len(later.finished) == 20


def test_trials_that_fail_at_once_do_not_pause_a_sweep_whose_others_take_long():
    sweep = Sweep(100, "abcdefgh")
    assert sweep.run(lambda trial, node: no_module(trial, node) if trial % 2 else None).paused is None
    ledger = sweep.run(lambda trial, node: no_module(trial, node) if trial % 2 else ending("succeeded"))
    assert (ledger.counts["succeeded"], ledger.counts["failed"], ledger.excluded) == (50, 50, {})


def test_a_success_lifts_a_pause():
    sweep = Sweep(20, "abcdef")
    assert sweep.run(lambda trial, node: no_module(trial, node) if trial < 5 else None).paused
    assert sweep.run(lambda trial, node: ending("succeeded")).counts["succeeded"] == 15


def test_one_broken_node_neither_pauses_the_sweep_nor_eats_its_trials():
    sweep = Sweep(50)
    ledger = sweep.run(lambda trial, node: no_module(trial, node) if node == "a" else None)
    assert (ledger.paused, list(ledger.excluded), len(sweep.ran)) == (None, ["a"], 6)
    assert sweep.run(lambda trial, node: ending("succeeded")).counts["succeeded"] == 50


def test_a_node_that_was_only_unlucky_is_readmitted():
    sweep = Sweep(30)
    assert list(sweep.run(lambda trial, node: no_module(trial, node) if trial else None).excluded) == ["b"]
    ledger = sweep.run(lambda trial, node: no_module(trial, node) if 0 < trial < 6 else ending("succeeded"))
    assert (ledger.counts["succeeded"], ledger.counts["failed"], ledger.excluded) == (25, 5, {})


def test_a_sweep_pauses_when_no_node_can_start_trials_any_more():
    sweep = Sweep(100)
    ledger = sweep.run(lambda trial, node: ending("succeeded") if trial < 9 else ending("failed", node, "full", False))
    assert ledger.paused == "full" and ledger.waiting > 60


def test_a_retry_goes_on_with_the_untried_before_the_failed():
    sweep = Sweep(12, "a")
    sweep.run(no_module)
    sweep.order["round"] = 1
    ledger = sweep.run(lambda trial, node: no_module(trial, node) if trial < 5 else ending("succeeded"))
    assert sweep.ran == [*range(12), *range(5)] and ledger.paused is None
    assert [ledger.finished[trial].number for trial in (0, 5)] == [1, 0]


def test_a_node_without_the_code_of_a_retry_gets_no_trial():
    ledger = Ledger(3, "old")
    ledger.apply([["retry", 1, "new"]])
    report = {"capacity": 1, "endings": [], "rungs": [], "stop": False}
    reports = {"a": {**report, "round": 0, "snapshot": "old"}, "b": {**report, "round": 1, "snapshot": "new"}}
    assert planner.plan(planner.Rules("ab", "ab", 1, None), ledger, reports, [], [], 0.0) == [["run", 0, ["b"], 0.0]]


def test_a_trial_that_keeps_taking_its_node_down_fails_in_the_end():
    sweep = Sweep(3)
    ledger = sweep.run(lambda trial, node: ending("lost", node, "rebooted") if trial == 1 else ending("succeeded"))
    assert sweep.ran.count(1) == MOST_LOSSES and ledger.finished[1].state == "failed"


def behind(values, running, maximize):
    """`values` are by rung, then by trial."""
    ledger = Ledger(0, None)
    ledger.apply([["rung", trial, rung, value] for rung in values for trial, value in values[rung].items()])
    return halving.behind(ledger.rungs, running, maximize)


def test_values_are_taken_at_growing_rungs():
    assert halving.at_rungs(list(range(1, 20)), 2) == [2, 4, 8, 16]
    assert halving.at_rungs([1.0], 2) == []
    assert halving.at_rungs([3.0, 2.0, math.nan], 2) == [2.0, math.nan]


def test_only_the_best_third_goes_on():
    rungs = {0: dict(enumerate([5.0, 1.0, 4.0, 2.0, 3.0, 2.0]))}
    assert behind(rungs, range(6), maximize=False) == [0, 2, 4]  # a tie is not behind
    assert behind(rungs, [0, 1, 2], maximize=True) == [1]
    assert behind({0: {0: 1.0, 1: 9.0}}, [0, 1], maximize=False) == [1]


def test_a_trial_is_judged_by_its_highest_rung_and_nan_is_last():
    rungs = {0: {0: 9.0, 1: 1.0, 2: 2.0, 3: math.nan}, 1: {0: 0.5}}
    assert behind(rungs, [0, 3], maximize=False) == [3]
    assert behind({0: {0: math.nan}}, [0], maximize=True) == [0]


def test_the_lowest_rungs_of_a_long_run_do_not_count():
    rungs = {rung: {0: 1.0, 1: 2.0} for rung in range(7)}
    rungs[1][2] = rungs[2][3] = 9.0
    assert behind(rungs, [2, 3], maximize=False) == [3]


def test_halving_finds_one_of_the_best_three_in_half_the_steps():
    found = 0
    for seed in range(40):
        rng, rungs, spent, finished = random.Random(seed), {}, 0, {}
        floors = [rng.uniform(1, 3) for _ in range(27)]
        for trial, floor in enumerate(floors):
            curve = []
            while len(curve) < 20 and not behind(rungs, [trial], maximize=False):
                curve.append(floor + 2 / (len(curve) + 1) + rng.gauss(0, 0.03))
                for rung, value in enumerate(halving.at_rungs(curve, 2)):
                    rungs.setdefault(rung, {})[trial] = value
            spent += len(curve)
            finished.update({trial: curve[-1]} if len(curve) == 20 else {})
        found += floors[min(finished, key=finished.get)] in sorted(floors)[:3] and spent <= 27 * 20 / 2
    assert found >= 36


def test_devices_go_to_the_earliest_that_wants_them():
    gpus = "0123"
    early, late = Want("early", gpus, 1, 3), Want("late", gpus, 1, 9)
    assert capacities([early, late], {}, []) == {"early": 3, "late": 1}
    assert capacities([early, late], {"0": "early"}, ["3"]) == {"early": 3, "late": 0}
    assert capacities([Want("pairs", gpus, 2, 9)], {}, ["0"]) == {"pairs": 1}


def test_a_later_sweep_gives_back_what_an_earlier_one_or_a_queued_job_waits_for():
    held = dict.fromkeys("0123", "late")
    late = Want("late", "0123", 1, 9)
    assert capacities([Want("early", "0123", 2, 1), late], held, []) == {"early": 0, "late": 2}
    assert capacities([Want(None, "0123", 1, 1), late], held, []) == {"late": 3}
