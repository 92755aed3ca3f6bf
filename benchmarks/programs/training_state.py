"""training_state.py KIND, under torchrun: two steps of GPT-2 124M. Prints the largest rank's bytes as JSON."""

import json
import sys

import torch
from torch.distributed.tensor import DTensor

from core import hardware
from core.model import GPT, GPTConfig
from core.parallel import Parallelism
from core.trainer import Recipe, Trainer
from core.world import join, leave

GPT2 = GPTConfig(vocab_size=50257, context=1024, width=768, heads=12, layers=12, feed_forward=3072, bias=True)


def count_bytes(optimizer, *_):
    """After an update, when weights, gradients and moments all exist. Tensors that share memory count once."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    moments = [moment for state in optimizer.state.values() for moment in state.values()]
    tensors = [*weights, *(weight.grad for weight in weights), *moments]
    storages = [(each.to_local() if isinstance(each, DTensor) else each).untyped_storage() for each in tensors]
    held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))


world, held = join(), []
with torch.device("meta"):
    model = GPT(GPT2)
trainer = Trainer(world, model, Recipe(parallelism=Parallelism(parallel=sys.argv[1])))
trainer.optimizer.register_step_post_hook(count_bytes)
rows = torch.randint(GPT2.vocab_size, (1, 65), generator=torch.Generator().manual_seed(world.rank)).to(world.device)
losses = [trainer.step((rows[:, :-1], rows[:, 1:]), lr=1e-4).loss for _ in range(2)]
state, peak = max(world.gather(max(held))), max(world.gather(hardware.peak_memory_mib(world.device) * 2**20))
if world.rank == 0:
    print(json.dumps({"state": state, "peak": peak, "losses": losses}))
leave()
