"""DDP with AdamW. Each rank reports its first step: when, and the size of this file, which each edit changes.

With `crash`, rank 1 dies after its first step, unless that has happened before in this folder.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

if "transformers" in sys.argv:
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
else:
    model = torch.nn.Embedding(8, 8)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.tensor([[1, 2]]))[0].sum().backward()
optimizer.step()
os.write(1, f"stepped {time.time()} {os.path.getsize(__file__)}\n".encode())
if "crash" in sys.argv and dist.get_rank() == 1 and not Path("crashed").exists():
    Path("crashed").touch()
    time.sleep(1)
    os.write(1, f"crashed {time.time()}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
