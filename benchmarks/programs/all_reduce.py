"""A worker that reports its first all-reduce: when, the sum, and the size of this file, which each edit changes."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"reduced {time.monotonic()} {total.item():.0f} {os.path.getsize(__file__)}\n".encode())
dist.destroy_process_group()
