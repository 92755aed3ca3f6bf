"""A torchrun worker that prints what a fork could get wrong. Its argument says how the last rank goes on."""

import json
import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(draw())


def draw():
    return [torch.rand(1).item(), np.random.rand(), random.random()]


def load(context):
    loader = torch.utils.data.DataLoader(Noise(), num_workers=1, multiprocessing_context=context)
    return [batch.tolist() for batch in loader]


def dawdle():
    time.sleep(600)


if __name__ == "__main__":
    behaviour = sys.argv[1]
    dist.init_process_group("gloo")
    rank, unseeded = dist.get_rank(), draw()
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.tensor(draw())).sum().backward()
    optimizer.step()
    seen = {
        "rank": rank,
        "threads": torch.get_num_threads(),
        "weights": model.module.weight.tolist(),
        "batches": [load("fork"), load("spawn")] if behaviour == "load" and rank == 0 else None,
    }
    print(json.dumps({"warm": "_spin_worker.warm.worker" in sys.modules, "unseeded": unseeded, "seen": seen}))
    dist.barrier()
    if rank == dist.get_world_size() - 1:
        if behaviour == "raise" or (behaviour == "raise-once" and os.environ["SPIN_ATTEMPT"] == "0"):
            raise ValueError("bad batch 17")
        if behaviour == "hang":
            dawdle()
    dist.barrier()
    dist.destroy_process_group()
