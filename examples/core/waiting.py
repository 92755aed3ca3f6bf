"""How much of a step goes by with nothing to compute, because other ranks' numbers have not come.

Traffic that is hidden behind arithmetic does not count. Waiting for a slower rank does.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from core.model import GPT


class WaitTimer:
    def __init__(self, device: torch.device, steps: int) -> None:
        """Shares are taken over the last `steps` steps."""
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []  # a wait's start, its end, the next one's start...
        self._recent: deque[tuple[float, float]] = deque(maxlen=steps)

    def start(self, *_: object) -> None:
        if len(self._marks) % 2 == 0:
            self._marks.append(self._now())

    def stop(self, *_: object) -> None:
        if len(self._marks) % 2 == 1:
            self._marks.append(self._now())

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    def begin_step(self) -> None:
        self._marks.clear()

    def end_step(self, seconds: float) -> float:
        """The share of time spent waiting. A GPU must have finished the step's work."""
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        waited = sum(start.elapsed_time(end) / 1000 if self._on_gpu else end - start for start, end in spans)
        self._recent.append((waited, seconds))
        all_waited, all_seconds = map(sum, zip(*self._recent, strict=True))
        return float(all_waited / all_seconds)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        # Python runs ahead of a GPU, so the GPU must read the clock.
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]


def time_replicated(model: GPT, timer: WaitTimer) -> None:
    """The embedding's gradient is the last to be computed. The rest of the backward pass is waiting."""
    model.tokens.weight.register_post_accumulate_grad_hook(timer.start)  # type: ignore[no-untyped-call]


def time_sharded(model: GPT, timer: WaitTimer) -> None:
    """FSDP waits in hooks at the edges of each block, in both passes. These go on either side of its own."""

    def entered(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        timer.stop()
        if inputs[0].requires_grad:
            inputs[0].register_hook(timer.start)  # type: ignore[no-untyped-call]

    def left(_: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(timer.stop)  # type: ignore[no-untyped-call]

    def leaving(_: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(timer.start)  # type: ignore[no-untyped-call]

    for module in (*model.blocks, model):
        module.register_forward_pre_hook(timer.start, prepend=True)
        module.register_forward_pre_hook(entered)
        module.register_forward_hook(leaving, prepend=True)
        module.register_forward_hook(left)
