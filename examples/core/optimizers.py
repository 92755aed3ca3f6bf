"""AdamW, or Muon for the blocks' matrices and AdamW for the rest."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from core.model import GPT
from core.parallel import divide
from core.waiting import WaitTimer


def adamw(parameters: list[Tensor], *, betas: tuple[float, float], weight_decay: float) -> Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=betas, fused=True)


def muon(model: GPT, arithmetic: "MuonArithmetic", *, betas: tuple[float, float], weight_decay: float) -> Optimizer:
    """Its updates are scaled to the size of AdamW's, so that one learning rate and one weight decay serve both."""
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest: list[Tensor] = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return Combined(
        adamw(rest, betas=betas, weight_decay=weight_decay),
        torch.optim.Muon(matrices, momentum=betas[0], weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"),
        within=arithmetic,
    )


class Combined(Optimizer):
    """Several optimisers as one: with one state to save, and in float16 one decision to skip a step."""

    def __init__(self, *parts: Optimizer, within: AbstractContextManager[Any]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], defaults={})
        self._parts, self._within = parts, within

    def step(self, closure: Any = None) -> Any:
        groups = iter(self.param_groups)
        for part in self._parts:
            # Each time, because loading a checkpoint replaces both.
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]
            with self._within:
                part.step()


class MuonArithmetic(TorchFunctionMode):
    """torch's Muon casts each update to bfloat16, orthogonalises it, and adds it to the weights. Here:

    - It keeps to float32 unless the model works in bfloat16, which is over ten times slower on hardware that lacks it.
    - A sharded update is put together once. Otherwise each of its 15 matrix products would cross the network.
    """

    def __init__(self, model_dtype: torch.dtype, timer: WaitTimer) -> None:
        self._dtype = torch.bfloat16 if model_dtype == torch.bfloat16 else torch.float32
        self._timer = timer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            update = args[0].to(self._dtype, copy=True)
            if not isinstance(update, DTensor):
                return update
            with self._timer.waiting():
                return update.full_tensor()
        if func is Tensor.add_ and isinstance(args[1], Tensor):
            args = args[0], divide(args[1], like=args[0])
        return func(*args, **(kwargs or {}))
