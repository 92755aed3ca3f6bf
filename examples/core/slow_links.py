"""Sending less between nodes: smaller gradients, or none for many steps."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from core.world import World


def send_bfloat16(ddp: DistributedDataParallel) -> None:
    """Half the bytes."""

    # DDP knows torch's hook by its name, and refuses it where there is no NCCL, although gloo can add bfloat16 too.
    def hook(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        return bf16_compress_hook(group, bucket)

    ddp.register_comm_hook(ddp.process_group, hook)


class PowerSGD:
    """Sends each matrix's gradient as two thin factors, and adds what they miss to the next step's (Vogels, 2019).

    `ddp` must have one bucket. The hook starts collectives from callbacks, and those of several buckets could start in
    a different order on each rank.
    """

    MEMORIES = ("error_dict", "p_memory_dict", "q_memory_dict")

    def __init__(self, ddp: DistributedDataParallel, rank: int) -> None:
        self._rank, self._device = rank, ddp.device
        # The epsilon keeps a gradient of all zeros from becoming NaN.
        self._state = PowerSGDState(None, rank, start_powerSGD_iter=2, orthogonalization_epsilon=1e-8)
        ddp.register_comm_hook(self._state, powerSGD_hook)

    def state_dict(self) -> dict[str, Any]:
        memories = {name: getattr(self._state, name) for name in self.MEMORIES}
        return {"rank": self._rank, "iter": self._state.iter, **memories}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["rank"] == self._rank:  # otherwise the factors have other shapes, and it starts afresh
            self._state.iter = state["iter"]
            for name in self.MEMORIES:
                setattr(self._state, name, {key: each.to(self._device) for key, each in state.get(name, {}).items()})


class OuterOptimizer:
    """DiLoCo (Douillard, 2023). Each node trains alone for a round of steps. Then the mean of the nodes' changes serves
    as the gradient of one step of SGD with Nesterov momentum, from the weights that the round began with.
    """

    def __init__(self, world: World, model: nn.Module, *, lr: float, momentum: float, dtype: torch.dtype) -> None:
        self._world, self._parameters, self._dtype = world, list(model.parameters()), dtype
        self._agreed = parameters_to_vector(self._parameters).detach()  # the same on all nodes
        self._sgd = torch.optim.SGD([self._agreed], lr=lr, momentum=momentum, nesterov=momentum > 0)

    @torch.no_grad()
    def step(self) -> None:
        change = ((self._agreed - parameters_to_vector(self._parameters)) / self._world.size).to(self._dtype)
        if self._world.size > 1:
            dist.all_reduce(change)
        self._agreed.grad = change.float()
        self._sgd.step()
        self._sgd.zero_grad()
        pieces = torch.split(self._agreed, [parameter.numel() for parameter in self._parameters])
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            parameter.copy_(piece.view_as(parameter))

    def state_dict(self) -> dict[str, Any]:
        return {"agreed": self._agreed, "momentum": self._sgd.state_dict()["state"]}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After the model's. A checkpoint from a run without rounds has no state, and a round begins at its weights."""
        self._agreed.copy_(state["agreed"] if state else parameters_to_vector(self._parameters))
        self._sgd.load_state_dict(self._sgd.state_dict() | {"state": state.get("momentum", {})})
