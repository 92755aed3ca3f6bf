"""Outages, reboots and spares, one case at a time, in the simulation."""

import pytest

from spin_agent.jobs.supervise import restarts
from spin_agent.shared import verdict
from tests.agent.jobs.supervise.simulation import CONTROLLER, GRACE, LOST_AFTER, REJOIN_WITHIN, Simulation

SILENCE_LIMIT = 100.0


def job_of(ranks, spares=0, **options):
    defaults = {"loss": 0, "latency": 0.1, "work": 60, "restarts": 3, "silence_limit": SILENCE_LIMIT}
    return Simulation(0, ranks, spares, **defaults | options)


def result(job, until=600):
    """The state and the attempt that the job ends with."""
    found = verdict.best(job.run(until).check_safety().verdicts())
    return found["state"], found["attempt"]


def ranks_of(job, attempt):
    return job.plans[attempt][0]["ranks"]


def start_of(job, attempt):
    return min(run.start for run in job.runs if run.plan["attempt"] == attempt)


def waits(job, name):
    """What a member waits for, and until when by the simulation's clock."""
    wait = job.live[name].waiting_for
    return wait and (wait["what"], wait["nodes"], wait["until"] and wait["until"] - job.clock(name) + job.now)


def about(moment):
    return pytest.approx(moment, abs=3)


def why_not(job):
    return verdict.best(job.verdicts())["not_restarted"]


# Silence.


@pytest.mark.parametrize(("ranks", "cut"), [(2, "n0"), (2, "n1"), (3, "n0"), (3, "n2"), (3, "all")])
@pytest.mark.parametrize("restarts", [0, 3])
def test_an_outage_is_ridden_out(ranks, cut, restarts):
    job = job_of(ranks, restarts=restarts)
    for name in job.names if cut == "all" else [cut]:
        job.at(5, job.split, [name], 40)
    assert result(job) == ("succeeded", 0)


def test_all_say_whom_they_wait_for_and_give_up_at_the_limit():
    job = job_of(3, restarts=0, work=1000)
    job.at(5, job.crash, "n2")
    job.run(30)
    assert [waits(job, "n0"), waits(job, "n1")] == [("nodes", ["n2"], about(5 + SILENCE_LIMIT))] * 2
    assert result(job) == ("failed", 0)
    assert min(run.end for run in job.runs if run.node != "n2") >= SILENCE_LIMIT
    assert job.verdicts()[0]["cause"]["message"] == "it did not answer n0 for 100 s"


@pytest.mark.parametrize("victim", ["n0", "n1"])
@pytest.mark.parametrize("fault", [("reboot", 3), ("crash", True)])
def test_a_known_failure_is_not_waited_for(victim, fault):
    job = job_of(2, restarts=0)
    job.at(5, getattr(job, fault[0]), victim, fault[1])
    assert result(job, until=25) == ("failed", 0)
    assert max(run.end for run in job.runs) < 10 + GRACE
    assert verdict.best(job.verdicts())["cause"]["node"] == victim


@pytest.mark.parametrize("cut", ["n0", "n2"])
def test_a_node_that_was_cut_off_for_too_long_is_blamed_though_it_is_back(cut):
    job = job_of(3, work=200)
    job.at(5, job.split, [cut], SILENCE_LIMIT + 20)
    assert result(job) == ("succeeded", 1)
    assert (job.plans[1][0]["after"]["node"], job.plans[1][0]["after"]["kind"]) == (cut, "node-lost")


# Waiting for nodes.


@pytest.mark.parametrize("wiped", [False, True])
@pytest.mark.parametrize(("ranks", "victim"), [(1, "n0"), (2, "n0"), (2, "n1"), (3, "n0")])
def test_a_job_restarts_when_its_node_is_back(ranks, victim, wiped):
    job = job_of(ranks)
    job.at(5, job.reboot, victim, 50, wiped, True)
    assert result(job) == ("succeeded", 1)
    assert start_of(job, 1) < 55 + GRACE


def test_a_job_restarts_after_a_power_cut_that_outlasts_every_limit():
    job = job_of(3, 1)
    for number, name in enumerate(job.names):
        job.at(5, job.reboot, name, 1000 + 3 * number)
    assert (result(job, until=2000), ranks_of(job, 1)) == (("succeeded", 1), job.ranks)


def test_the_wait_has_a_deadline_and_the_verdict_says_so():
    job = job_of(2)
    job.at(5, job.crash, "n0", True)
    assert waits(job.run(40), "n1") == ("nodes", ["n0"], pytest.approx(5 + REJOIN_WITHIN, abs=GRACE + 2))
    assert result(job) == ("failed", 0)
    assert why_not(job) == "n0 did not return within 60 s (rejoin_within)"


def test_a_job_that_waits_can_be_stopped_and_can_time_out():
    stopped, late = job_of(2), job_of(2, timeout=40)
    for job in (stopped, late):
        job.at(5, job.crash, "n1", True)
    stopped.at(40, stopped.stop, "n0")
    assert (result(stopped, 42), result(late, 42)) == (("stopped", 0), ("failed", 0))
    assert why_not(late) == "its timeout has run out"


def test_a_timeout_counts_the_time_before_a_reboot():
    job = job_of(1, timeout=50)
    job.at(5, job.reboot, "n0", 20)
    assert result(job, until=52 + GRACE) == ("failed", 1)


def test_a_node_without_its_secrets_is_waited_for():
    job = job_of(2)
    job.at(5, job.reboot, "n1", 5)
    job.at(10.01, lambda: setattr(job.live["n1"], "lacks", "secrets"))
    job.at(10, job.block, ["n1"], ["n0"], 1)
    job.run(30)
    assert waits(job, "n0")[:2] == waits(job, "n1")[:2] == ("secrets", ["n1"])
    job.live["n1"].lacks = None
    assert result(job) == ("succeeded", 1)


def test_a_rank_that_cannot_get_ready_gives_way_to_a_spare():
    job = job_of(2, 1)
    job.at(5, job.reboot, "n0", 5)
    job.at(10, job.block, ["n0"], job.names, 1)
    job.at(10.01, lambda: setattr(job.live["n0"], "lacks", "nodes"))
    assert (result(job), ranks_of(job, 1)) == (("succeeded", 1), ["n2", "n1"])


def test_a_member_that_lost_its_disk_does_not_vote_twice():
    """n0 and the spare replace n1. The spare then forgets that, and meets only n1, which would replace n0."""
    job = job_of(2, 1, rejoin_within=1000)
    job.at(5, job.split, ["n1"], 60)
    job.at(50, job.split, ["n0"], 200)
    job.at(50, job.reboot, "n2", 5, True)
    assert len(job.run(240).check_safety().plans) == 2
    assert job.live["n1"].plan["attempt"] == 0
    assert result(job)[0] == "succeeded"


# Spares.


@pytest.mark.parametrize("victim", ["n0", "n1"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_takeover_begins_within_35_seconds(ranks, victim):
    job = job_of(ranks, 1, grace=2.0)
    job.at(5, job.split, [victim])
    assert waits(job.run(25), job.spares[0])[:2] in [("takeover", [victim]), ("nodes", [victim])]
    assert result(job) == ("succeeded", 1)
    assert start_of(job, 1) < 5 + 32


@pytest.mark.parametrize(("ranks", "spares"), [(1, 1), (1, 2), (2, 1), (2, 3), (3, 4)])
def test_absent_spares_neither_stop_a_job_nor_keep_it_from_restarting_nor_make_it_impatient(ranks, spares):
    job = job_of(ranks, spares, work=100)
    job.at(5, job.split, job.spares)
    job.at(40, job.split, ["n0"], 30)
    job.at(80, job.fail, "n0")
    assert result(job) == ("succeeded", 1)
    assert 80 < start_of(job, 1) < 83 + GRACE


@pytest.mark.parametrize("away", [["n2"], ["n3"], ["n2", "n3"]])
@pytest.mark.parametrize("victim", ["n0", "n1"])
def test_one_spare_takes_over_while_the_others_are_absent(away, victim):
    job = job_of(2, 3)
    job.at(5, job.split, away)
    job.at(30, job.crash, victim)
    assert result(job) == ("succeeded", 1)
    assert start_of(job, 1) < 30 + 32 + GRACE


@pytest.mark.parametrize("wiped", [False, True])
def test_a_spare_that_returns_counts_again(wiped):
    job = job_of(2, 1, work=100)
    job.at(0, job.reboot, "n2", 40, wiped)
    job.at(60, job.crash, "n0")
    assert (result(job), ranks_of(job, 1)) == (("succeeded", 1), ["n2", "n1"])
    assert start_of(job, 1) < 60 + 32 + GRACE


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_spare_that_returns_during_the_wait_is_used(ranks):
    job = job_of(ranks, 1, work=300, rejoin_within=500)
    job.at(5, job.split, job.spares, 150)
    job.at(30, job.split, ["n1"])
    assert result(job, until=900) == ("succeeded", 1)


def test_a_replaced_node_becomes_a_spare_and_only_ever_takes_its_own_rank():
    job = job_of(2, 1, work=100)
    job.at(5, job.reboot, "n1", 60)
    job.at(90, job.crash, "n0")
    assert (result(job), ranks_of(job, 1), ranks_of(job, 2)) == (("succeeded", 2), ["n0", "n2"], ["n2", "n1"])


@pytest.mark.parametrize(
    ("ranks", "vacant", "spares", "filled"),
    [
        ("abc", "b", "xy", "axc"),
        ("axc", "x", "yb", "abc"),
        ("axc", "a", "b", "xbc"),
        ("xyc", "yc", "ab", "abx"),
        ("abc", "ab", "x", None),
    ],
)
def test_vacancies_are_filled(ranks, vacant, spares, filled):
    assert restarts.fill(ranks, vacant, list(spares), first="abc") == (filled and list(filled))


@pytest.mark.parametrize("spares", [1, 2])
def test_a_sole_rank_is_replaced_on_the_controllers_word_only(spares):
    job = job_of(1, spares)
    job.at(5, job.crash, "n0")
    assert len(job.run(300).plans) == 1
    job.attach()
    assert (result(job), ranks_of(job, 1)) == (("succeeded", 1), ["n1"])


@pytest.mark.parametrize("when", [5, 6, 7, 8, 9])
def test_a_sole_rank_that_loses_the_controller_too_ends_before_it_is_replaced(when):
    job = job_of(1, 1, grace=2.0)
    job.attach()
    job.at(when, job.split, ["n0"], 200)
    assert (result(job), ranks_of(job, 1)) == (("succeeded", 1), ["n1"])
    assert start_of(job, 1) < when + 32


@pytest.mark.parametrize("how", ["stays", "leaves", "was lost long before", "is lost long after"])
def test_a_sole_rank_outlives_its_spare_whatever_the_controller_does(how):
    job = job_of(1, 1, work=120)
    job.attach()
    job.at(40, job.split, ["n1"])
    if how == "leaves":
        job.at(40, job.detach)
    elif how != "stays":
        job.at(10 if "before" in how else 70, job.split, [CONTROLLER])
    assert result(job) == ("succeeded", 0)


def test_a_sole_rank_that_was_replaced_while_it_ran_gives_way():
    job = job_of(1, 1, work=200)
    job.at(5, job.split, ["n0"], 100)
    job.at(30, job.fail, "n0")
    job.at(40, job.attach)
    job.run(115 + GRACE)
    assert [run.node for run in job.runs if run.end > job.now] == ["n1"]
    assert job.live["n0"].plan == job.live["n1"].plan


def test_a_sole_rank_that_returns_does_not_repeat_a_job_that_its_spare_has_finished():
    job = job_of(1, 1)
    job.attach()
    job.at(5, job.reboot, "n0", 300)
    job.at(200, job.detach)
    assert waits(job.run(1000), "n0") == ("nodes", ["n1"], None)
    job.attach()
    assert (result(job, 1100), job.live, [run.node for run in job.runs]) == (("succeeded", 1), {}, ["n0", "n1"])


@pytest.mark.parametrize(("spare_lost_at", "controller_at"), [(5, None), (30, 100)])
def test_a_sole_rank_that_returns_goes_on_without_a_spare_that_is_known_to_be_away(spare_lost_at, controller_at):
    job = job_of(1, 1)
    job.at(spare_lost_at, job.crash, "n1")
    job.at(30, job.reboot, "n0", 10)
    if controller_at:
        job.at(controller_at, job.attach)
    assert result(job) == ("succeeded", 1)


@pytest.mark.parametrize("on_end", [None, "true"])
def test_a_sole_rank_that_fails_for_good_behind_a_split_does_not_end_its_replacement(on_end):
    job = job_of(1, 1, work=200, on_end=on_end)
    job.at(5, job.split, ["n0"], 120)
    job.at(10, job.attach)
    for when in range(20, 110, 2):
        job.at(when, job.fail, "n0", 0, False, "no data")
    job.run(400)
    assert [one["state"] for one in job.verdicts(["n0", "n1"])] == ["failed", "succeeded"]


def test_a_sole_rank_that_restarted_behind_a_split_ends_when_its_replacement_has_succeeded():
    job = job_of(1, 1, work=100)
    job.at(5, job.split, ["n0"], 170)
    job.at(10, job.attach)
    for when in (20, 90, 160):
        job.at(when, job.fail, "n0")
    assert not job.run(185 + GRACE).live and job.runs[-1].plan["attempt"] == 3


def test_a_spare_that_has_long_been_away_does_not_keep_a_job_from_giving_up():
    job = job_of(2, 1, work=1000, on_end="true")
    job.at(5, job.crash, "n2")
    job.at(50, job.crash, "n1")
    assert (result(job), job.on_ends) == (("failed", 0), ["n0"])


# Restart policy.


def test_the_back_off_is_shown_and_starts_afresh_after_a_long_attempt():
    job = job_of(1, work=1000, restarts=9)
    for when in (5, 15, 25, 100):
        job.at(when, job.fail, "n0")
    assert waits(job.run(27), "n0") == ("back-off", [], about(29))
    assert waits(job.run(35), "n0") is None
    job.run(110)
    assert [plans[0]["delay"] for plans in job.plans.values()] == [0, 0, 2, 4, 0]


@pytest.mark.parametrize(
    ("messages", "interval", "attempt"),
    [("aaaaa", 15, 2), ("abaaa", 20, 4), ("aabaa", 20, 5), ("aaaaa", 80, 5)],
)
def test_three_attempts_that_die_at_once_of_one_error_end_the_job(messages, interval, attempt):
    job = job_of(2, work=90, restarts=9)
    for number, message in enumerate(messages, 1):
        job.at(number * interval, job.fail, job.names[number % 2], 0, False, f"{message} at 0x{number}f")
    assert result(job) == ("succeeded" if attempt == 5 else "failed", attempt)
    assert why_not(job) == (None if attempt == 5 else "3 attempts in a row died of this error within 60 s")


def test_every_member_learns_that_the_restarts_were_used_up():
    job = job_of(2, restarts=1)
    for when in (5, 20):
        job.at(when, job.fail, "n1")
    assert [found["not_restarted"] for found in job.run(60).verdicts()] == ["its one restart is used up"] * 2


# on_end.


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(("ranks", "cut"), [(2, "n0"), (2, "n1"), (3, "n0"), (3, "n1")])
def test_on_end_runs_once_when_a_node_is_cut_off_and_returns(ranks, cut, attached):
    job = job_of(ranks, restarts=0, on_end="true", silence_limit=LOST_AFTER)
    if attached:
        job.attach()
    job.at(7, job.split, [cut], 50)
    assert (result(job), len(job.on_ends), job.live) == (("failed", 0), 1, {})


@pytest.mark.parametrize(("ranks", "survivor"), [(2, "n0"), (2, "n1"), (3, "n2")])
def test_on_end_runs_on_the_last_survivor(ranks, survivor):
    job = job_of(ranks, on_end="true")
    for name in set(job.names) - {survivor}:
        job.at(5, job.crash, name)
    assert (result(job), job.on_ends) == (("failed", 0), [survivor])


def test_on_end_runs_once_after_every_node_has_rebooted():
    job = job_of(3, restarts=0, on_end="true")
    for name, downtime in zip(job.names, (50, 30, 10), strict=True):
        job.at(5, job.reboot, name, downtime)
    assert (result(job), len(job.on_ends)) == (("failed", 0), 1)


@pytest.mark.parametrize("cut", ["n1", "n2"])
def test_a_member_that_is_cut_off_for_long_does_not_announce_the_end_of_a_job_that_goes_on(cut):
    job = job_of(2, 1, work=500, on_end="true")
    job.at(5, job.split, [cut], 400)
    assert job.run(450).on_ends == []
    assert (result(job)[0], job.on_ends, job.live) == ("succeeded", ["n0"], {})


# Hangs and pauses.


def stand_still(job, names):
    for name in job.live.keys() & names:
        job.live[name].part.last_progress = job.clock(name)


@pytest.mark.parametrize(
    ("still", "moving", "halted_by"),
    [(["n0", "n1"], [], "hang"), (["n1"], ["n0"], None), (["n1"], [], "hang"), ([], [], None)],
)
def test_a_hang_is_the_standstill_of_every_rank_that_has_a_group(still, moving, halted_by):
    job = job_of(2, restarts=0, hang_timeout=10)
    job.at(5, stand_still, job, still)
    for second in range(5, 100):
        job.at(second, stand_still, job, moving)
    assert [run.exit[1]["halted_by"] for run in job.run(100).runs] == [halted_by] * 2


@pytest.mark.parametrize("paused", ["n0", "n1"])
@pytest.mark.parametrize("timeout", ["stall_timeout", "hang_timeout"])
def test_timeouts_wait_for_a_debugger_and_then_count_afresh(timeout, paused):
    job = job_of(2, restarts=0, work=100, **{timeout: 10})
    job.silent = set(job.names)
    job.at(1, stand_still, job, job.names)
    job.at(5, setattr, job.live[paused], "paused", True)
    job.at(50, setattr, job.live[paused], "paused", False)
    job.run(100)
    assert 58 < min(run.end for run in job.runs) < 63 + GRACE


def test_an_outage_is_no_stall():
    job = job_of(2, restarts=0, stall_timeout=20)
    job.at(5, job.split, ["n1"], 40)
    job.at(5, job.silent.update, job.names)
    job.at(55, job.silent.clear)
    assert result(job) == ("succeeded", 0)


# Scale.


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["power cut", "all cut off", "half cut off"])
def test_messages_grow_with_the_nodes_and_not_with_their_square(fault):
    def messages(ranks):
        job = job_of(ranks, work=30, silence_limit=LOST_AFTER)
        if fault == "power cut":
            for name in job.names:
                job.at(2, job.reboot, name, 5)
        else:
            job.at(2, *((job.block, job.names, job.names) if "all" in fault else (job.split, job.names[::2])), 25)
        assert result(job) == ("succeeded", 1)
        return job.messages

    assert messages(96) < 5 * messages(24)
