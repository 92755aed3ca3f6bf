"""Cutting tokens into batches.

A step's global batch depends only on the seed and the step, and each rank takes a slice of it. So any number of ranks
trains on what one process would, and a resumed run on what an unbroken one would.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from core import seeds
from core.errors import UserError
from core.world import World

Tokens = NDArray[np.integer[Any]]
Batch = tuple[torch.Tensor, torch.Tensor]  # inputs and targets, both (B, T)


def split(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """90% for training and 10% for validation, before windows are cut, so that none straddles the two."""
    boundary = len(tokens) * 9 // 10
    return tokens[:boundary], tokens[boundary:]


class Windows:
    """Every run of `context` + 1 tokens in a split, and four ways to walk them. Steps count from 1."""

    def __init__(self, world: World, name: str, tokens: Tokens, context: int, global_batch: int, seed: int) -> None:
        if len(tokens) <= context:
            raise UserError(
                f"the corpus is too short: its {name} split has {len(tokens)} tokens, and a window needs {context + 1}",
                "Use a longer text or a shorter context",
            )
        if global_batch % world.size:
            raise UserError(
                f"a global batch of {global_batch} cannot be divided among {world.size} ranks",
                f"Use a multiple of {world.size}",
            )
        self.world, self.name, self.tokens = world, name, tokens
        self.context, self.global_batch, self.seed = context, global_batch, seed
        self.count = len(tokens) - context
        self.steps_per_epoch = -(-self.count // global_batch)
        self._epoch, self._order = -1, torch.empty(0)

    def random(self, step: int) -> Batch:
        """Windows drawn with replacement."""
        generator = seeds.generator(self.seed, self.name, step)
        return self._my_slice(torch.randint(self.count, (self.global_batch,), generator=generator))

    def shuffled(self, step: int) -> Batch:
        """Every window once an epoch, in a new order each time. An epoch's last batch is filled from its first."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = seeds.generator(self.seed, self.name, "epoch", epoch)
            self._epoch, self._order = epoch, torch.randperm(self.count, generator=generator)
        return self._my_slice(self._order[self._rows(index) % self.count])

    def consecutive(self, step: int) -> Batch:
        """Windows laid end to end from the first token, starting over when they run out."""
        whole_windows = (len(self.tokens) - 1) // self.context
        return self._my_slice(self._rows(step - 1) % whole_windows * self.context)

    def sweep(self) -> Iterator[Batch]:
        """This rank's part of one pass that predicts every token but the first exactly once."""
        whole_windows, tail = divmod(len(self.tokens) - 1, self.context)
        starts = torch.arange(whole_windows)[self.world.rank :: self.world.size] * self.context
        per_rank = self.global_batch // self.world.size
        for first in range(0, len(starts), per_rank):
            yield self._cut(starts[first : first + per_rank], self.context)
        if tail and self.world.rank == 0:
            yield self._cut(torch.tensor([whole_windows * self.context]), tail)

    def _rows(self, index: int) -> torch.Tensor:
        return index * self.global_batch + torch.arange(self.global_batch)

    def _my_slice(self, starts: torch.Tensor) -> Batch:
        return self._cut(starts.chunk(self.world.size)[self.world.rank], self.context)

    def _cut(self, starts: torch.Tensor, length: int) -> Batch:
        positions = starts.numpy()[:, None] + np.arange(length + 1)  # (B, T + 1)
        rows = torch.from_numpy(self.tokens[positions].astype(np.int64)).to(self.world.device)
        return rows[:, :-1], rows[:, 1:]
