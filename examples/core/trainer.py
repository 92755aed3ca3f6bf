"""One optimiser step, done right on any number of ranks: accumulate, average, check, clip, update."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from core import hardware, log, optimizers, parallel, seeds, slow_links, waiting
from core.batches import Batch
from core.errors import UserError
from core.model import GPT
from core.parallel import Parallelism
from core.world import World


@dataclass(frozen=True, kw_only=True)
class Recipe:
    seed: int = 0
    dtype: str = "float32"  # of the arithmetic; weights are always float32
    compile: bool = False
    optimizer: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0  # on matrices only
    grad_clip: float = 0.0  # 0 turns it off
    micro_batches: int = 1
    parallelism: Parallelism = Parallelism()  # noqa: RUF009  (it is frozen)

    def __post_init__(self) -> None:
        if self.optimizer == "muon" and not hasattr(torch.optim, "Muon"):
            raise UserError(
                f"--optimizer muon needs torch 2.9 or later, and this is {torch.__version__}",
                "Upgrade torch, or use --optimizer adamw",
            )
        if self.dtype == "float16" and self.parallelism.compress == "powersgd":
            raise UserError(
                "--compress powersgd would carry float16's overflows into every later step",
                "Use --dtype float32, or --compress bf16",
            )


@dataclass(frozen=True)
class StepResult:
    loss: float  # over the global batch (with sync_every, over this node's part), before the update
    grad_norm: float  # before clipping
    speed: dict[str, float]  # ms, tokens_per_s over all ranks, mfu on a known GPU, and network_wait on several ranks


class Trainer:
    def __init__(self, world: World, model: GPT, recipe: Recipe) -> None:
        recipe = replace(recipe, dtype=hardware.usable_dtype(recipe.dtype, world))
        self.world, self.model, self.recipe = world, model, recipe
        self.steps_done = 0
        self.last_step: int | None = None  # with sync_every, this step ends a round too
        self.update_lock = threading.RLock()  # whoever holds it sees the state between two updates
        self._on_gpu = world.device.type == "cuda"
        self._saving_stream = torch.cuda.Stream() if self._on_gpu else None  # type: ignore[no-untyped-call]
        self._dtype: torch.dtype = getattr(torch, recipe.dtype)
        self._scaler = torch.GradScaler(world.device.type, enabled=self._dtype == torch.float16)

        self._spread(recipe.parallelism)
        if recipe.optimizer == "muon":
            arithmetic = optimizers.MuonArithmetic(self._dtype, self._timer)
            self.optimizer = optimizers.muon(model, arithmetic, betas=recipe.betas, weight_decay=recipe.weight_decay)
        else:
            self.optimizer = optimizers.adamw(
                [*model.parameters()], betas=recipe.betas, weight_decay=recipe.weight_decay
            )
        log.metrics(parameters=model.count_parameters(), ranks=world.size, device=world.device.type, dtype=recipe.dtype)

    def _spread(self, how: Parallelism) -> None:
        """`model` stays unwrapped, so its state has no `module.` or `_orig_mod.` in its keys."""
        world, model = self.world, self.model
        sent_dtype = torch.bfloat16 if how.compress == "bf16" else torch.float32
        self._node, self._peers = world.my_node() if how.sync_every else (0, world)  # peers average at every step
        self._timer = waiting.WaitTimer(world.device, steps=how.sync_every or 1)
        self._ddp: DistributedDataParallel | None = None
        self._powersgd: slow_links.PowerSGD | None = None
        self._outer: slow_links.OuterOptimizer | None = None
        self._loss: Callable[..., Tensor] = model

        if how.activation_checkpointing:
            parallel.checkpoint_activations(model)
        if how.sharded and world.size > 1:
            if self.recipe.compile:
                parallel.compile_blocks(model)
            within_nodes = how.parallel == "hsdp"
            parallel.shard(model, world, within_nodes=within_nodes, dtype=self._dtype, gradient_dtype=sent_dtype)
            parallel.materialise(model, world.device)
            waiting.time_sharded(model, self._timer)
            return

        parallel.materialise(model, world.device)
        if self._peers.size > 1:
            self._loss = self._ddp = parallel.replicate(model, self._peers, one_bucket=how.compress == "powersgd")
            waiting.time_replicated(model, self._timer)
            if how.compress == "powersgd":
                self._powersgd = slow_links.PowerSGD(self._ddp, how.powersgd_rank)
            elif how.compress == "bf16" and not how.sync_every:
                slow_links.send_bfloat16(self._ddp)
        if how.sync_every:
            if self._peers.size == world.size:
                log.say("there is one node, so --sync_every saves no traffic: it only adds the outer steps")
            self._outer = slow_links.OuterOptimizer(
                world, model, lr=how.outer_lr, momentum=how.outer_momentum, dtype=sent_dtype
            )
        if self.recipe.compile:
            self._loss = torch.compile(self._loss)

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Train on this rank's slice of one global batch."""
        started = time.perf_counter()
        self._timer.begin_step()
        torch.manual_seed(seeds.derive(self.recipe.seed, "dropout", self.steps_done, self.world.rank))
        my_loss = self._backward(batch)
        with self._timer.waiting():
            loss = self._peers.sum(my_loss) / self._peers.size
        grad_norm = self._clip()

        # Both numbers are the same on all peers, so all stop. In float16 the scaler skips steps that overflow.
        if not (math.isfinite(loss) and (math.isfinite(grad_norm) or self._scaler.is_enabled())):
            raise UserError(
                f"training diverged at step {self.steps_done + 1}: loss {loss:g}, gradient norm {grad_norm:g}",
                "Lower the learning rate, or use --dtype float32",
            )
        self._update(lr)
        return StepResult(loss, grad_norm, self._speed(batch, started))

    def _backward(self, batch: Batch) -> Tensor:
        self.model.train()
        count = self.recipe.micro_batches
        total = torch.zeros((), device=self.world.device)
        for index, (ids, targets) in enumerate(zip(batch[0].chunk(count), batch[1].chunk(count), strict=True)):
            # Gradients cross the network once, with the last micro-batch.
            with self._accumulating() if index < count - 1 else nullcontext():
                with self._autocast():
                    loss = self._loss(ids, targets) / count
                torch.autograd.backward(self._scaler.scale(loss))
            self._timer.stop()
            total += loss.detach()
        return total

    @contextmanager
    def _accumulating(self) -> Iterator[None]:
        if isinstance(self.model, FSDPModule):  # shards are still exchanged, since whole gradients may not fit
            self.model.set_requires_all_reduce(False)
            yield
            self.model.set_requires_all_reduce(True)
        else:
            with self._ddp.no_sync() if self._ddp else nullcontext():
                yield

    def _clip(self) -> float:
        self._scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        mine = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
        if not self._on_gpu:  # its norm loses digits over millions of elements, so go row by row
            mine = [torch.linalg.vector_norm(gradient, dim=-1) for gradient in mine]
        norm = get_total_norm(mine)
        if isinstance(first := gradients[0], DTensor):
            with self._timer.waiting():
                norm = parallel.norm_over_shards(norm, like=first)
        if self.recipe.grad_clip:
            clip_grads_with_norm_(self.model.parameters(), self.recipe.grad_clip, norm)
        return norm.item()

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        step, sync_every = self.steps_done + 1, self.recipe.parallelism.sync_every or 1
        with self.update_lock:
            self._scaler.step(self.optimizer)
            self._scaler.update()
            if self._outer and (step % sync_every == 0 or step == self.last_step):
                with self._timer.waiting():
                    self._outer.step()
            if self._on_gpu:
                torch.cuda.synchronize()
            self.steps_done = step
        self.optimizer.zero_grad()

    def _speed(self, batch: Batch, started: float) -> dict[str, float]:
        seconds = time.perf_counter() - started
        tokens_per_s = batch[0].numel() / seconds
        speed = {"ms": 1000 * seconds, "tokens_per_s": tokens_per_s * self.world.size}
        if peak := hardware.peak_flops(self.world.device):
            speed["mfu"] = round(tokens_per_s * hardware.flops_per_token(self.model, batch[0].size(1)) / peak, 3)
        if self.world.size > 1:
            speed["network_wait"] = self._timer.end_step(seconds)
        return speed

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss per token over all ranks' batches, which may differ in number and size."""
        self.model.eval()
        total, tokens = torch.zeros((), dtype=torch.float64, device=self.world.device), 0
        sharded = isinstance(self.model, FSDPModule)
        filler = torch.zeros((1, 1), dtype=torch.int64, device=self.world.device)
        for batch in itertools.chain(batches, itertools.repeat(None)):
            # A sharded model runs on all ranks or none, so those that have finished go on with a filler.
            if not (self.world.any(batch is not None) if sharded else batch):
                break
            with self._autocast():
                loss = self.model(*batch or (filler, filler))
            if batch:
                total += loss * batch[1].numel()
                tokens += batch[1].numel()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # it was waiting for a backward pass
        return self.world.sum(total) / self.world.sum(tokens)

    def whole_model(self) -> GPT | None:
        """The model for rank 0 to sample from, and None on the others. All ranks must ask."""
        if isinstance(self.model, FSDPModule):
            return parallel.gather(self.model, self.world)
        return self.model if self.world.rank == 0 else None

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(self.world.device.type, self._dtype)

    def copies(self) -> dict[str, int]:
        """The entries of the state besides `step`, and which copy of each this rank holds. Copies may differ."""
        copies = dict.fromkeys(["model", "optimizer", "scaler"], self._node)
        if self._outer:
            copies["outer"] = 0
        if self._powersgd:
            copies["powersgd"] = self.world.rank
        return copies

    def state_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer, "scaler": self._scaler}
        parts |= {"outer": self._outer, "powersgd": self._powersgd}
        return {"step": self.steps_done} | {name: part.state_dict() for name, part in parts.items() if part}

    def state_dict_on_cpu(self) -> dict[str, Any]:
        """So that a checkpoint also opens on a laptop."""
        # The usual stream may be waiting for ever, in a collective with a peer that is gone.
        with torch.cuda.stream(self._saving_stream) if self._saving_stream else nullcontext():
            state: dict[str, Any] = _map_tensors(Tensor.cpu, self.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def my_rows(tensors: Any) -> Any:
            return _map_tensors(lambda tensor: parallel.divide(tensor, like=self.model.tokens.weight), tensors)

        self.steps_done = state["step"]
        self.model.load_state_dict(my_rows(state["model"]))
        # The moments come from the checkpoint, and the hyperparameters from this run's flags.
        moments = my_rows(state["optimizer"].get("state", {}))
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])
        if self._outer:
            self._outer.load_state_dict(state.get("outer", {}))
        if self._powersgd and "powersgd" in state:
            self._powersgd.load_state_dict(state["powersgd"])


def _map_tensors(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _map_tensors(function, value) for key, value in state.items()}
    return function(state) if isinstance(state, Tensor) else state
