"""What the scripts' command lines have in common: presets, checked numbers, shared flags, and how errors end a run."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from core import log, termination
from core.errors import UserError
from core.parallel import Parallelism
from core.world import World, join, leave

Presets = Mapping[str, Mapping[str, object]]  # each one overrides some of the flags' defaults
Number = TypeVar("Number", int, float)


def number(kind: type[Number], description: str, is_valid: Callable[[Number], bool]) -> Callable[[str], Number]:
    def convert(text: str) -> Number:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {description}, not {text!r}")

    return convert


count = number(int, "a whole number above 0", lambda value: value > 0)
count_or_zero = number(int, "a whole number, 0 or more", lambda value: value >= 0)
positive = number(float, "a number above 0", lambda value: 0 < value < math.inf)
positive_or_zero = number(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
fraction = number(float, "a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1)


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=HelpFormatter)


def add_training_flags(parser: argparse.ArgumentParser, presets: Presets, *, dtype: str, checkpoint_every: int) -> None:
    flag = parser.add_argument
    flag("--preset", choices=presets, help="defaults for the other flags: full (shown here) on a GPU, tiny on a CPU")
    flag("--dtype", choices=["float32", "bfloat16", "float16"], default=dtype, help="weights stay float32")
    flag("--compile", action="store_true", help="use torch.compile")
    flag("--seed", type=count_or_zero, default=42, help="decides weights, batches, dropout and samples")
    flag("--checkpoint_every", type=count, default=checkpoint_every, help="steps between checkpoints")
    flag("--resume", action="store_true", help="continue from the newest checkpoint on any node")


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--arch", choices=["gpt2", "modern"], default="gpt2", help="modern: rotary, RMSNorm, QK-norm, squared ReLU")
    flag(
        "--optimizer",
        choices=["adamw", "muon"],
        default="adamw",
        help="muon: for the blocks' matrices; AdamW for the rest",
    )


def add_parallel_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("models larger than one GPU").add_argument
    flag("--parallel", choices=["ddp", "fsdp", "hsdp"], help="fsdp shards over all ranks, and hsdp within each node")
    flag("--activation_checkpointing", action="store_true", help="save memory by computing each block twice")
    flag = parser.add_argument_group("slow links").add_argument
    flag("--compress", choices=["bf16", "powersgd"], help="send gradients in 16 bits, or as low-rank factors")
    flag("--powersgd_rank", type=count, help="of those factors")
    flag("--sync_every", type=count, help="steps that each node takes alone, between outer steps (DiLoCo)")
    flag("--outer_lr", type=positive, help="learning rate of the outer steps")
    flag("--outer_momentum", type=fraction, help="their Nesterov momentum")
    parser.set_defaults(**asdict(Parallelism()))


def apply_preset(parser: argparse.ArgumentParser, presets: Presets, chosen: str | None) -> None:
    """Make a preset's values the parser's defaults, so that flags still win."""
    if chosen is None:
        chosen = "full" if torch.cuda.is_available() else "tiny"
        if chosen == "tiny":
            log.say("no GPU found: using --preset tiny")
    parser.set_defaults(preset=chosen, **presets[chosen])


def parse(parser: argparse.ArgumentParser, presets: Presets, argv: Sequence[str] | None) -> argparse.Namespace:
    apply_preset(parser, presets, parser.parse_args(argv).preset)
    return parser.parse_args(argv)


def launch(main: Callable[[World, argparse.Namespace], None], args: argparse.Namespace) -> NoReturn:
    """Run `main` as this process's rank, and exit. A UserError becomes one line and exit code 1."""
    exit_code = 0
    try:
        world = join()
        _require_same_flags(world, args)
        main(world, args)
        world.gather(None)  # rank 0 may still be sampling
    except UserError as error:
        where = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
        sys.stderr.write(f"error{where}: {error}\n")
        exit_code = 1
    except termination.Terminated:
        exit_code = termination.EXIT_CODE
    leave()
    sys.exit(exit_code)


def _require_same_flags(world: World, args: argparse.Namespace) -> None:
    """Ranks that disagree about, say, the number of steps would wait for each other for ever. Paths may differ."""
    mine = {name: value for name, value in vars(args).items() if name != "data" and not isinstance(value, Path)}
    first, *others = world.gather(mine)
    for rank, other in enumerate(others, start=1):
        for name, value in first.items():
            if other.get(name) != value:
                raise UserError(
                    f"--{name} is {value} on rank 0 and {other.get(name)} on rank {rank}",
                    "Run the same command on every node",
                )
