"""Lightning, which starts its own workers. It resumes exactly at the end of an epoch, if no step draws at random."""

import lightning
import probe
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, inputs):
        probe.step(self.global_step)
        return nn.functional.mse_loss(self.layers(inputs), inputs.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
model = Model()
loader = torch.utils.data.DataLoader(torch.randn(2 * 8 * probe.SAVE_EVERY, 16), batch_size=8, shuffle=True)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=2,
    devices=1,
    max_epochs=probe.STEPS // probe.SAVE_EVERY,
    callbacks=[ModelCheckpoint("ckpt", save_last=True)],
    logger=False,
)
trainer.fit(model, loader, ckpt_path="last")
probe.finish(model.state_dict())
