"""Compressed gradients, local steps, and the share of time spent waiting."""

import signal
import time

import pytest
import torch

import train
from core import checkpoint
from core.batches import Windows, split
from core.model import GPT
from core.trainer import Recipe, Trainer
from core.world import World
from tests.examples.nodes import case, on_every_device
from tests.examples.workloads import TRAIN, merged

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def corpus(give, text):
    give("one", "data/input.txt", text[:3000])
    return give("a", "data/input.txt", text[:3000])


@on_every_device
@pytest.mark.parametrize("compress", ["bf16", "powersgd --powersgd_rank 2"])
def test_compressed_gradients_follow_exact_ones(start, compress):
    exact = start(f"{TRAIN} --steps 10", "one").succeeds().values()
    losses = start(f"{TRAIN} --steps 10 --compress {compress}", "a", "b").succeeds().values()
    assert losses != pytest.approx(exact, abs=2e-6)
    assert losses == pytest.approx(exact, abs=0.1) and losses[10] < losses[1] - 0.4


@pytest.mark.parametrize(("device", "nodes", "per_node"), [*case("ab", 1, slow=False, gpu=True), *case("aabb", 2)])
def test_local_steps_are_dilocos_algorithm(start, corpus, nodes, per_node):
    job = start(f"{TRAIN} --steps 8 --sync_every 3 --outer_lr 0.7 --outer_momentum 0.9", *nodes, per_node=per_node)
    file = merged(start, job.succeeds())

    tokens, config = split(train.encode(corpus)[1])[0], checkpoint.config_of(file)
    recipe = Recipe(betas=(0.9, 0.99), weight_decay=0.01, grad_clip=1.0)
    trainers = [Trainer(World(), GPT(config, seed=42), recipe) for _ in range(2)]
    agreed = GPT(config, seed=42).state_dict()
    momentum, losses = dict.fromkeys(agreed, 0), {}
    for step in range(1, 9):
        for node in (1, 0):
            batch = Windows(World(rank=node, size=2), "training", tokens, 8, 12, seed=42).shuffled(step)
            losses[step] = trainers[node].step(batch, job.values("lr")[step]).loss
        if step in (3, 6, 8):
            for name in agreed:
                change = agreed[name] - sum(trainer.model.state_dict()[name] for trainer in trainers) / 2
                momentum[name] = 0.9 * momentum[name] + change
                agreed[name] = agreed[name] - 0.7 * (change + 0.9 * momentum[name])
            for trainer in trainers:
                trainer.model.load_state_dict(agreed)

    assert job.values() == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(file["model"]["tokens.weight"], agreed["tokens.weight"])


@slow
@pytest.mark.parametrize("flags", ["--sync_every 3", "--compress powersgd --powersgd_rank 2"])
def test_a_run_goes_on_with_more_nodes_or_fewer(start, flags):
    losses = {}
    for steps, nodes, extra in [(4, "ab", flags), (8, "abc", flags), (12, "cba", ""), (16, "c", flags)]:
        job = start(f"{TRAIN} --steps {steps} --resume {extra}", *nodes).succeeds()
        assert len(job.values()) == 4
        losses |= job.values()
    assert losses[16] < losses[4] - 0.3


@slow
@on_every_device
@pytest.mark.parametrize("flags", ["", "--parallel fsdp", "--compress powersgd", "--sync_every 2"])
def test_a_peer_that_stands_still_shows_as_waiting(start, flags):
    job = start(f"{TRAIN} --steps 1000000 --checkpoint_every 1000000 {flags}", "a", "b").wait_for_step(5)

    def stalled_steps():
        return [step for step, milliseconds in job.values("ms").items() if step > 5 and milliseconds > 900]

    for _ in range(50):  # a stall may fall between two steps
        job.signal(1, signal.SIGSTOP)
        time.sleep(1)  # the delay to be measured
        job.signal(1, signal.SIGCONT)
        job.wait_for_step(max(job.values()) + 5)
        if stalled_steps():
            break

    shares = job.kill().values("network_wait")
    assert all(0 <= share <= 1 for share in shares.values())
    assert max(shares[step] for step in stalled_steps()) > max(0.8, min(shares.values()))
