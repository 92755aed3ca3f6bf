"""Print how many collectives Muon's update of one sharded block takes."""

from torch.distributed.tensor.debug import CommDebugMode

from core import log
from core.model import GPT, GPTConfig
from core.parallel import Parallelism
from core.trainer import Recipe, Trainer
from core.world import join, leave

config = GPTConfig(vocab_size=11, context=8, width=16, heads=2, layers=1, feed_forward=32)
trainer = Trainer(join(), GPT(config), Recipe(optimizer="muon", parallelism=Parallelism(parallel="fsdp")))
for parameter in trainer.model.parameters():
    parameter.grad = parameter.detach().clone()
with CommDebugMode() as counter:
    trainer.optimizer.step()
log.metrics(collectives=counter.get_total_counts())
leave()
