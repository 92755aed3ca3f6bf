"""DDP with AdamW. Each rank reports its first step: when, and the size of this file, which each edit changes.

With `crash`, rank 1 dies after its first step, unless it has been restarted. With `forever`, training goes on.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

if "transformers" in sys.argv:
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
else:
    model = torch.nn.Embedding(8, 8)
restarts = int(os.environ.get("SPIN_ATTEMPT", 0)) + int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if "crash" in sys.argv:  # torchrun's quickest restart keeps its store, with the dead workers' addresses in it
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(str(restarts), store), rank=rank, world_size=size)
else:
    dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.tensor([[1, 2]]))[0].sum().backward()
optimizer.step()
os.write(1, f"stepped {time.time()} {os.path.getsize(__file__)}\n".encode())
while "forever" in sys.argv:
    time.sleep(0.1)
    dist.barrier()
if "crash" in sys.argv and dist.get_rank() == 1 and not restarts:
    time.sleep(1)
    os.write(1, f"crashed {time.time()}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
