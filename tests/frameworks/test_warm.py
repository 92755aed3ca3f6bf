"""Warm starts change no bit of what Lightning and Hugging Face's Trainer compute."""

import re
import shutil
from pathlib import Path

import pytest

from tests.agent.worker.warm.support import cold_and_warm, parents

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

# Runs a script, and prints every loss in full.
LOSSES = """
import os, runpy, sys, torch
def backward(loss, *args, backward=torch.Tensor.backward, **options):
    os.write(1, f"\\nrank {torch.distributed.get_rank()} has loss {loss.item().hex()}\\n".encode())
    backward(loss, *args, **options)
torch.Tensor.backward = backward
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("package", "command", "pythons"),
    [("transformers", "torchrun losses.py hf_trainer.py", 4), ("lightning", "python losses.py lit.py", 2)],
    ids=["hf_trainer", "lightning"],
)
def test_losses_and_weights_are_the_same_cold_and_warm(ssh_world, package, command, pythons):
    def result(output):
        losses = [re.findall(rf"rank {rank} has loss (\S+)", output) for rank in range(2)]
        return losses, [(probe / f"weights-{rank}").read_text() for rank in range(2)]

    world = ssh_world
    shutil.copytree(Path(__file__).with_name("project"), world.project, dirs_exist_ok=True)
    world.write({"losses.py": LOSSES})
    (probe := world.project.with_suffix(".probe")).mkdir()
    arguments = [
        "--all",
        "-e",
        "OMP_NUM_THREADS=1",
        "-e",
        f"PROBE={probe}",
        "--",
        "sh",
        "-c",
        f"rm -rf ckpt; {command}",
    ]
    cold, warm = cold_and_warm(world, arguments, pythons=pythons, result=result)
    assert sum(package in one["packages"] for one in parents(world)) == 2
    world.spin("disconnect")
    assert list(map(len, cold[0])) == [12, 12] and cold == warm
