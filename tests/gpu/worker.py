"""A torchrun worker on NCCL. Its argument says how the last rank behaves, while the others wait in a collective."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def dawdle():
    time.sleep(600)


behaviour = sys.argv[1]
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1, device="cuda"))
sys.stdout.write(f"up {total.item()}\n")

if dist.get_rank() == dist.get_world_size() - 1:
    if behaviour == "out-of-memory":
        torch.empty(2**50, device="cuda")
    if behaviour == "bad-index":
        torch.zeros(3, device="cuda")[torch.tensor([7], device="cuda")].item()
    if behaviour == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if behaviour == "hang":
        dawdle()
dist.all_reduce(total)
total.item()
dist.destroy_process_group()
