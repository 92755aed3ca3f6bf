"""Ways to spread a plain model over the ranks. Each is applied from outside, and leaves the weights' names alone."""

from argparse import Namespace
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from core.errors import UserError
from core.model import GPT
from core.world import World


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The fields are the flags of `cli.add_parallel_flags`."""

    parallel: str = "ddp"
    activation_checkpointing: bool = False
    compress: str | None = None
    powersgd_rank: int = 4
    sync_every: int | None = None
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    @classmethod
    def from_flags(cls, args: Namespace) -> "Parallelism":
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})

    def __post_init__(self) -> None:
        if self.sharded and self.sync_every:
            raise UserError(
                f"--sync_every needs the whole model on every rank, and --parallel {self.parallel} divides it",
                "Leave one out. To send less between nodes, use --parallel hsdp --compress bf16",
            )
        if self.compress == "powersgd" and (self.sharded or self.sync_every):
            other = f"--parallel {self.parallel}" if self.sharded else "--sync_every"
            raise UserError(f"--compress powersgd cannot work with {other}", "Use --compress bf16")
        needs = {"powersgd_rank": "--compress powersgd"} if self.compress != "powersgd" else {}
        needs |= {} if self.sync_every else dict.fromkeys(["outer_lr", "outer_momentum"], "--sync_every")
        for name, needed in needs.items():
            if getattr(self, name) != getattr(Parallelism, name):
                raise UserError(f"--{name} does nothing without {needed}", "Add that, or leave it out")

    @property
    def sharded(self) -> bool:
        return self.parallel != "ddp"

    @property
    def ranks_differ(self) -> bool:
        """Whether ranks hold different state, so that none can write a checkpoint alone."""
        return self.sharded or self.compress == "powersgd" or self.sync_every is not None


def checkpoint_activations(model: GPT) -> None:
    """Keep only each block's input, and compute the rest again in the backward pass."""
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def compile_blocks(model: GPT) -> None:
    """For a sharded model, whose collectives between the blocks cannot be compiled."""
    for block in model.blocks:
        block.forward = torch.compile(block.forward)


def replicate(model: GPT, world: World, *, one_bucket: bool = False) -> DistributedDataParallel:
    """DDP: every rank has the whole model, and gradients are averaged during the backward pass."""
    bucket_mib = 4 * model.count_parameters() // 2**19 + 1 if one_bucket else None
    ddp = DistributedDataParallel(
        model, process_group=world.group, gradient_as_bucket_view=True, bucket_cap_mb=bucket_mib
    )
    # DDP rearranges its buckets after the first backward pass, which changes the order of the additions between three
    # or more ranks. Spend that pass now, or the first step after a resume would round unlike an unbroken run's.
    ids = torch.zeros((1, 1), dtype=torch.int64, device=world.device)
    ddp(ids, ids).backward()
    model.zero_grad()
    return ddp


def shard(model: GPT, world: World, *, within_nodes: bool, dtype: torch.dtype, gradient_dtype: torch.dtype) -> None:
    """FSDP: each rank keeps some rows of every weight, and a block is put together, in `dtype`, only while it runs.

    `within_nodes` makes it HSDP: each node has the whole model, so only gradients cross the network.
    """
    if world.device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise UserError(f"torch {torch.__version__} can shard only on GPUs", "Upgrade torch, or use --parallel ddp")
    if within_nodes:
        sizes = [len(ranks) for ranks in world.ranks_by_node()]
        if len(set(sizes)) > 1:
            raise UserError(
                f"--parallel hsdp needs as many ranks on every node, and they have {', '.join(map(str, sizes))}",
                "Give each the same --nproc_per_node, or use --parallel fsdp",
            )
        mesh = init_device_mesh(world.device.type, (len(sizes), sizes[0]), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=gradient_dtype)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)


@torch.no_grad()
def materialise(model: GPT, device: torch.device) -> None:
    """Put the model on `device`. One from the meta device gets its first weights, or this rank's rows of them."""
    if not model.tokens.weight.is_meta:
        model.to(device)
        return
    model.to_empty(device=device)
    for parameter, (_, weight) in zip(model.parameters(), model.initial_weights(), strict=True):
        parameter.copy_(divide(weight, like=parameter))


def divide(tensor: Tensor, *, like: Tensor) -> Tensor:
    """This rank's rows of a `tensor` that all ranks have, if `like` is sharded. Nothing is sent."""
    if not isinstance(like, DTensor) or isinstance(tensor, DTensor) or tensor.dim() == 0:
        return tensor
    mesh = like.device_mesh
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, like.placements)


def norm_over_shards(norm: Tensor, *, like: DTensor) -> Tensor:
    """The norm of a whole, from that of this rank's rows."""
    square = norm.square()
    dist.all_reduce(square, group=like.device_mesh.get_group(like.device_mesh.ndim - 1))
    return square.sqrt()


@torch.no_grad()
def gather(model: GPT, world: World) -> GPT | None:
    """A sharded model put together on rank 0's CPU, since it may fit on no GPU. The other ranks help, and get None."""
    weights: dict[str, Any] = {}
    for name, part in model.state_dict().items():
        whole = part.full_tensor()
        if world.rank == 0:
            weights[name] = whole.cpu()
    if world.rank != 0:
        return None
    with torch.device("meta"):
        plain = GPT(model.config)
    plain.load_state_dict(weights, assign=True)
    return plain
