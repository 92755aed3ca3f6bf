"""Warm starts change no bit of what the examples compute."""

import re
import shutil

import pytest
import torch

from tests.agent.worker.warm.support import cold_and_warm
from tests.examples.nodes import EXAMPLES


def tensors(saved):
    if isinstance(saved, dict):
        return {key: tensors(value) for key, value in saved.items()}
    return saved.tolist() if isinstance(saved, torch.Tensor) else None


@pytest.mark.slow
def test_losses_and_weights_are_the_same_cold_and_warm(local_world, workload, tmp_path, offline):
    def result(output):
        path = world.workspace("node0") / workload.checkpoint
        saved = tensors(torch.load(path, weights_only=True))
        path.unlink()
        return re.findall(r"loss=(\S+)", output), saved

    world = local_world
    world.configure({"env": offline})
    ignored = shutil.ignore_patterns("spin.yaml", ".*", "__pycache__", "data", "ckpt")
    shutil.copytree(EXAMPLES, world.project, ignore=ignored, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "one", world.project, dirs_exist_ok=True)
    command = ["torchrun", "--nproc-per-node=2", *workload(4, ranks=2, flags=workload.dropout).split()]
    cold, warm = cold_and_warm(world, ["--", *command], pythons=3, result=result)
    world.spin("disconnect")
    assert len(cold[0]) >= 4 and cold == warm
