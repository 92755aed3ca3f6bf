import numpy as np
import pytest
import torch

from core.batches import Windows, split
from core.world import World


def windows(world=None, length=103):
    """Each token is its own position, so a batch shows where it was cut."""
    return Windows(world or World(), "training", np.arange(length), context=4, global_batch=6, seed=1)


def test_the_splits_do_not_overlap():
    train, val = split(np.arange(100))
    assert (list(train), list(val)) == (list(range(90)), list(range(90, 100)))


@pytest.mark.parametrize("walk", [Windows.random, Windows.shuffled, Windows.consecutive])
def test_ranks_hold_the_slices_of_one_global_batch(walk):
    for step in (1, 2, 50):
        ids, targets = walk(windows(), step)
        assert ids.shape == (6, 4) and torch.equal(targets, ids + 1)
        assert torch.equal(torch.cat([walk(windows(World(rank, 3)), step)[0] for rank in range(3)]), ids)
    assert not torch.equal(walk(windows(), 1)[0], walk(windows(), 2)[0])


def test_an_epoch_visits_every_window_and_the_next_has_another_order():
    data = windows()
    starts = torch.cat([data.shuffled(step + 1)[0][:, 0] for step in range(2 * data.steps_per_epoch)])
    first, second = starts.chunk(2)
    assert set(first.tolist()) == set(second.tolist()) == set(range(99))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("length", [5, 101, 103])
def test_a_sweep_predicts_every_token_once(length):
    targets = [batch[1].flatten() for rank in range(3) for batch in windows(World(rank, 3), length).sweep()]
    assert sorted(torch.cat(targets).tolist()) == list(range(1, length))
