"""What the device can do, and how much of it a run is using."""

import resource
import sys

import torch

from core import log
from core.model import GPT
from core.world import World

# Dense 16-bit TFLOP/s, by a part of the device's name. The first match counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def usable_dtype(name: str, world: World) -> str:
    """The same on all ranks, even if their GPUs differ. A collective."""
    on_gpu = world.device.type == "cuda"
    if name == "bfloat16" and world.any(on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)):
        log.say("a GPU has no bfloat16: using float16")
        return "float16"
    return name


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for part, tflops in PEAK_TFLOPS.items() if part in name), None)


def flops_per_token(model: GPT, length: int) -> int:
    """Forward and backward: 6 for each weight that is multiplied, plus attention's two products."""
    config = model.config
    only_looked_up = (config.vocab_size if config.modern else config.context) * config.width
    return 6 * (model.count_parameters() - only_looked_up) + 12 * config.layers * config.width * length


def peak_memory_mib(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) // 2**20
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident // (2**20 if sys.platform == "darwin" else 2**10)
