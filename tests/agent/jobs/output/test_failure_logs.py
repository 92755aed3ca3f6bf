"""The cause that is read from a log, when the workers have not reported."""

import pytest

from spin_agent.jobs.output.diagnosis import diagnose, is_ending_workers
from spin_agent.jobs.run.failures import last_words
from spin_agent.shared import verdict
from spin_agent.shared.jobs import fault, outcome
from tests.agent.jobs.output.failure_logs import CASES, PROJECT, TIMEOUT, frames, logged, marked, under_torchrun

GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4100\n"


@pytest.mark.parametrize("role", [None, "default", "rank"])
@pytest.mark.parametrize("name", CASES)
def test_a_reported_failure_is_explained(name, role):
    case = CASES[name]
    found = diagnose(under_torchrun(case.output, case.code, role), 1, False, PROJECT)
    assert (found["worker"], found["worker_exit_code"]) == (5, case.code)
    assert case.says in found["message"] and case.advice in found.get("next_step", "")
    assert (found["collateral"], found.get("timed_out", False)) == (case.whose != "own", case.whose == "waited")
    assert (found.get("file"), found.get("line")) == (case.place or (None, None))
    assert (found["detail"] == "cuda-oom") == name.startswith("oom")
    assert not any(noise in "\n".join([found["message"], *found["lines"]]) for noise in ("frame #", "ChildFailed"))
    assert "asynchronously" not in found["message"]


@pytest.mark.parametrize("name", CASES)
def test_it_is_explained_without_torchrun_too(name):
    case = CASES[name]
    assert case.says in diagnose(case.output, 1 if case.code == 1 else 134, False)["message"]


@pytest.mark.parametrize(
    ("exception", "library", "collateral"),
    [
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "../botocore/response.py", False),
        ("BrokenPipeError: [Errno 32] Broken pipe", "distributed/checkpoint/filesystem.py", False),
        ("RuntimeError: shard 17 could not be fetched: Connection reset by peer", "../fsspec/core.py", False),
        ("TimeoutError: Timed out waiting for the bucket", "../fsspec/core.py", False),
        ("RuntimeError: Connection reset by peer", "distributed/rendezvous.py", True),
        ("torch.distributed.DistNetworkError: Connection reset by peer", "distributed/rendezvous.py", True),
        ("RuntimeError: failed to recv, got 0 bytes", "distributed/rendezvous.py", True),
        ("RuntimeError: Application timeout caused pair closure", "nn/parallel/distributed.py", True),
        ("RuntimeError: wait timeout after 600000ms, keys: /0", "distributed/rendezvous.py", True),
    ],
)
def test_only_torchs_own_lost_connection_is_collateral(exception, library, collateral):
    assert diagnose(f"{frames(library)}{exception}\n", 1, False)["collateral"] is collateral


def test_a_victim_whose_handler_fails_is_still_a_victim():
    handling = "During handling of the above exception, another exception occurred:\n"
    assert diagnose(f"{frames('a.py')}{GLOO}{handling}{frames('b.py')}KeyError: 'step'\n", 1, False)["collateral"]


def test_unmarked_tracebacks_name_no_rank_rather_than_the_wrong_one():
    output = under_torchrun(f"{frames('a.py')}ValueError: bad\n{frames('b.py')}{GLOO}", 1)
    found = diagnose(output.replace("exitcode  : -15", "exitcode  : 1", 1), 1, False)
    assert (found["message"], found["worker"]) == ("ValueError: bad", None)


def test_the_rank_that_aborted_by_itself_is_named_before_those_that_lost_it():
    victim = marked(frames("a.py") + GLOO)
    culprit = CASES["illegal-access-abort"].output.replace("ank5", "ank6").replace("Rank 5", "Rank 6")
    output = under_torchrun(victim + culprit, 1).replace("2)\n  exitcode  : -15", "2)\n  exitcode  : -6")
    found = diagnose(output, 1, False)
    assert (found["worker"], found["worker_exit_code"], found["collateral"]) == (6, -6, False)


def test_a_segfault_shows_the_stack_of_the_thread_that_crashed():
    output = f"""Fatal Python error: Segmentation fault

Current thread 0x00007f01 (most recent call first):
  File "/opt/venv/lib/python3.11/site-packages/decord/reader.py", line 3 in decode
  File "{PROJECT}/data.py", line 88 in load

Thread 0x00007f02 (most recent call first):
  File "{PROJECT}/train.py", line 40 in <module>
"""
    found = diagnose(under_torchrun(output, -11), 1, False, PROJECT)
    assert (found["message"], found["file"], found["line"], len(found["lines"])) == (
        "killed by SIGSEGV",
        "data.py",
        88,
        3,
    )


def test_a_rank_that_has_timed_out_is_a_victim_before_it_aborts():
    assert diagnose(logged(TIMEOUT), None, False)["timed_out"]


def test_the_rank_that_torchrun_ended_without_a_timeout_is_unaffected():
    others = "".join(logged(TIMEOUT).replace("ank5", f"ank{rank}") for rank in (4, 7))
    assert diagnose(under_torchrun(others + CASES["timeout-garbled"].output, -6), 1, False)["unaffected"] == [6]


def test_the_log_of_torch_2_1_says_that_workers_are_being_ended():
    line = "[2024-03-18 17:38:50,208] torch.distributed.elastic.multiprocessing.api: [WARNING] Sending process 12 "
    assert is_ending_workers(f"{line}closing signal SIGTERM".encode())


@pytest.mark.parametrize(
    ("unaffected", "other", "blamed"),
    [([5], "waited", ("a", 5)), ([], "silent", ("b", None)), ([5], "silent", ("a", 4)), ([], "waited", ("a", 4))],
)
def test_after_a_timeout_the_only_one_that_did_not_wait_is_suspected(unaffected, other, blamed):
    waited = fault("exit", "exception", "Timed out") | {"collateral": True, "timed_out": True, "worker": 4}
    outcomes = {"waited": outcome(1, None, waited), "silent": outcome(143, "failure")}
    evidence = [
        verdict.Evidence("a", 1.0, outcome(1, None, waited | {"unaffected": unaffected})),
        verdict.Evidence("b", 2.0, outcomes[other]),
    ]
    cause = verdict.judge({"keep_going": False}, evidence, 0, 2, "a")["cause"]
    assert (cause["node"], cause["worker"]) == blamed


def test_a_rank_that_was_seen_waiting_is_not_suspected():
    waited = fault("exit", "exception", "Timed out") | {"collateral": True, "timed_out": True}
    halted = outcome(143, "failure") | {"ranks": [{"rank": 5, "waiting": {"op": "all_reduce"}}]}
    evidence = [verdict.Evidence("a", 1.0, outcome(1, None, waited)), verdict.Evidence("b", 2.0, halted)]
    assert verdict._only_one_not_waiting(evidence) is None


def test_only_the_commands_own_later_output_shows_that_it_survived_an_error():
    error, note = (0.0, b"ValueError: bad batch\n"), (60.0, b"spin: starting cold: no parent\n")
    assert last_words([error, note]) == [error, note]
    assert last_words([error, note, (61.0, b"step 2\n")]) == [note, (61.0, b"step 2\n")]
