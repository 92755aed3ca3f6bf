"""Stopping and resuming."""

import re
import resource
import signal
from pathlib import Path

import pytest
import torch

from core import checkpoint
from core.errors import UserError
from tests.examples.nodes import on_every_device

TRAIN = "train.py --preset tiny --layers 1 --width 16 --context 8 --batch_size 2 --dropout 0.1 --log_every 1"
TRAIN += " --warmup_steps 100000"
ENDLESS = f"{TRAIN} --steps 1000000 --checkpoint_every 1000000"
CHECKPOINT = "ckpt/shakespeare_transformer.pt"
TERMINATED = 128 + signal.SIGTERM


@pytest.fixture(autouse=True)
def corpus(give, text):
    give("a", "data/input.txt", text)


def saved(job, node=0):
    return checkpoint.load(job.folders[node] / CHECKPOINT)


def attempt(job_id, number):
    return {"SPIN_JOB_ID": job_id, "SPIN_ATTEMPT": number}


@on_every_device
def test_term_on_one_node_saves_the_same_step_on_all(start):
    job = start(ENDLESS, "a", "b").wait_for_step(3)
    job.signal(1, signal.SIGTERM)

    assert job.exit_codes() == [TERMINATED, TERMINATED]
    assert saved(job, 0)["step"] == saved(job, 1)["step"] == max(job.values())


@on_every_device
def test_term_saves_while_blocked_on_a_silent_peer(start):
    job = start(ENDLESS, "a", "b").wait_for_step(3)
    job.signal(1, signal.SIGSTOP)  # like a pulled cable: the connection stays open, and nothing comes
    job.signal(0, signal.SIGTERM)

    assert job.exit_code(0) == TERMINATED
    assert saved(job)["step"] == max(job.values())


@on_every_device
def test_losing_a_peer_saves_and_fails(start):
    job = start(ENDLESS, "a", "b").wait_for_step(3)
    job.signal(1, signal.SIGKILL)

    assert job.exit_code(0) != 0
    assert saved(job)["step"] == max(job.values())


@pytest.mark.slow
def test_term_through_torchrun_with_two_workers_a_node(start):
    job = start(ENDLESS, "a", "b", env=attempt("job", 0), torchrun=2).wait_for_step(3)
    job.signal(0, signal.SIGTERM)
    job.signal(1, signal.SIGTERM)
    job.exit_codes()
    step = saved(job, 1)["step"]
    assert saved(job, 0)["step"] == step == max(job.values())

    resumed = start(f"{TRAIN} --steps {step + 2}", "fresh", "b", env=attempt("job", 1), torchrun=2).succeeds()
    assert list(resumed.values()) == [step + 1, step + 2]


def test_resuming_is_exact_on_three_ranks_where_the_order_of_additions_matters(start):
    command = f"{TRAIN} --learning_rate 100"
    unbroken = start(f"{command} --steps 6", "a", "x", "y").succeeds()
    expected = saved(unbroken)["model"]
    start(f"{command} --steps 3", "a", "b", "c").succeeds()
    resumed = start(f"{command} --steps 6 --resume", "a", "b", "c").succeeds()

    assert list(resumed.values()) == [4, 5, 6]
    torch.testing.assert_close(saved(resumed)["model"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("env", "flags", "first_step"),
    [
        (attempt("same", 1), "", 3),
        (attempt("same", 0), "", 1),
        (attempt("other", 1), "", 1),
        (attempt("other", 0), "--resume", 3),
        ({}, "", 1),
    ],
)
def test_only_a_restart_or_the_flag_resumes(start, env, flags, first_step):
    start(f"{TRAIN} --steps 2", "a", env=attempt("same", 0)).succeeds()
    assert min(start(f"{TRAIN} --steps 4 {flags}", "a", env=env).succeeds().values()) == first_step


def test_the_latest_run_beats_an_older_and_longer_one(start):
    start(f"{TRAIN} --steps 5", "a", "old").succeeds()
    start(f"{TRAIN} --steps 2", "a").succeeds()
    assert list(start(f"{TRAIN} --steps 3 --resume", "old", "a").succeeds().values()) == [3]


def test_resuming_a_finished_run_only_reports(start):
    finished = start(f"{TRAIN} --steps 2", "a").succeeds()
    again = start(f"{TRAIN} --steps 2 --resume", "a").succeeds()
    assert again.values() == {}
    assert again.values("val_loss") == finished.values("val_loss")


def test_an_unusable_checkpoint_on_one_node_is_a_clear_error_on_all(start, give, text):
    job = start(f"{TRAIN} --steps 1", "a").succeeds()
    path, resume = job.folders[0] / CHECKPOINT, f"{TRAIN} --steps 2 --resume"

    start(f"{resume} --width 32", "b", "a").fails("different model: width 16 instead of 32")
    give("a", "other.txt", text.replace("e", "é"))
    start(f"{resume} --data other.txt", "c", "a").fails("different model: another vocabulary")
    torch.save(saved(job) | {"format": checkpoint.FORMAT + 1}, path)
    start(resume, "d", "a").fails(f"on rank 1, .* has format {checkpoint.FORMAT + 1}")
    path.write_bytes(path.read_bytes()[:1000])
    start(resume, "d", "a").fails("on rank 1, .* is damaged")


@on_every_device
def test_a_checkpoint_opens_without_a_gpu(start, device):
    job, places = start(f"{TRAIN} --steps 2", "a").succeeds(), set()
    torch.load(job.folders[0] / CHECKPOINT, map_location=lambda storage, place: places.add(place) or storage)
    assert f"device={device}" in job.output() and places == {"cpu"}


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    torch.save({"format": 1, "model": Trap()}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="not a checkpoint"):
        checkpoint.load(tmp_path / "model.pt")
    assert not (tmp_path / "sprung").exists()


def test_running_out_of_room_keeps_the_last_good_checkpoint(tmp_path):
    path = tmp_path / "ckpt/model.pt"
    checkpoint.save(path, {"step": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UserError, match=re.escape(f"cannot write {path}")):
            checkpoint.save(path, {"step": 2, "model": torch.zeros(2**20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert checkpoint.load(path)["step"] == 1
    assert list(path.parent.iterdir()) == [path]
