"""As in nanoGPT: rank 0 overwrites one file in place, and every rank loads it."""

import os

import probe
import torch
import torch.distributed as dist
from torch import nn

PATH = "ckpt/model.pt"

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
done = 0
if os.path.exists(PATH):
    saved = torch.load(PATH)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
replicated = nn.parallel.DistributedDataParallel(model)

for step in range(done, probe.STEPS):
    probe.step(step)
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(2 * step + rank))
    nn.functional.mse_loss(replicated(inputs), inputs.sum(1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % probe.SAVE_EVERY == 0 and rank == 0:
        os.makedirs("ckpt", exist_ok=True)
        with open(PATH, "wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, file)

probe.finish(model.state_dict())
dist.destroy_process_group()
