"""DDP with steps of a fixed length, in which rank 0 saves one file and every rank resumes from it."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

STEP_SECONDS, SAVE_EVERY = 0.25, 40
checkpoint, ledger = sys.argv[1:]

dist.init_process_group("gloo")
model = torch.nn.Linear(512, 512)
start = 0
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    start = saved["step"]
replica = torch.nn.parallel.DistributedDataParallel(model)

for step in itertools.count(start + 1):
    time.sleep(STEP_SECONDS)  # the accelerator's share
    replica.zero_grad()
    replica(torch.ones(512)).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 1e-3 * weight.grad
    if dist.get_rank() == 0:
        if step % SAVE_EVERY == 0:
            os.makedirs(os.path.dirname(checkpoint), exist_ok=True)
            torch.save({"model": model.state_dict(), "step": step}, f"{checkpoint}.tmp")
            os.replace(f"{checkpoint}.tmp", checkpoint)
        with open(ledger, "a") as file:
            print(step, time.time(), file=file)
