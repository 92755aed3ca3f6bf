"""The ranks of a job, and what they say to each other apart from gradients.

Every method is a collective: all ranks call it, in the same order. Plain `python` is a world of one.
"""

import functools
import gc
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist

# The optimiser imports this module anyway, and its default arguments capture the process group if there is one by then.
# The group's threads would outlive `leave`, and now and then abort a finished run as the interpreter exits.
import torch.distributed.nn

from core.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    group: dist.ProcessGroup | None = None  # None for all the job's ranks

    @property
    def leads_node(self) -> bool:
        """Nodes share no disk, so one rank on each does the writing."""
        return self.local_rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T | None, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=source)
        return cast(T, box[0])

    def sum(self, value: float | torch.Tensor) -> float:
        total = torch.as_tensor(value).to(self.device, torch.float64, copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total.item()

    def any(self, flag: bool) -> bool:
        return self.sum(flag) > 0

    def any_later(self, flag: bool) -> Callable[[], bool]:
        """Like `any`, but only the function that it returns waits for the network."""
        total = torch.tensor(float(flag), device=self.device)
        work = dist.all_reduce(total, group=self.group, async_op=True) if self.size > 1 else None

        def answer() -> bool:
            if work:
                work.wait()
            return total.item() > 0

        return answer

    def ranks_by_node(self) -> list[range]:
        firsts = [rank for rank, leads in enumerate(self.gather(self.leads_node)) if leads]
        return [range(first, end) for first, end in zip(firsts, [*firsts[1:], self.size], strict=True)]

    def my_node(self) -> tuple[int, "World"]:
        """This node's number, and the world of its ranks alone."""
        nodes = self.ranks_by_node()
        number = next(number for number, ranks in enumerate(nodes) if self.rank in ranks)
        groups = [dist.new_group(list(ranks)) if len(ranks) > 1 else None for ranks in nodes]  # all must make each
        return number, replace(self, rank=self.local_rank, size=len(nodes[number]), group=groups[number])

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks to finish the block; if it fails on one, fail on all, so that none is left waiting.

        The block itself must hold no collective, since a rank that fails would skip it.
        """
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
        except OSError as error:
            failure = UserError(str(error), "Check the path and its permissions")
        failures = self.gather(failure)
        for rank, error_there in enumerate(failures):
            if error_there:
                where = "" if all(failures) else f"on rank {rank}, "
                raise UserError(where + error_there.cause, error_there.next_step)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """`together`, for work that may outlast the usual timeout of a collective: 10 minutes on NCCL, 30 on gloo."""
        with (_patient(self) if self.size > 1 else self).together():
            yield


@functools.cache
def _patient(world: World) -> World:
    """Kept until `leave`. In torch 2.6, freeing a gloo group just after a collective can deadlock."""
    patient = replace(world, group=dist.new_group(timeout=timedelta(days=7)))
    patient.gather(None)  # NCCL connects at the first use, with a timeout of its own
    return patient


def join() -> World:
    """Meet the other ranks that torchrun started, if it did."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    on_gpu = torch.cuda.is_available()
    if on_gpu and local_rank >= (gpus := torch.cuda.device_count()):
        raise UserError(f"this node has more ranks than its {gpus} GPU(s)", f"Pass --nproc_per_node={gpus} to torchrun")

    world = World(rank, size, local_rank, torch.device(f"cuda:{local_rank}" if on_gpu else "cpu"))
    if on_gpu:
        torch.cuda.set_device(world.device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        _share_cores(world)
    return world


def leave() -> None:
    if dist.is_initialized():
        _patient.cache_clear()
        gc.collect()  # a DDP model in a reference cycle would keep the group alive too
        dist.destroy_process_group()


def _share_cores(world: World) -> None:
    """Nodes may be containers on one machine. If each took every core, their threads would spin against each other."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    machine = boot_id.read_text() if boot_id.exists() else socket.gethostname()
    neighbours = world.gather(machine).count(machine)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
