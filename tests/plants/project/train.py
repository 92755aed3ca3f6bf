"""Train a small model with DDP or FSDP2, and carry out the plan in $PLAN: a fault, or something a healthy job does."""

import datetime
import json
import os
import statistics
import time
import warnings

import plants
import torch
import torch.distributed as dist
from torch import nn

PLAN = json.loads(os.environ["PLAN"])
RANK = int(os.environ["RANK"])
COMPUTE = 0.2  # seconds of each step that stand for a GPU's work, so that several jobs can share a small machine


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1))


def parallelize(model):
    if PLAN["model"] == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if PLAN["model"] == "hsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model[1:3]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    is_chosen = PLAN["rank"] == RANK
    if is_chosen and PLAN["what"] == "late-start":
        time.sleep(PLAN["amount"])
    timeout = datetime.timedelta(seconds=PLAN["timeout"])
    dist.distributed_c10d.default_pg_timeout = timeout  # for the mesh's groups too
    dist.init_process_group("gloo", timeout=timeout)
    pair, _ = dist.new_subgroups(2)
    model, copy = parallelize(network()), network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if is_chosen and PLAN["what"] == "late-data":
        time.sleep(PLAN["amount"])

    durations = []
    for step in range(1_000_000):
        began = time.monotonic()
        if RANK == 0:
            print(f"step={step}", flush=True)
        if is_chosen and PLAN["what"] == "slow" and step >= PLAN["step"]:
            plants.slow(PLAN["amount"] * statistics.median(durations[1 : PLAN["step"]]))
        elif is_chosen and step == PLAN["step"] and PLAN["what"] in plants.FAULTS:
            plants.FAULTS[PLAN["what"]]()
        time.sleep(COMPUTE)
        loss = model(torch.randn(8, 32)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            dist.all_reduce(loss.detach(), group=pair)
        if PLAN["what"] in plants.ASIDES and step % 20 == PLAN["step"]:
            if is_chosen:
                plants.ASIDES[PLAN["what"]](copy, PLAN["amount"])
            dist.barrier()
        durations.append(time.monotonic() - began)


main()
