"""AdamW, or Muon for the blocks' matrices and AdamW for the rest."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from core.model import GPT


def create(model: GPT, name: str, *, betas: tuple[float, float], weight_decay: float, dtype: torch.dtype) -> Optimizer:
    """Only matrices decay. `dtype` is that of the model's arithmetic."""
    hidden = {p for p in model.blocks.parameters() if p.dim() == 2 and name == "muon"}
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2 and p not in hidden], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=betas, fused=True)
    if not hidden:
        return adamw
    # Scaled to the size of AdamW's updates, so that one learning rate and one weight decay serve both.
    matrices = [p for p in model.parameters() if p in hidden]
    muon = torch.optim.Muon(matrices, momentum=betas[0], weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")
    return Combined(adamw, muon, in_float32=dtype != torch.bfloat16)


class Combined(Optimizer):
    """Several optimisers as one: with one state to save, and in float16 one decision to skip a step."""

    def __init__(self, *parts: Optimizer, in_float32: bool) -> None:
        super().__init__([group for part in parts for group in part.param_groups], defaults={})
        self._parts, self._precision = parts, NoBfloat16 if in_float32 else nullcontext

    def step(self, closure: Any = None) -> Any:
        groups = iter(self.param_groups)
        for part in self._parts:
            # Each time, because loading a checkpoint replaces both.
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]
            with self._precision():
                part.step()


class NoBfloat16(TorchFunctionMode):
    """torch's Muon always orthogonalises in bfloat16, which is over ten times slower on hardware that lacks it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 else func(*args, **(kwargs or {}))
