"""Hugging Face's Trainer. Rank 0 writes the weights, and every rank its own random state, on which dropout depends."""

import os

import probe
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Probe(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        probe.step(state.global_step)


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (128, 16))]
arguments = TrainingArguments(
    output_dir="ckpt",
    max_steps=probe.STEPS,
    save_steps=probe.SAVE_EVERY,
    save_total_limit=2,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    use_cpu=True,
    ddp_backend="gloo",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=texts, callbacks=[Probe()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("ckpt") if os.path.isdir("ckpt") else None)
probe.finish(model.state_dict())
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
