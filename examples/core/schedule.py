"""The learning rate at each step."""

import math


def warmup_cosine(step: int, *, peak: float, floor: float, warmup: int, total: int) -> float:
    """Rise in a line to `peak` at step `warmup`, then fall along a cosine to `floor` at `total`. Steps count from 1."""
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup) / (total - warmup)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2


def warmup_hold_decay(step: int, *, peak: float, floor: float, warmup: int, total: int) -> float:
    """Rise in the same way, stay at `peak`, and fall in a line over the last 60% of the steps."""
    if step <= warmup:
        return peak * step / warmup
    return floor + (peak - floor) * min(1, (total + 1 - step) / (0.6 * total))


SCHEDULES = {"cosine": warmup_cosine, "hold": warmup_hold_decay}
