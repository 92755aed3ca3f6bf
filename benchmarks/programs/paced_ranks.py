"""Fork N ranks that fill their recorders, and then step as a file says: healthy, slow or hang. Arguments: N, FILE."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

count, switch = int(sys.argv[1]), Path(sys.argv[2])
local = next((number for number in range(1, count) if os.fork() == 0), 0)
rank = int(os.environ["SPIN_NODE_RANK"]) * count + local
dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["SPIN_NNODES"]) * count)
alone, _ = dist.new_subgroups(1)
for _ in range(2000):
    dist.all_reduce(torch.ones(1), group=alone)
for step in range(10**6):
    time.sleep(0.3)
    if rank == 1:
        time.sleep({"slow": 0.2, "hang": 3600}.get(switch.read_text(), 0))
    dist.all_reduce(torch.ones(100))
    if (rank, step) == (0, 15):
        print("full")
