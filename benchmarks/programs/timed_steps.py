"""Train with DDP for some seconds. Print the mean step, and the share of a core that Python's other threads took."""

import sys
import threading
import time

import torch
import torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo", rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))))
batch = torch.randn(64, 256)


def train(seconds):
    began, steps = time.perf_counter(), 0
    while time.perf_counter() < began + seconds:
        model(batch).sum().backward()
        steps += 1
    return (time.perf_counter() - began) / steps


train(1)
clocks = [time.pthread_getcpuclockid(thread) for thread in sys._current_frames().keys() - {threading.get_ident()}]
duration, before = float(sys.argv[1]), sum(map(time.clock_gettime, clocks))
step = train(duration)
share = (sum(map(time.clock_gettime, clocks)) - before) / duration
print("step", 1000 * step, "threads", len(clocks), "share", 100 * share)
