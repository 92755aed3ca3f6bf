"""What release 0.1.1 computed and saved. Its own code made the losses here, and checkpoint-0.1.1.pt."""

import hashlib
from pathlib import Path

import pytest

LOSSES = {
    "train.py": [2.835275, 2.829091, 2.832078, 2.813358, 2.827646, 2.801698],
    "train_bpe.py": [5.977156, 5.987552, 5.979218, 5.921545, 5.750602, 5.701537],
    "train_gpt2.py": [11.002972, 10.889831, 10.80136, 10.729638, 10.66279, 10.592598],
    "softmax1.py": [10.81721, 10.814369, 10.811897, 10.78301, 10.609773, 10.477611],
}
TRAIN = "train.py --preset tiny --layers 1 --heads 2 --width 4 --feed_forward 8 --context 8 --log_every 1"
RESUMED_LOSSES = {4: 2.833584, 5: 2.831676, 6: 2.833758}


@pytest.fixture(scope="module")
def text():
    """Python's language reference changes with its version."""
    digests = (hashlib.sha256(b"%d" % (line % 50)).hexdigest() for line in range(300))
    return "\n".join(digest.replace("0", " ") for digest in digests)


def test_the_losses_are_the_same(workload, start):
    job = start(workload(6, ranks=1, flags=workload.dropout), "one").succeeds()
    assert list(job.values().values()) == pytest.approx(LOSSES[workload.command.split()[0]], abs=1e-5)


@pytest.mark.parametrize(("nodes", "flags"), [("a", ""), pytest.param("ab", "--parallel fsdp", marks=pytest.mark.slow)])
def test_its_checkpoint_resumes(start, give, text, nodes, flags):
    give("a", "data/input.txt", text)
    give("a", "ckpt/shakespeare_transformer.pt", Path(__file__).with_name("checkpoint-0.1.1.pt").read_bytes())
    job = start(f"{TRAIN} --global_batch_size 24 --steps 6 --resume {flags}", *nodes).succeeds()
    assert job.values() == pytest.approx(RESUMED_LOSSES, abs=1e-5)
