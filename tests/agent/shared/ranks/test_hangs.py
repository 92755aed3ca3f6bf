"""Hangs and mismatches, from reports and recorder dumps to the finding and the verdict."""

import json
import pickle

import pytest

from spin_agent.jobs.run.ranks.recorder import History
from spin_agent.jobs.run.ranks.tracker import Tracker
from spin_agent.shared import verdict
from spin_agent.shared.jobs import fault, outcome
from spin_agent.shared.ranks.findings import judge
from spin_agent.shared.ranks.wording import fold
from spin_agent.worker.reporter import _as_ranges
from tests.agent.shared.ranks.simulated import PROJECT, TORCH, Job, at, calling

MESH = {"shard-0": range(2), "shard-1": range(2, 4), "copy-0": range(0, 4, 2), "copy-1": range(1, 4, 2)}
RULES = {"keep_going": False, "stall_timeout": 5, "hang_timeout": 5, "members": ["node0", "node1"]}


def hung(culprit, job=None, stack=None):
    job = job or Job().train()
    for rank in job.ranks:
        if rank.number == culprit:
            rank.stack = stack or at("data.py", 88, "load_batch")
        else:
            rank.enter("all_reduce", elements=500)
            rank.stack = calling("all_reduce", 60) if job.backend == "gloo" else at("train.py", 61)
    return job


def blamed(judgement):
    return judgement.finding and judgement.finding[:2]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_hang_names_the_rank_the_collective_and_the_line(backend):
    assert hung(5, Job(16, backend).train()).judge(after=94).finding == (
        "hang",
        [5],
        "rank 5 (node2) has not entered all_reduce #61, which the other 15 have waited in for 94 s; "
        "it is in data.py:88, load_batch",
    )


@pytest.mark.parametrize(
    ("culprit", "steps", "function", "threshold"),
    [(2, 20, "load", 10), (0, 20, "load", 20), (2, 0, "load", 30), (2, 20, "evaluate", 60)],
)
def test_a_wait_is_only_noted_until_it_has_lasted(culprit, steps, function, threshold):
    job = hung(culprit, Job().train(steps), at("data.py", 88, function))
    early = job.judge(after=threshold - 2)
    assert early.finding is None
    assert early.notes[0].startswith(f"not yet a hang: rank {culprit} ")
    assert blamed(job.judge(after=2)) == ("hang", [culprit])


def test_a_rank_is_still_starting_though_other_groups_have_got_through_some_layers():
    job = Job(groups=MESH)
    for _ in range(4):
        job.compute(0.01)
        job.collective("all_gather", "shard-0")
    job.ranks[0].enter("all_reduce", "copy-0")
    job.ranks[1].enter("all_reduce", "copy-1")
    job.ranks[2].enter("all_gather", "shard-1")
    assert job.judge(after=25).finding is None
    assert blamed(job.judge(after=10)) == ("hang", [3])


def test_a_rank_that_runs_its_model_does_not_hang_but_one_that_polls_does():
    job = hung(0)

    def evaluate(tick):
        job.ranks[0].stack = [(f"{TORCH}/nn/modules/linear.py", 100 + tick % 2, "forward"), *at("train.py", 9)]

    job.stand_still(200, evaluate)
    assert judge(job.evidence(), {}).finding is None

    job = hung(0)
    job.stand_still(30, lambda tick: setattr(job.ranks[0], "stack", at("train.py", 9 + tick % 3)))
    assert blamed(judge(job.evidence(), {})) == ("hang", [0])


def test_pauses_that_the_job_often_makes_are_no_hang():
    job = Job()
    for _ in range(3):
        job.train(5).stand_still(40)
    assert hung(2, job).judge(after=50).finding is None
    assert blamed(job.judge(after=20)) == ("hang", [2])


def test_a_rank_that_holds_the_gil_is_blamed_unless_it_waits_with_the_others():
    job = hung(1, Job(backend="nccl").train())
    job.ranks[1].is_silent = job.ranks[3].is_silent = True
    job.ranks[3].entries.pop()  # it went silent before it could report this one
    finding = job.judge(after=15).finding
    assert finding.ranks == [1]
    assert finding.message.endswith("data.py:88, load_batch, and holds the GIL")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ranks_that_wait_for_a_victim_lead_to_the_culprit(backend):
    job = Job(backend=backend, groups=MESH).train()
    job.ranks[2].enter("all_gather", "shard-1")
    job.ranks[0].enter("all_reduce", "copy-0")
    job.ranks[1].enter("all_reduce", "copy-1")
    if backend == "nccl":  # its Python runs ahead of its GPU
        job.ranks[2].enter("all_reduce", "copy-0")
    assert blamed(job.judge(after=15)) == ("hang", [3])


def test_a_rank_outside_the_group_is_not_blamed():
    job = Job(groups=MESH).train()
    job.ranks[2].enter("all_reduce", "shard-1")
    assert blamed(job.judge(after=15)) == ("hang", [3])


@pytest.mark.parametrize(("backend", "barrier"), [("gloo", "barrier"), ("nccl", "all_reduce_barrier")])
@pytest.mark.parametrize("size", [2, 4])
def test_a_mismatch_is_found_at_once(backend, barrier, size):
    job = hung(1, Job(size, backend).train(), calling("barrier", 120))
    job.ranks[1].enter(barrier, elements=1)
    message = "rank 1 called barrier at train.py:120 where the others call all_reduce"
    assert job.judge(after=1).finding == ("mismatch", [1], message)


def test_tensors_of_different_sizes_are_a_mismatch():
    job = hung(3, Job(backend="nccl").train(), at("train.py", 61))
    job.ranks[3].enter("all_reduce", elements=7)
    assert job.judge(after=1).finding.message == (
        "rank 3 called all_reduce on 7 elements where the others give it 500, and then came to train.py:61"
    )


def test_a_call_on_another_group_is_a_mismatch():
    job = Job(groups=MESH).train()
    job.ranks[3].enter("barrier")
    job.ranks[2].enter("all_gather", "shard-1")
    job.ranks[0].enter("all_reduce", "copy-0")
    job.ranks[1].enter("all_reduce", "copy-1")
    assert blamed(job.judge(after=15)) == ("mismatch", [3])


def test_if_all_have_entered_only_a_gpu_that_has_not_begun_is_blamed():
    job = hung(None, Job(backend="nccl").train())
    assert job.judge(after=30).finding is None
    assert blamed(job.judge(after=40)) == ("hang", [])

    job = Job(backend="nccl").train()
    for rank in job.ranks:
        rank.enter("all_reduce", state="scheduled" if rank.number == 2 else "started")
    assert blamed(job.judge(after=70)) == ("hang", [2])


def test_the_parts_of_a_finished_batch_of_sends_are_not_waited_for():
    job = Job(backend="nccl").train(1)
    for rank in job.ranks:
        rank.enter("send 0->1", is_p2p=True)
    assert job.train().judge(after=100).finding is None


def test_a_pipeline_stage_that_never_sends_is_blamed():
    job = Job().train()
    for rank in job.ranks:
        rank.stack = at("stage.py", 7) if rank.number == 1 else calling("recv", 30)
    assert blamed(job.judge(after=15)) == ("hang", [1])


def test_nccls_ranks_that_wait_to_connect_blame_those_that_have_no_group_yet():
    job = Job(backend="nccl")
    for rank in job.ranks[:2]:
        rank.counts["0"] = 1
        rank.stack = [(f"{TORCH}/distributed/utils.py", 1, "_verify_param_shape_across_processes"), *at("train.py", 30)]
    for rank in job.ranks[2:]:
        rank.worker.has_group, rank.is_silent, rank.stack = False, True, at("data.py", 8)
        rank.tracker, rank.report = Tracker(rank.worker, rank.node, PROJECT, 0.0), lambda *_, **__: None
    judgement = job.judge(after=40)
    assert (blamed(judgement), judgement.notes) == (("hang", [2, 3]), [])
    assert [rank.tracker.time_without_progress(job.now) for rank in job.ranks] == [40, 40, None, None]


def test_a_rank_that_replays_a_cuda_graph_moves():
    job = Job(backend="nccl").train()
    replaying = [(f"{TORCH}/cuda/graphs.py", 1, "replay"), *at("train.py", 30)]
    job.stand_still(100, lambda tick: setattr(job.ranks[0], "stack", at("train.py", 31) if tick % 10 else replaying))
    assert [rank.tracker.time_without_progress(job.now) for rank in job.ranks[:2]] == [0, 100]


def test_a_rank_at_a_breakpoint_is_no_hang():
    judgement = hung(2).judge(after=100, paused=[2])
    assert judgement.finding is None
    assert judgement.notes[0] == "rank 2 is paused at a breakpoint, data.py:88, load_batch"


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_without_the_recorder_stacks_decide(backend):
    judgement = hung(2, Job(backend=backend, has_recorder=False).train()).judge(after=15)
    assert blamed(judgement) == ("hang", [2])
    assert "falls back to stacks" in judgement.notes[0]


def test_a_recorder_with_another_format_counts_as_missing():
    job = hung(2)
    for rank in job.ranks:
        rank.entries[1]["process_group"] = None
    judgement = job.judge(after=15)
    assert blamed(judgement) == ("hang", [2])
    assert "falls back to stacks" in judgement.notes[0]


def test_a_dump_can_only_hold_plain_data():
    with pytest.raises(pickle.UnpicklingError):
        History([pickle.dumps({"entries": [print]})], 0, {})


def timed_out(job):
    """The waiting ranks' collective fails, they clean up for a second, and they exit."""
    job.stand_still(8)
    victims = [rank for rank in job.ranks if not rank.entries[-1]["retired"]]
    for rank in victims:
        rank.entries[-1]["retired"], rank.stack = True, at("train.py", 99, "clean_up")
    job.stand_still(1)
    for rank in victims:
        rank.worker.gone_at = job.now
    return job.evidence(has_failed=True)


def decide(evidence, halted_by=None, **details):
    victim = None if halted_by else {**fault("exit", "exception", "it gave up"), "collateral": True, **details}
    results = [outcome(1, halted_by, victim), outcome(1, halted_by or "failure")]
    results[0]["ranks"], results[1]["ranks"] = json.loads(json.dumps([evidence[:2], evidence[2:]]))
    items = [verdict.Evidence(f"node{number}", number, result) for number, result in enumerate(results)]
    return verdict.judge(RULES, items, 0, 2, "node0")


def test_the_verdict_blames_the_rank_that_the_dead_had_waited_for():
    reached = decide(timed_out(hung(3)), timed_out=True)
    cause = reached["cause"]
    assert (cause["node"], cause["worker"], cause["kind"]) == ("node1", 3, "hang")
    assert (cause["file"], cause["line"]) == ("data.py", 88)
    assert "all_reduce #61, which the other 3 have waited in for 8.0 s" in cause["message"]
    assert reached["nodes"] == {"node0": ("stopped", 1), "node1": ("failed", 1)}


def test_a_broken_connection_is_not_blamed_on_a_rank_that_was_late():
    assert decide(timed_out(hung(3)))["cause"]["node"] == "node0"


@pytest.mark.parametrize("reason", ["stall", "hang"])
def test_spins_own_timeouts_blame_by_the_evidence(reason):
    job = hung(3)
    job.stand_still(5)
    reached = decide(job.evidence(), reason)
    assert (reached["exit_code"], reached["cause"]["kind"], reached["cause"]["worker"]) == (124, reason, 3)


def test_stored_evidence_does_not_grow_with_the_job():
    small, large = (len(json.dumps(timed_out(hung(1, Job(size).train(3)))[0])) for size in (4, 32))
    assert large - small < 20
    assert large < 1200


@pytest.mark.parametrize("ranks", [[3], [0, 1, 2, 3], [1, 9, 17], [0, 1, 2, 8, 16, 17]])
def test_a_groups_ranks_survive_as_ranges(ranks):
    assert [rank for run in _as_ranges(ranks) for rank in range(*run)] == ranks


def test_many_ranks_are_folded():
    assert fold([8, 0, 1, 2, 3]) == "0-3,8"
    assert fold(range(0, 20, 2), most=2) == "0,2 and 8 more"
