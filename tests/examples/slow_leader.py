"""Rank 0 works for longer than a collective may take, inside the World method that the argument names."""

import sys
import time
from datetime import timedelta

import torch.distributed as dist

from core.world import join, leave

world = join()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
with getattr(world, sys.argv[1])():
    time.sleep(8 if world.rank == 0 else 0)
leave()
