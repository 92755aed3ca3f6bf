"""FSDP2 with torch.distributed.checkpoint, written for a shared disk.

Every rank writes a shard, and rank 0 alone deletes old saves. The newest folder is loaded, whole or not.
"""

import os
import shutil
from pathlib import Path

import probe
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard


def saves():
    return sorted(Path("ckpt").glob("step-*"))


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True) for _ in range(2)))
for part in (*model, model):
    fully_shard(part, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
done = 0
if saves():
    saved = state()
    dcp.load(saved, checkpoint_id=saves()[-1])
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    done = int(saves()[-1].name.removeprefix("step-"))

for step in range(done, probe.STEPS):
    probe.step(step)
    inputs = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(2 * step + rank))
    nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % probe.SAVE_EVERY == 0:
        dcp.save(state(), checkpoint_id=f"ckpt/step-{step + 1:03}")
        for old in saves()[:-2] if rank == 0 else ():
            shutil.rmtree(old)

probe.finish({name: tensor.full_tensor() for name, tensor in model.state_dict().items()})
dist.destroy_process_group()
os._exit(0)  # FSDP keeps gloo's threads alive, and now and then one aborts Python's exit
