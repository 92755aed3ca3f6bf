"""torchrun_output/ holds what torchrun 2.13 printed, with only its folders renamed."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spin_agent.jobs.output.diagnosis import diagnose, fails_with_a_worker, is_ending_workers
from tests.fuzz import diagnosis as harness

PLAIN = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    f()\nKeyError: 3\n'


def recorded(name):
    return Path(__file__).with_name("torchrun_output").joinpath(f"{name}.txt").read_text()


def summary(found):
    return found["kind"], found["detail"], found["worker"], found["worker_exit_code"], found["collateral"]


@pytest.mark.parametrize(
    ("name", "expected", "message"),
    [
        ("exception", ("exit", "exception", 1, 1, False), "ValueError: bad batch 17"),
        ("collateral", ("exit", "exception", 0, 1, True), "Connection closed by peer"),
        ("cuda-oom", ("oom", "cuda-oom", 0, 1, False), "CUDA out of memory"),
        ("killed-worker", ("signal", "signal", 1, -9, False), "killed by SIGKILL"),
        ("exit-7", ("exit", "exit", 1, 7, False), "exited with code 7"),
        ("terminated", ("signal", "signal", None, None, False), "killed by SIGTERM"),
    ],
)
def test_torchruns_output_gives_the_worker_and_its_own_fault(name, expected, message):
    found = diagnose(recorded(name), 1, oom_killed=False)
    assert summary(found) == expected
    assert message in found["message"]


def test_the_whole_chain_is_shown_and_not_torchruns_traceback():
    found = diagnose(recorded("exception"), 1, False, "/srv/project")
    assert (found["file"], found["line"]) == ("w.py", 12)
    assert found["lines"][4:] == [
        "KeyError: 'lr'",
        "The above exception was the direct cause of the following exception:",
        "Traceback (most recent call last):",
        '  File "/srv/project/w.py", line 12, in <module>',
        '    raise ValueError("bad batch 17") from error',
        "ValueError: bad batch 17",
    ]


@pytest.mark.parametrize(("name", "code"), [("killed-worker", -9), ("exit-7", 7)])
def test_a_sibling_that_torchrun_noticed_first_does_not_hide_the_cause(name, code):
    output = recorded(name).replace(f"(exitcode: {code}) local_rank: 1", "(exitcode: 1) local_rank: 0")
    found = diagnose(output.replace("exitcode  : -15", "exitcode  : 1"), 1, False)
    assert summary(found)[2:] == (1, code, False)


def test_only_a_sigkill_is_put_down_to_the_oom_killer():
    assert summary(diagnose(recorded("killed-worker"), 1, True)) == ("oom", "oom-kill", 1, -9, False)
    assert [diagnose("", code, True)["kind"] for code in (137, 139, 1)] == ["oom", "signal", "exit"]


def test_a_halted_node_shows_a_fault_only_if_it_had_printed_one():
    before_torchrun_noticed = recorded("exception").partition("E1225")[0]
    assert diagnose(before_torchrun_noticed, None, False)["message"] == "ValueError: bad batch 17"
    assert diagnose("step 1\nstep 2\n", None, False) is None


def test_a_traceback_that_the_program_survived_is_not_the_cause():
    assert diagnose(PLAIN, 0, False) is None
    found = diagnose(PLAIN + "step\n" * 50 + "giving up\n", 3, False)
    assert (found["message"], found["lines"][-1]) == ("exited with code 3", "giving up")


def test_colours_and_progress_bars_do_not_hide_an_exception():
    output = "10%\r20%\r" + PLAIN.replace("KeyError", "\x1b[1;35mKeyError\x1b[0m").replace("\n", "\r\n")
    assert diagnose(output, 1, False)["lines"] == PLAIN.splitlines()


def test_an_abort_by_nccls_watchdog_is_collateral():
    assert diagnose("[Rank 0] Watchdog caught collective operation timeout\n", 134, False)["collateral"]
    assert not diagnose("double free or corruption\n", 134, False)["collateral"]


def test_torchrun_is_seen_to_fail_before_it_exits():
    so_far = recorded("killed-worker").partition("E1225")[0]
    assert is_ending_workers(so_far.encode())
    assert not is_ending_workers(so_far.partition("W1225")[0].encode())


@pytest.mark.parametrize(
    ("argv", "env", "fails"),
    [
        (["torchrun", "a.py"], {}, True),
        (["python", "-m", "torch.distributed.run", "a.py"], {}, True),
        (["sh", "-c", "uv run torchrun --nnodes=2 a.py"], {}, True),
        (["torchrun", "--max-restarts=3", "a.py"], {}, False),
        (["torchrun", "a.py"], {"PET_MAX_RESTARTS": "3"}, False),
        (["torchrun", "--nnodes=1:4", "a.py"], {}, False),
        (["sh", "-c", "torchrun a.py || torchrun b.py"], {}, False),
        (["sh", "sweep.sh"], {}, False),
    ],
)
def test_a_command_that_may_outlive_its_workers_is_left_to_exit(argv, env, fails):
    assert fails_with_a_worker(argv, env) is fails


PIECES = [
    *(b"failed (exitcode: ", b") local_rank: ", b"failed (exitcode: 1) local_rank: 0", b"[rank", b"]: ", b"[rank1]: "),
    *(b"rank : 1 (local_rank: 0)\n exitcode : ", b"SignalException: Process 1 got signal: ", b"forcefully exiting"),
    *(b"Traceback (most recent call last):\n", b'  File "a.py"\n', b"KeyError: 3", b"Connection closed by peer"),
    *(b"[default0]:", b"  what():  ", b"[Rank 3] ", b"Fatal Python error: Aborted\n", b'  File "a.py", line 3\n'),
    *(b"\r", b"\n", b"\x1b[31m", b"\x1b[", b"\0", b"\xff", b"-", b"0", b"9", b"9" * 5000, "٣".encode()),
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=20))
def test_any_output_has_a_diagnosis(pieces):
    harness.check(b"".join(pieces))


@pytest.mark.parametrize("output", ["failed (exitcode: 1) local_rank: 0\r 50%\n", f"[rank{'9' * 5000}]: x\n"])
def test_what_only_resembles_torchruns_output_leaves_the_exit_code_as_the_cause(output):
    assert diagnose(output, 3, False)["message"] == "exited with code 3"


def test_torchrun_on_a_terminal_is_read_alike():
    output = recorded("killed-worker")
    assert diagnose(output.replace("\n", "\r\n"), 1, False) == diagnose(output, 1, False)


def test_a_flood_of_near_matches_is_searched_in_linear_time():
    assert not is_ending_workers(b"torch/distributed/" * 200_000 + b" closing signal")  # quadratic, this takes hours
