"""Single faults, and the verdicts that they lead to. See also test_outages.py and test_storms.py."""

import pytest

from spin_agent.shared import verdict
from tests.agent.jobs.supervise.simulation import FOR_EVER, GRACE, LOST_AFTER, TICK, Simulation

SEEDS = range(20)


def agreed(job, names=None):
    """The verdict that all of these members hold."""
    verdicts = job.verdicts(names)
    assert len(verdicts) == len(names or job.names)
    assert all(one == verdicts[0] for one in verdicts)
    return verdicts[0]


def blamed(found):
    return found["cause"]["node"], found["cause"]["kind"]


@pytest.mark.slow
def test_a_thousand_nodes_replace_their_coordinator_and_nine_more_and_agree():
    job = Simulation(0, 990, 10, restarts=1, work=10)
    job.at(2, job.split, cut := job.ranks[::99])
    job.run(until=200).check_safety()
    assert job.plans[1][0]["ranks"][::99] == job.spares
    assert agreed(job, sorted(set(job.names) - set(cut)))["state"] == "succeeded"


@pytest.mark.parametrize(("outage", "state"), [(20, "succeeded"), (1000, "failed")])
def test_a_large_job_has_longer_to_connect_but_not_for_ever(outage, state):
    job = Simulation(0, 80, work=30, loss=0)
    job.split(job.ranks[70:], outage)
    job.run(until=120).check_safety()
    assert agreed(job, job.ranks[:70])["state"] == state


@pytest.mark.parametrize("seed", SEEDS)
def test_a_five_second_hiccup_is_no_failure(seed):
    job = Simulation(seed, 4, 1, restarts=1, work=40, loss=0.02)
    job.at(10 + seed / 10, job.split, [job.names[seed % 5]], 5)
    assert (agreed(job.run(until=60))["state"], len(job.plans)) == ("succeeded", 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_guilty_node_is_named_though_an_innocent_one_exits_first(seed):
    job = Simulation(seed, 6)
    guilty, innocent = job.random.sample(job.names, 2)
    job.at(5, job.fail, innocent, 0, True)
    job.at(5, job.fail, guilty, 0.4)
    found = agreed(job.run(until=60))
    assert (blamed(found), found["exit_code"]) == ((guilty, "exit"), 7)
    assert [name for name, (state, _) in found["nodes"].items() if state != "stopped"] == [guilty]


@pytest.mark.parametrize("guilty", range(4))
def test_a_failure_reaches_every_node_without_waiting_for_a_heartbeat(guilty):
    job = Simulation(0, 4, loss=0, latency=0)
    job.at(5.5, job.fail, job.names[guilty])
    assert all(run.exit for run in job.run(until=5.5 + 3 * TICK).runs)


@pytest.mark.parametrize("how", ["crash", "cut", "deaf", "mute"])
@pytest.mark.parametrize("seed", range(8))
def test_a_spare_takes_the_rank_of_a_lost_node(seed, how):
    job = Simulation(seed, 4, 1, restarts=1, work=60)
    lost, others = job.ranks[seed % 4], [name for name in job.names if name != job.ranks[seed % 4]]
    faults = {
        "crash": (job.crash, lost),
        "cut": (job.split, [lost], 40),
        "deaf": (job.block, others, [lost]),
        "mute": (job.block, [lost], others),
    }
    job.at(5, *faults[how])
    job.run(until=300).check_safety()
    [plan] = job.plans[1]
    assert plan["ranks"] == [job.spares[0] if name == lost else name for name in job.ranks]
    assert (plan["after"]["node"], plan["after"]["kind"]) == (lost, "node-lost")
    assert agreed(job, others) == verdict.best(job.verdicts())
    assert agreed(job, others)["state"] == "succeeded"
    assert [run.plan["attempt"] for run in job.runs if run.node == lost] == [0]


@pytest.mark.parametrize("seed", SEEDS)
def test_both_sides_of_a_cut_end_in_time_and_the_larger_names_the_other(seed):
    job = Simulation(seed, 4, loss=0, latency=0.1)
    job.at(5, job.split, [cut := job.names[seed % 4]])
    job.run(until=100)
    assert max(run.end for run in job.runs) <= 5 + 15 + GRACE
    assert blamed(verdict.best(job.verdicts())) == (cut, "node-lost")


def test_a_node_that_is_lost_after_a_collateral_error_is_blamed_as_lost():
    job = Simulation(0, 3, loss=0)
    job.at(5, job.fail, "n1", 0, True)
    job.at(5, lambda: job.live["n2"].part.exited(_collateral(), job.clock("n2"), FOR_EVER))
    job.at(5.6, job.crash, "n2")
    assert blamed(agreed(job.run(until=60), ["n0", "n1"])) == ("n2", "node-lost")


def _collateral():
    return verdict.outcome(1, None, verdict.fault("exit", "exception", "Timed out waiting") | {"collateral": True})


def test_members_that_were_all_starved_do_not_lose_each_other():
    job = Simulation(0, 4, work=60)
    for name in job.names:
        job.at(5, job.freeze, name, 30)
    assert agreed(job.run(until=100))["state"] == "succeeded"


def test_when_no_one_hears_anyone_few_calls_are_made_and_all_finish():
    job = Simulation(0, 128)
    job.at(5, job.block, job.names, job.names)
    assert not job.run(until=5 + 6 * LOST_AFTER).live
    assert max(len(job.called[name]) for name in job.names[16:]) == 16


def test_without_a_majority_nothing_restarts():
    job = Simulation(0, 2, 2, restarts=3)
    job.at(5, job.split, ["n0", "n2"])
    job.run(until=200)
    assert (len(job.plans), job.live) == (1, {})
    assert verdict.best(job.verdicts())["exit_code"] == 125


@pytest.mark.parametrize("outage", [14, 20, 30])
def test_a_spares_outage_does_not_disturb_the_job(outage):
    job = Simulation(0, 3, 1, restarts=1, work=100, loss=0)
    job.at(5, job.split, job.spares, outage)
    job.run(until=105)
    assert (agreed(job, job.ranks)["state"], len(job.plans)) == ("succeeded", 1)
    assert job.members_consensus["n3"].may_leave()


def test_a_coordinator_is_found_behind_a_dozen_that_are_lost():
    job = Simulation(0, 30)
    job.at(2, job.split, job.names[:12])
    assert agreed(job.run(until=100), job.names[12:])["decider"] == "n12"


@pytest.mark.parametrize("finished", ["n0", "n1"])
def test_of_two_equal_sides_the_one_that_saw_the_job_succeed_counts(finished):
    job = Simulation(0, 2, work=40)
    job.at(1, job.finish, finished)
    job.at(5, job.split, [finished])
    job.run(until=100)
    assert sorted(one["state"] for one in job.verdicts()) == ["failed", "succeeded"]
    assert verdict.best(job.verdicts())["state"] == "succeeded"


def test_restarts_back_off_and_run_out():
    job = Simulation(0, 2, restarts=3)
    for when in range(1, 100):
        job.at(when, job.fail, "n1")
    assert agreed(job.run(until=100))["attempt"] == 3
    assert [plans[0]["delay"] for plans in job.plans.values()] == [0, 0, 2, 4]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stop_or_a_timeout_never_restarts(seed):
    stopped = Simulation(seed, 3, 1, restarts=3)
    stopped.at(5, stopped.stop, stopped.names[seed % 4])
    late = Simulation(seed, 3, 1, restarts=3, timeout=5)
    assert [(agreed(job.run(until=60))["exit_code"], len(job.plans)) for job in (stopped, late)] == [(130, 1), (124, 1)]


@pytest.mark.parametrize(("talking", "exit_code"), [([], 124), (["n0"], 0), (["n2"], 0)])
def test_a_stall_is_the_silence_of_every_node(talking, exit_code):
    job = Simulation(0, 3, stall_timeout=10, work=60)
    job.silent = set(job.names) - set(talking)
    assert agreed(job.run(until=100))["exit_code"] == exit_code


@pytest.mark.parametrize("talking", ["n0", "n2"])
@pytest.mark.parametrize(("finishes", "exit_code"), [(55, 0), (30, 124)])
def test_the_silence_is_counted_from_when_the_only_talker_finished(talking, finishes, exit_code):
    job = Simulation(0, 3, stall_timeout=10, work=60)
    job.silent = set(job.names) - {talking}
    job.at(finishes, job.finish, talking)
    job.at(finishes, job.silent.add, talking)
    assert agreed(job.run(until=100))["exit_code"] == exit_code


def test_keep_going_lets_the_others_finish():
    job = Simulation(0, 4, keep_going=True, work=60)
    job.at(5, job.fail, "n1")
    job.at(9, job.crash, "n0")
    states = [state for state, _ in agreed(job.run(until=100), job.names[1:])["nodes"].values()]
    assert states == ["lost", "failed", "succeeded", "succeeded"]


def test_a_failing_torchrun_stops_the_others_at_once_and_is_left_to_say_why():
    job = Simulation(0, 3, loss=0, latency=0)
    job.at(5, lambda: job.live["n1"].part.failing(job.clock("n1")))
    job.at(20, job.fail, "n1")
    assert blamed(agreed(job.run(until=60))) == ("n1", "exit")
    assert max(run.end for run in job.runs if run.node != "n1") < 7 + GRACE
