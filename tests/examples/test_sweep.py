"""Stopping early, on real training curves."""

from pydoc_data.topics import topics

import pytest

from tests.examples.test_over_ssh import with_examples

STEPS = 360
GRID = ["-p", "lr=1e-4,3e-2,1e-3,1e-1,3e-4,1e-2,3e-3", "-p", "width=16,64,32", "--warm"]
TRAIN = ["python", "train.py", "--preset", "tiny", "--data", "corpus.txt", "--layers", "1", "--feed_forward", "64"]
TRAIN += ["--learning_rate", "{lr}", "--min_learning_rate", "0", "--width", "{width}", "--steps", str(STEPS)]
TRAIN += ["--eval_every", "20", "--log_every", "1", "--batch_size", "8"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_early_stopped_sweep_finds_one_of_the_best_three_in_half_the_steps(ssh_world):
    world = with_examples(ssh_world, "\n".join(topics.values())[:100_000])

    def sweep(name, *options):
        world.spin("sweep", "--name", name, "--push", *GRID, *options, "--", *TRAIN, timeout=600)
        steps = len(world.spin("logs", name, "--grep", r"step=\d+ loss=").stdout.splitlines())
        return [trial["params"] for trial in world.json("results", name, "--by", "val_loss")["trials"]], steps

    (full, all_steps), (early, steps) = sweep("full"), sweep("early", "--stop-early", "val_loss")
    print(f"{steps} of {all_steps} steps found the grid's number {full.index(early[0]) + 1}: {early[0]}")
    assert all_steps == 21 * STEPS
    assert early[0] in full[:3] and steps <= all_steps / 2
