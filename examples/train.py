"""Train a character-level Transformer on Tiny Shakespeare, or on any text.

python train.py --preset tiny
python train.py --preset speedrun-cpu
torchrun --nproc_per_node=8 train.py --data book.txt
"""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from core import cli, corpus, log
from core.batches import Tokens, Windows, split
from core.model import GPT, GPTConfig
from core.parallel import Parallelism
from core.run import Run
from core.sampling import generate
from core.schedule import SCHEDULES
from core.trainer import Recipe, Trainer
from core.world import World

# fmt: off
NANOGPT_RECIPE = {
    "learning_rate": 1e-3, "min_learning_rate": 1e-4, "warmup_steps": 100, "beta2": 0.99, "weight_decay": 0.1,
    "grad_clip": 1.0, "no_bias": True, "eval_every": 250,
}
SPEEDRUN_RECIPE = {
    "arch": "modern", "optimizer": "muon", "schedule": "hold", "warmup_steps": 10,
    "beta2": 0.95, "no_bias": True,
}
PRESETS: cli.Presets = {
    "full": {},
    "tiny": {
        "layers": 2, "heads": 4, "width": 64, "feed_forward": 256, "context": 32, "dropout": 0.0, "batch_size": 24,
        "steps": 400, "learning_rate": 6e-3, "min_learning_rate": 6e-4, "warmup_steps": 20, "beta2": 0.99,
        "grad_clip": 1.0, "checkpoint_every": 100, "dtype": "float32",
    },
    "nanogpt-cpu": NANOGPT_RECIPE | {
        "layers": 4, "heads": 4, "width": 128, "feed_forward": 512, "context": 64, "dropout": 0.0,
        "global_batch_size": 12, "steps": 2000, "dtype": "float32",
    },
    "nanogpt": NANOGPT_RECIPE | {
        "layers": 6, "heads": 6, "width": 384, "feed_forward": 1536, "context": 256, "dropout": 0.2,
        "global_batch_size": 64, "steps": 5000,
    },
    "speedrun-cpu": SPEEDRUN_RECIPE | {
        "layers": 2, "heads": 2, "width": 64, "feed_forward": 256, "context": 64, "dropout": 0.0,
        "global_batch_size": 16, "steps": 320, "learning_rate": 1.5e-2, "weight_decay": 0.03, "dtype": "float32",
    },
    "speedrun": SPEEDRUN_RECIPE | {
        "layers": 6, "heads": 6, "width": 384, "feed_forward": 1536, "context": 256, "dropout": 0.2,
        "global_batch_size": 64, "steps": 1000, "learning_rate": 4e-3, "warmup_steps": 50, "weight_decay": 0.1,
        "grad_clip": 1.0, "eval_every": 100,
    },
}
# fmt: on


def main(world: World, args: Namespace) -> None:
    recipe = Recipe(
        seed=args.seed,
        dtype=args.dtype,
        compile=args.compile,
        optimizer=args.optimizer,
        betas=(0.9, args.beta2),
        weight_decay=args.weight_decay,
        grad_clip=args.grad_clip,
        parallelism=Parallelism.from_flags(args),
    )

    path = corpus.fetch(world, args.data)
    with world.patiently():
        alphabet, tokens = encode(path)
    log.metrics(corpus=str(path), characters=len(tokens), vocabulary=len(alphabet))

    global_batch = args.global_batch_size or args.batch_size * world.size
    train_tokens, val_tokens = split(tokens)
    train = Windows(world, "training", train_tokens, args.context, global_batch, args.seed)
    val = Windows(world, "validation", val_tokens, args.context, global_batch, args.seed)

    config = GPTConfig(
        vocab_size=len(alphabet),
        context=args.context,
        width=args.width,
        heads=args.heads,
        layers=args.layers,
        feed_forward=args.feed_forward,
        dropout=args.dropout,
        bias=not args.no_bias,
        arch=args.arch,
    )
    with torch.device("meta"):  # no memory yet: the whole may not fit
        model = GPT(config, args.seed)
    trainer = Trainer(world, model, recipe)
    run = Run(trainer, args, args.checkpoint, alphabet)

    def report(*, sample: bool) -> None:
        log.metrics(step=trainer.steps_done, val_loss=trainer.evaluate(val.sweep()))
        if sample:
            whole = trainer.whole_model()
            with world.patiently():
                if whole:
                    ids = generate(whole, [max(alphabet.find("\n"), 0)], 256, temperature=0.8, seed=args.seed)
                    log.say("sample:\n" + "".join(alphabet[i] for i in ids))

    schedule = SCHEDULES[args.schedule]
    last_step = args.steps or args.epochs * train.steps_per_epoch
    floor = args.min_learning_rate
    if floor is None:
        floor = 0.0 if args.schedule == "hold" else args.learning_rate
    with run.until(last_step) as steps:
        for step in steps:
            lr = schedule(step, peak=args.learning_rate, floor=floor, warmup=args.warmup_steps, total=last_step)
            result = trainer.step(train.shuffled(step), lr)

            if step % args.log_every == 0 or step in (1, last_step):
                log.metrics(step=step, loss=result.loss, lr=lr, **result.speed)
            ends_epoch = step % train.steps_per_epoch == 0
            if step < last_step and (ends_epoch or (args.eval_every and step % args.eval_every == 0)):
                report(sample=ends_epoch)
    report(sample=True)


def encode(path: Path) -> tuple[str, Tokens]:
    """The text's distinct characters in order, and the text as indices into them, usually of one byte each."""

    def code_points() -> Iterator[Tokens]:
        return (np.frombuffer(piece.encode("utf-32-le"), dtype="<u4") for piece in corpus.pieces(path))

    occurs = np.zeros(sys.maxunicode + 1, dtype=bool)
    for piece in code_points():
        occurs[piece] = True
    alphabet = "".join(map(chr, occurs.nonzero()[0]))
    index = (occurs.cumsum() - 1).astype(np.min_scalar_type(len(alphabet)))
    return alphabet, np.concatenate([index[piece] for piece in code_points()])


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_training_flags(parser, PRESETS, dtype="bfloat16", checkpoint_every=500)
    cli.add_recipe_flags(parser)
    cli.add_parallel_flags(parser)
    flag = parser.add_argument
    flag("--data", help="a text file, .tgz or URL, instead of Tiny Shakespeare")
    flag("--checkpoint", type=Path, default="ckpt/shakespeare_transformer.pt", help="where each node saves")
    flag("--epochs", type=cli.count, default=4, help="passes over all windows")
    flag("--steps", type=cli.count, help="optimiser steps, instead of --epochs")
    flag("--batch_size", type=cli.count, default=512, help="windows per rank")
    flag("--global_batch_size", type=cli.count, help="windows over all ranks, instead of --batch_size")
    flag("--layers", type=cli.count, default=4, help="Transformer blocks")
    flag("--heads", type=cli.count, default=4, help="attention heads")
    flag("--width", type=cli.count, default=512, help="of the residual stream")
    flag("--feed_forward", type=cli.count, default=1024, help="width of the hidden layer in each block")
    flag("--context", type=cli.count, default=256, help="characters in a window")
    flag("--dropout", type=cli.fraction, default=0.1, help="on embeddings, attention and residuals")
    flag("--no_bias", action="store_true", help="leave biases out of linear layers and norms")
    flag("--learning_rate", type=cli.positive, default=3e-4, help="at its peak")
    flag(
        "--min_learning_rate",
        type=cli.positive_or_zero,
        help="decay to this; by default hold decays to 0, and cosine not at all",
    )
    flag("--schedule", choices=SCHEDULES, default="cosine", help="hold: stay at the peak, then decay in a line")
    flag("--warmup_steps", type=cli.count_or_zero, default=0, help="of linear warm-up")
    flag("--beta2", type=cli.fraction, default=0.999, help="AdamW's second beta")
    flag("--weight_decay", type=cli.positive_or_zero, default=0.01, help="on matrices")
    flag("--grad_clip", type=cli.positive_or_zero, default=0.0, help="largest gradient norm; 0 turns it off")
    flag("--log_every", type=cli.count, default=10, help="steps between loss lines")
    flag("--eval_every", type=cli.count, help="steps between validations, besides one after each epoch")

    # A flag also beats a preset's other way of saying the same thing.
    args = cli.parse(parser, PRESETS, argv)
    parser.set_defaults(epochs=None, steps=None, batch_size=None, global_batch_size=None)
    typed = parser.parse_args(argv)
    if typed.epochs:
        args.steps = typed.steps
    if typed.batch_size:
        args.global_batch_size = typed.global_batch_size
    return args


if __name__ == "__main__":
    cli.launch(main, parse_args())
