"""Training speed of the examples' core against Hugging Face's GPT2LMHeadModel with default AdamW.

Both train the same shape, without dropout, on the same batch: in float32 on the CPU, or with --gpu in bfloat16 and
compiled. Their steps alternate, so that other load on the machine falls on both alike, and the medians are compared.
Run it as `python -m benchmarks.training`.
"""

import argparse
import io
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # a folder of scripts, not an installed package

from core import hardware
from core.batches import Batch
from core.model import GPT, GPTConfig
from core.trainer import Recipe, Trainer
from core.world import World

TARGET = 1.1
H100_GOAL = 400_000  # tokens a second
LEARNING_RATE = 1e-4
WARM_UP_STEPS = 2

Step = Callable[[], object]


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    layers: int
    heads: int
    width: int
    batch: int
    length: int
    timed_steps: int
    on_gpu: bool = False


SHAPES = {
    "nanogpt-cpu": Shape(vocab_size=65, layers=4, heads=4, width=128, batch=12, length=64, timed_steps=100),
    "bpe": Shape(vocab_size=16384, layers=6, heads=8, width=480, batch=1, length=1024, timed_steps=9),
    "gpt2-124m": Shape(vocab_size=50257, layers=12, heads=12, width=768, batch=4, length=64, timed_steps=9),
}
GPU_SHAPES = {
    "gpt2-124m": Shape(
        vocab_size=50257, layers=12, heads=12, width=768, batch=64, length=1024, timed_steps=30, on_gpu=True
    ),
}


def our_config(shape: Shape) -> GPTConfig:
    return GPTConfig(
        vocab_size=shape.vocab_size,
        context=shape.length,
        width=shape.width,
        heads=shape.heads,
        layers=shape.layers,
        feed_forward=4 * shape.width,
        bias=True,  # biases and the tanh make it GPT-2's architecture exactly
        tanh_gelu=True,
    )


def our_step(shape: Shape, batch: Batch) -> Step:
    recipe = Recipe(weight_decay=0.01, dtype="bfloat16" if shape.on_gpu else "float32", compile=shape.on_gpu)
    with redirect_stdout(io.StringIO()):
        trainer = Trainer(World(device=batch[0].device), GPT(our_config(shape)), recipe)
    return lambda: trainer.step(batch, LEARNING_RATE)


def their_step(shape: Shape, batch: Batch) -> Step:
    config = transformers.GPT2Config(
        vocab_size=shape.vocab_size,
        n_positions=shape.length,
        n_embd=shape.width,
        n_head=shape.heads,
        n_layer=shape.layers,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        use_cache=False,
    )
    model: torch.nn.Module = transformers.GPT2LMHeadModel(config).to(batch[0].device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=LEARNING_RATE)

    @torch.compile(disable=not shape.on_gpu)
    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(ids, labels=ids).loss  # it shifts the labels itself

    def step() -> float:
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=shape.on_gpu):
            loss = loss_of(batch[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # waits for the GPU

    return step


def measure(shape: Shape) -> tuple[float, float]:
    """Our tokens per second, and theirs."""
    rows = torch.randint(shape.vocab_size, (shape.batch, shape.length + 1), generator=torch.Generator().manual_seed(0))
    rows = rows.to("cuda" if shape.on_gpu else "cpu")
    batch = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    seconds: dict[Step, list[float]] = {our_step(shape, batch): [], their_step(shape, batch): []}
    for _ in range(WARM_UP_STEPS + shape.timed_steps):
        for step, times in seconds.items():
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
    ours, theirs = (batch[0].numel() / statistics.median(times[WARM_UP_STEPS:]) for times in seconds.values())
    return ours, theirs


def utilisation(shape: Shape, tokens_per_s: float, peak_flops: float) -> float:
    """MFU. Both models have one architecture, and so one count of operations."""
    with torch.device("meta"):
        model = GPT(our_config(shape))
    return tokens_per_s * hardware.flops_per_token(model, shape.length) / peak_flops


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="measure only this; may be repeated")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--gpu", action="store_true", help="GPT-2 124M at context 1024, on a GPU of 80 GB")
    args = parser.parse_args()
    if args.gpu and (args.shape or not torch.cuda.is_available()):
        parser.error("--gpu needs a GPU, and takes no --shape")
    shapes = GPU_SHAPES if args.gpu else SHAPES
    torch.set_num_threads(args.threads)
    logging.getLogger("transformers").setLevel(logging.ERROR)

    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    processor = torch.cuda.get_device_name() if args.gpu else f"{args.threads} thread(s)"
    print(f"{versions}, {processor}, load average {os.getloadavg()[0]:.1f}")
    print(f"{'shape':<12}{'ours tok/s':>12}{'theirs tok/s':>14}{'ratio':>8}")
    missed = False
    for name in args.shape or shapes:
        ours, theirs = measure(shapes[name])
        verdict = "" if ours >= TARGET * theirs else f"  below the target of {TARGET}"
        missed |= bool(verdict)
        print(f"{name:<12}{ours:>12.0f}{theirs:>14.0f}{ours / theirs:>8.2f}{verdict}", flush=True)
        if peak := hardware.peak_flops(torch.device("cuda" if args.gpu else "cpu")):
            our_mfu, their_mfu = (utilisation(shapes[name], speed, peak) for speed in (ours, theirs))
            print(f"{'  MFU':<12}{our_mfu:>12.1%}{their_mfu:>14.1%}")
        elif args.gpu:
            print("no MFU: this GPU's peak is not in PEAK_TFLOPS, in examples/core/hardware.py")
        if "H100" in processor and ours < H100_GOAL:
            print(f"below the goal of {H100_GOAL} tokens a second on an H100")
            missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
