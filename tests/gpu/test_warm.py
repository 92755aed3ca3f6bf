"""A fork of a warm parent can use CUDA and NCCL, and the parent never holds the GPU."""

from pathlib import Path

import pytest

from tests.agent.worker.warm.support import cold_and_warm, parents
from tests.gpu.card import holders
from tests.jobs.support import lines_of

pytestmark = pytest.mark.gpu

TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(4, 8, device="cuda")).sum().backward()
optimizer.step()
print("weights", model.module.weight.tolist())
dist.destroy_process_group()
"""


def test_a_warm_job_trains_over_nccl_as_a_cold_one_does(world):
    def weights(output):
        return [line for node in world.nodes for line in lines_of(node, output) if line.startswith("weights")]

    world.write({"train.py": TRAIN})
    cold, warm = cold_and_warm(world, ["--all", "--gpus", "1", "--", "torchrun", "train.py"], pythons=4, result=weights)
    assert cold == warm == [cold[0]] * 2
    assert holders() == []
    files = [file.resolve() for one in parents(world) for file in Path(f"/proc/{one['pid']}/fd").iterdir()]
    assert files and not any(str(file).startswith("/dev/nvidia") for file in files)
