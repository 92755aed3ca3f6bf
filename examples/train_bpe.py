"""Train a GPT on <dataset_name>.txt, with a SentencePiece BPE tokenizer of its own.

python train_bpe.py --preset tiny
torchrun --nproc_per_node=8 train_bpe.py --dataset_name books --model_dir ckpt/books
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch

from core import bpe, cli, corpus, log
from core.batches import Windows, split
from core.model import GPT, GPTConfig
from core.parallel import Parallelism
from core.run import Run
from core.schedule import warmup_cosine
from core.trainer import Recipe, Trainer
from core.world import World

DEFAULT_DATASET = "corpus"

# fmt: off
PRESETS: cli.Presets = {
    "full": {},
    "tiny": {
        "vocab_size": 1024, "layers": 2, "heads": 4, "width": 64, "context": 32, "dropout": 0.0, "batch_size": 8,
        "iters": 400, "learning_rate": 6e-3, "warmup_iters": 20, "eval_batches": 20, "dtype": "float32",
    },
}
# fmt: on


def main(world: World, args: Namespace) -> None:
    recipe = Recipe(
        seed=args.seed,
        dtype=args.dtype,
        compile=args.compile,
        optimizer=args.optimizer,
        betas=(0.9, 0.95),
        weight_decay=args.weight_decay,
        grad_clip=args.grad_clip,
        micro_batches=args.grad_accum_steps,
        parallelism=Parallelism.from_flags(args),
    )

    text = find_text(world, args.dataset_name)
    tokenizer = bpe.load_tokenizer(world, text, args.vocab_size)
    tokens = bpe.load_tokens(world, tokenizer, text, Path(f"{args.dataset_name}_tokenized.bin"), rebuild=args.tokenize)
    pieces = [tokenizer.id_to_piece(i) for i in range(len(tokenizer))]
    log.metrics(corpus=str(text), tokens=len(tokens), vocabulary=len(pieces))

    train_tokens, val_tokens = split(tokens)
    micro_batch = args.batch_size * world.size
    train = Windows(world, "training", train_tokens, args.context, micro_batch * args.grad_accum_steps, args.seed)
    val = Windows(world, "validation", val_tokens, args.context, micro_batch, args.seed)

    config = GPTConfig(
        vocab_size=len(pieces),
        context=args.context,
        width=args.width,
        heads=args.heads,
        layers=args.layers,
        feed_forward=args.expansion * args.width,
        dropout=args.dropout,
        arch=args.arch,
    )
    with torch.device("meta"):  # no memory yet: the whole may not fit
        model = GPT(config, args.seed)
    trainer = Trainer(world, model, recipe)
    run = Run(trainer, args, Path(f"{args.model_dir}.pt"), pieces, numbered=True)

    with run.until(args.iters) as steps:
        for step in steps:
            lr = args.learning_rate
            if not args.no_decay_lr:
                lr = warmup_cosine(step, peak=lr, floor=lr / 10, warmup=args.warmup_iters, total=args.iters)
            result = trainer.step(train.random(step), lr)

            if step % args.eval_every == 0 or step in (1, args.iters):
                val_loss = trainer.evaluate(val.random(i) for i in range(args.eval_batches))
                log.metrics(step=step, loss=result.loss, val_loss=val_loss, lr=lr, **result.speed)


def find_text(world: World, dataset_name: str) -> Path:
    """<dataset_name>.txt. So that the script runs as it comes, Tiny Shakespeare stands in for a missing corpus.txt."""
    name = f"{dataset_name}.txt"
    if dataset_name == DEFAULT_DATASET and not world.any(Path(name).exists()):
        log.say(f"there is no {name}: using the default corpus")
        return corpus.fetch(world, None)
    return corpus.fetch(world, name)


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_training_flags(parser, PRESETS, dtype="bfloat16", checkpoint_every=5000)
    cli.add_recipe_flags(parser)
    cli.add_parallel_flags(parser)
    flag = parser.add_argument
    flag("--dataset_name", default=DEFAULT_DATASET, help="train on <dataset_name>.txt")
    flag("--tokenize", action="store_true", help="make <dataset_name>_tokenized.bin even if it is up to date")
    flag("--vocab_size", type=cli.count, default=16384, help="for training tokenizer.model, if that is absent")
    flag("--model_dir", default="model", help="save <model_dir>_step<i>.pt on the way, and <model_dir>.pt at the end")
    flag("--iters", type=cli.count, default=40000, help="optimiser steps")
    flag("--batch_size", type=cli.count, default=12, help="windows per rank, in each micro-batch")
    flag("--grad_accum_steps", type=cli.count, default=2, help="micro-batches in each step")
    flag("--layers", type=cli.count, default=6, help="Transformer blocks")
    flag("--heads", type=cli.count, default=8, help="attention heads")
    flag("--width", type=cli.count, default=480, help="of the residual stream")
    flag("--expansion", type=cli.count, default=4, help="the hidden layer in each block is this many times wider")
    flag("--context", type=cli.count, default=1024, help="tokens in a window")
    flag("--dropout", type=cli.fraction, default=0.1, help="on embeddings, attention and residuals")
    flag("--learning_rate", type=cli.positive, default=1e-3, help="at its peak; it decays to a tenth of this")
    flag("--warmup_iters", type=cli.count_or_zero, default=400, help="of linear warm-up")
    flag("--no_decay_lr", action="store_true", help="hold the learning rate constant: no warm-up and no decay")
    flag("--weight_decay", type=cli.positive_or_zero, default=0.1, help="on matrices")
    flag("--grad_clip", type=cli.positive_or_zero, default=1.0, help="largest gradient norm; 0 turns it off")
    flag("--eval_every", type=cli.count, default=50, help="steps between loss lines")
    flag("--eval_batches", type=cli.count, default=50, help="in each validation")
    return cli.parse(parser, PRESETS, argv)


if __name__ == "__main__":
    cli.launch(main, parse_args())
