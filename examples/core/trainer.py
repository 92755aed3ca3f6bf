"""One optimiser step, done right on any number of ranks: accumulate, average, check, clip, update."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from core import hardware, log, seeds
from core.batches import Batch
from core.errors import UserError
from core.model import GPT
from core.world import World


@dataclass(frozen=True, kw_only=True)
class Recipe:
    seed: int = 0
    dtype: str = "float32"  # of the arithmetic; weights are always float32
    compile: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0  # on matrices only
    grad_clip: float = 0.0  # 0 turns it off
    micro_batches: int = 1


@dataclass(frozen=True)
class StepResult:
    loss: float  # over the global batch, before the update
    grad_norm: float  # before clipping
    speed: dict[str, float]  # ms, tokens_per_s over all ranks, and mfu on a known GPU


class Trainer:
    def __init__(self, world: World, model: GPT, recipe: Recipe) -> None:
        self.world, self.recipe = world, recipe
        self.model = model.to(world.device)
        self.steps_done = 0
        self.update_lock = threading.RLock()  # whoever holds it sees the state between two updates
        self._on_gpu = world.device.type == "cuda"
        self._saving_stream = torch.cuda.Stream() if self._on_gpu else None  # type: ignore[no-untyped-call]

        groups = [
            {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": recipe.weight_decay},
            {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=recipe.betas, fused=True)
        self._dtype = hardware.usable_dtype(recipe.dtype, world.device)
        self._scaler = torch.GradScaler(world.device.type, enabled=self._dtype == torch.float16)

        # `model` stays unwrapped, so its state has no `module.` or `_orig_mod.` in its keys.
        self._ddp = _distribute(model, world.device) if world.size > 1 else None
        self._loss: Callable[..., torch.Tensor] = self._ddp or model
        if recipe.compile:
            self._loss = torch.compile(self._loss)
        dtype = str(self._dtype).removeprefix("torch.")
        log.metrics(parameters=model.count_parameters(), ranks=world.size, device=world.device.type, dtype=dtype)

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Train on this rank's slice of one global batch."""
        started = time.perf_counter()
        torch.manual_seed(seeds.derive(self.recipe.seed, "dropout", self.steps_done, self.world.rank))
        loss = self.world.sum(self._backward(batch)) / self.world.size
        grad_norm = self._clip()

        # Both numbers are the same on all ranks, so all stop. In float16 the scaler skips steps that overflow.
        if not (math.isfinite(loss) and (math.isfinite(grad_norm) or self._scaler.is_enabled())):
            raise UserError(
                f"training diverged at step {self.steps_done + 1}: loss {loss:g}, gradient norm {grad_norm:g}",
                "Lower the learning rate, or use --dtype float32",
            )
        self._update(lr)
        return StepResult(loss, grad_norm, self._speed(batch, started))

    def _backward(self, batch: Batch) -> torch.Tensor:
        self.model.train()
        count = self.recipe.micro_batches
        total = torch.zeros((), device=self.world.device)
        for index, (ids, targets) in enumerate(zip(batch[0].chunk(count), batch[1].chunk(count), strict=True)):
            # Gradients cross the network once, with the last micro-batch.
            with self._ddp.no_sync() if self._ddp and index < count - 1 else nullcontext():
                with self._autocast():
                    loss = self._loss(ids, targets) / count
                torch.autograd.backward(self._scaler.scale(loss))
            total += loss.detach()
        return total

    def _clip(self) -> float:
        self._scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        if not self._on_gpu:  # its norm loses digits over millions of elements, so go row by row
            gradients = [torch.linalg.vector_norm(gradient, dim=-1) for gradient in gradients]
        norm = get_total_norm(gradients)
        if self.recipe.grad_clip:
            clip_grads_with_norm_(self.model.parameters(), self.recipe.grad_clip, norm)
        return norm.item()

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with self.update_lock:
            self._scaler.step(self.optimizer)
            self._scaler.update()
            if self._on_gpu:
                torch.cuda.synchronize()
            self.steps_done += 1
        self.optimizer.zero_grad()

    def _speed(self, batch: Batch, started: float) -> dict[str, float]:
        seconds = time.perf_counter() - started
        tokens_per_s = batch[0].numel() / seconds
        speed = {"ms": 1000 * seconds, "tokens_per_s": tokens_per_s * self.world.size}
        if peak := hardware.peak_flops(self.world.device):
            speed["mfu"] = round(tokens_per_s * hardware.flops_per_token(self.model, batch[0].size(1)) / peak, 3)
        return speed

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss per token over all ranks' batches, which may differ in number and size."""
        self.model.eval()
        total, tokens = torch.zeros((), dtype=torch.float64, device=self.world.device), 0
        for ids, targets in batches:
            with self._autocast():
                total += self.model(ids, targets) * targets.numel()
            tokens += targets.numel()
        return self.world.sum(total) / self.world.sum(tokens)

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(self.world.device.type, self._dtype)

    def state_dict(self) -> dict[str, Any]:
        """Its tensors are on the CPU, so that a checkpoint also opens on a laptop."""
        # The usual stream may be waiting for ever, in a collective with a peer that is gone.
        with torch.cuda.stream(self._saving_stream) if self._saving_stream else nullcontext():
            return {
                "step": self.steps_done,
                "model": _on_cpu(self.model.state_dict()),
                "optimizer": _on_cpu(self.optimizer.state_dict()),
                "scaler": self._scaler.state_dict(),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["step"]
        self.model.load_state_dict(state["model"])
        # The moments come from the checkpoint, and the hyperparameters from this run's flags.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _on_cpu(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _on_cpu(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, torch.Tensor) else state


def _distribute(model: GPT, device: torch.device) -> DistributedDataParallel:
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # DDP rearranges its buckets after the first backward pass, which changes the order of the additions between three
    # or more ranks. Spend that pass now, or the first step after a resume would round unlike an unbroken run's.
    ids = torch.zeros((1, 1), dtype=torch.int64, device=device)
    ddp(ids, ids).backward()
    model.zero_grad()
    return ddp
