"""The promises that all four workloads keep."""

import math
from dataclasses import dataclass

import pytest
import torch

from tests.examples.nodes import on_every_device

pytestmark = on_every_device

SHAPE = "--preset tiny --layers 1 --heads 2 --width 16 --context 8"


@dataclass
class Workload:
    command: str  # it never leaves its warm-up, so a short run's learning rates are the start of a long one's
    steps_flag: str
    checkpoint: str
    batch_is_global: bool = False
    dropout: str = "--dropout 0.2"

    def __call__(self, steps, *, ranks, flags=""):
        """The command for a global batch of 6."""
        batch = 6 if self.batch_is_global else 6 // ranks
        return f"{self.command} {self.steps_flag} {steps} --batch_size {batch} {flags}"


@pytest.fixture(params=["train", "train_bpe", "train_gpt2", "softmax1"])
def workload(request, start, give, text):
    """Nodes "one" and "b" have the data; any other starts empty."""
    for node in ("one", "b"):
        give(node, "corpus.txt", text)
    if request.param == "train":
        command = f"train.py {SHAPE} --data corpus.txt --log_every 1 --learning_rate 4 --warmup_steps 2000"
        return Workload(command, "--steps", "ckpt/shakespeare_transformer.pt")
    if request.param == "train_bpe":
        command = f"train_bpe.py {SHAPE} --eval_every 1 --eval_batches 2 --learning_rate 4 --warmup_iters 2000"
        return Workload(f"{command} --vocab_size 400", "--iters", "model.pt")
    folder = request.getfixturevalue("small_gpt2")
    if request.param == "train_gpt2":
        command = f"train_gpt2.py --model {folder} --data corpus.txt --sequence_length 8 --learning_rate 0.01"
        return Workload(command, "--num_iterations", "ckpt/gpt2.pt", batch_is_global=True, dropout="")
    start(f"softmax1.py init --data corpus.txt --tokenizer {folder}", "one", "b").succeeds()
    command = f"softmax1.py train --softmax1 {SHAPE} --log_every 1 --eval_every 1000 --eval_batches 1"
    command += " --learning_rate 4 --warmup_steps 2000"
    return Workload(command, "--steps", "out/softmax1/softmax1.pt", batch_is_global=True)


def saved(job, workload, node=0):
    return torch.load(job.folders[node] / workload.checkpoint, weights_only=True)


@pytest.mark.parametrize("torchrun", [0, pytest.param(1, marks=pytest.mark.slow)], ids=["forked", "torchrun"])
def test_two_nodes_match_one_process(workload, start, torchrun):
    one = start(workload(6, ranks=1), "one").succeeds()
    two = start(workload(6, ranks=2), "a", "b", torchrun=torchrun).succeeds()

    assert list(one.values()) == [1, 2, 3, 4, 5, 6]
    assert two.values() == pytest.approx(one.values(), abs=1e-5)
    assert two.values("val_loss") == pytest.approx(one.values("val_loss"), abs=1e-5)
    torch.testing.assert_close(saved(two, workload, 0)["model"], saved(two, workload, 1)["model"], rtol=0, atol=0)


def test_a_killed_job_resumes_exactly_on_a_fresh_rank_0(workload, start):
    flags = f"{workload.dropout} --checkpoint_every 2"
    first, second = ({"SPIN_JOB_ID": "job", "SPIN_ATTEMPT": attempt} for attempt in (0, 1))
    killed = start(workload(10**6, ranks=2, flags=flags), "a", "b", env=first).wait_for_step(3).kill()
    command = workload(max(killed.values()) + 3, ranks=2, flags=flags)

    resumed = start(command, "fresh", "b", env=second).succeeds()
    unbroken = start(command, "one", "other").succeeds()

    assert min(resumed.values()) > 2
    assert max(resumed.values()) == max(unbroken.values())
    for job in (killed, resumed):  # a step that was taken just before the kill may be saved but not logged
        assert job.values().items() <= unbroken.values().items()
    torch.testing.assert_close(saved(resumed, workload)["model"], saved(unbroken, workload)["model"], rtol=0, atol=0)
    assert saved(resumed, workload)["history"] == saved(unbroken, workload)["history"]


def test_float16_follows_float32(workload, start):
    exact = start(workload(12, ranks=1), "one").succeeds().values()
    job = start(workload(12, ranks=1, flags="--dtype float16"), "one").succeeds()

    assert all(map(math.isfinite, job.values().values()))
    assert job.values() != exact
    assert job.values()[12] < job.values()[1] - 0.1
    assert job.values() == pytest.approx(exact, abs=0.15)
    assert {tensor.dtype for tensor in saved(job, workload)["model"].values()} == {torch.float32}
    assert saved(job, workload)["scaler"]["scale"] > 1
