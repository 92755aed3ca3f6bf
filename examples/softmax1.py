"""An A/B experiment: does attention that may attend to nothing give weights and activations lighter tails?

One arm weighs values by softmax, the other by softmax1(x)_i = exp(x_i) / (1 + sum_j exp(x_j)). All else is equal.

    python softmax1.py init
    torchrun softmax1.py train
    torchrun softmax1.py train --softmax1
    python softmax1.py sample --softmax1 --prompt ROMEO:
    python softmax1.py kurtosis
    python softmax1.py upload-weights --bucket my-bucket
"""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from core import checkpoint, cli, corpus, gpt2_tokenizer, hub, log, replicas, tails, token_files
from core.batches import Tokens, Windows
from core.errors import UserError
from core.files import locked, sha256
from core.model import GPT, GPTConfig
from core.run import Run
from core.sampling import generate
from core.schedule import warmup_cosine
from core.tracking import tracker
from core.trainer import Recipe, Trainer
from core.world import World

TRAIN_BIN, VAL_BIN = corpus.DATA / "softmax1/train.bin", corpus.DATA / "softmax1/val.bin"
OUT = Path("out/softmax1")
ARMS = {"softmax": OUT / "softmax.pt", "softmax1": OUT / "softmax1.pt"}

# fmt: off
PRESETS: cli.Presets = {
    "full": {},
    "tiny": {
        "layers": 2, "heads": 4, "width": 64, "context": 32, "dropout": 0.0, "batch_size": 4, "steps": 400,
        "learning_rate": 3e-3, "warmup_steps": 20, "eval_every": 50, "eval_batches": 16, "checkpoint_every": 100,
        "dtype": "float32",
    },
}
# fmt: on


def init(world: World, args: Namespace) -> None:
    """Tokenize the corpus into train.bin and val.bin."""
    path = corpus.fetch(world, args.data)
    with world.patiently(), locked(TRAIN_BIN):
        if world.leads_node:
            tokenizer, sources = gpt2_tokenizer.load(args.tokenizer), {"text": sha256(path)}
            boundary = sum(map(len, corpus.pieces(path))) * 9 // 10
            training, val = token_files.split_at(corpus.pieces(path), boundary)
            log.metrics(
                train_tokens=token_files.write(TRAIN_BIN, gpt2_tokenizer.encode(tokenizer, training), sources),
                val_tokens=token_files.write(VAL_BIN, gpt2_tokenizer.encode(tokenizer, val), sources),
            )


def train(world: World, args: Namespace) -> None:
    """Train one arm."""
    arm = "softmax1" if args.softmax1 else "softmax"
    training = Windows(world, "training", load_tokens(world, TRAIN_BIN), args.context, args.batch_size, args.seed)
    val = Windows(world, "validation", load_tokens(world, VAL_BIN), args.context, args.batch_size, args.seed)

    config = GPTConfig(
        vocab_size=gpt2_tokenizer.VOCAB_SIZE,
        context=args.context,
        width=args.width,
        heads=args.heads,
        layers=args.layers,
        feed_forward=4 * args.width,
        dropout=args.dropout,
        softmax1=args.softmax1,
    )
    recipe = Recipe(
        seed=args.seed, dtype=args.dtype, compile=args.compile, betas=(0.9, 0.99), weight_decay=0.1, grad_clip=1.0
    )
    trainer = Trainer(world, GPT(config, args.seed), recipe)
    run = Run(trainer, args, ARMS[arm], vocabulary=hub.GPT2)

    peak = args.learning_rate
    with tracker(run, project="softmax1", name=arm) as track, run.until(args.steps) as steps:
        for step in steps:
            lr = warmup_cosine(step, peak=peak, floor=peak / 10, warmup=args.warmup_steps, total=args.steps)
            result = trainer.step(training.random(step), lr)

            entry = {"step": step, "loss": result.loss}
            if step % args.eval_every == 0 or step == args.steps:
                entry["val_loss"] = trainer.evaluate(val.random(i) for i in range(args.eval_batches))
            if "val_loss" in entry or step % args.log_every == 0 or step == 1:
                run.history.append(entry)
                log.metrics(**entry, lr=lr, **result.speed)
                track(entry | {"lr": lr} | result.speed)


def sample(world: World, args: Namespace) -> None:
    """Continue a prompt with one arm's model."""
    arm = "softmax1" if args.softmax1 else "softmax"
    model = checkpoint.restore_model(checkpoint.load(ARMS[arm], mmap=True)).to(world.device)
    tokenizer = gpt2_tokenizer.load(args.tokenizer)
    prompt = tokenizer.encode_ordinary(args.prompt) or [gpt2_tokenizer.END_OF_TEXT]
    ids = generate(model, prompt, args.tokens, temperature=args.temperature, top_k=args.top_k, seed=args.seed)
    log.say(args.prompt + tokenizer.decode(ids))


def kurtosis(world: World, args: Namespace) -> None:
    """Compare the arms' tails in a table, and plot them beside the loss curves."""
    from core import comparison  # only this step needs matplotlib

    tokens, arms = load_tokens(world, VAL_BIN), []
    saved = {name: checkpoint.load(path, mmap=True) for name, path in ARMS.items()}
    if replace(checkpoint.config_of(saved["softmax"]), softmax1=True) != checkpoint.config_of(saved["softmax1"]):
        raise UserError("the arms' models differ in more than the softmax", "Train both with the same flags")
    for name, arm in saved.items():
        model = checkpoint.restore_model(arm)
        ids, _ = Windows(World(), "validation", tokens, model.config.context, args.batch_size, seed=0).consecutive(1)
        arms.append(comparison.Arm(name, arm["history"], tails.of_weights(model) | tails.of_activations(model, ids)))
        log.metrics(arm=name, steps_trained=arm["step"])
    log.say(comparison.table(arms))
    comparison.plot(arms, args.plot)
    log.say(f"saved {args.plot}")


def upload_weights(world: World, args: Namespace) -> None:
    """Upload both checkpoints to an S3-compatible bucket, at AWS_ENDPOINT_URL or AWS_ENDPOINT if one is set."""
    from core import s3  # only this step needs boto3

    if not args.bucket:
        raise UserError("no bucket is named", "Pass --bucket, or set S3_BUCKET")
    for path in ARMS.values():
        checkpoint.load(path, mmap=True)  # both must be sound before either is sent
    if world.rank == 0:
        for path in ARMS.values():
            s3.upload(path, args.bucket, args.prefix + path.name)


def load_tokens(world: World, path: Path) -> Tokens:
    """Map one of init's files. It is enough that one node has it."""
    for file in (path, token_files.receipt_path(path)):
        replicas.replicate(world, file)
    with world.together():
        if fault := token_files.fault(path):
            raise UserError(f"{path} is {fault}", "Run `python softmax1.py init`")
    return token_files.read(path)


STEPS = {"init": init, "train": train, "sample": sample, "kurtosis": kurtosis, "upload-weights": upload_weights}


def main(world: World, args: Namespace) -> None:
    STEPS[args.step](world, args)


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = cli.new_parser(__doc__)
    subparsers = parser.add_subparsers(dest="step", required=True)
    parsers = {
        name: subparsers.add_parser(
            name, help=step.__doc__, description=step.__doc__, formatter_class=cli.HelpFormatter
        )
        for name, step in STEPS.items()
    }
    for name in ("train", "sample"):
        parsers[name].add_argument("--softmax1", action="store_true", help="the softmax1 arm, not the softmax one")
    for name in ("init", "sample"):
        parsers[name].add_argument("--tokenizer", default=hub.GPT2, help="where GPT-2's vocab.json and merges.txt are")

    parsers["init"].add_argument("--data", help="a text file, .tgz or URL, instead of Tiny Shakespeare")

    cli.add_training_flags(parsers["train"], PRESETS, dtype="bfloat16", checkpoint_every=1000)
    flag = parsers["train"].add_argument
    flag("--steps", type=cli.count, default=100_000, help="optimiser steps")
    flag("--batch_size", type=cli.count, default=64, help="global: it is split over the ranks")
    flag("--layers", type=cli.count, default=6, help="Transformer blocks")
    flag("--heads", type=cli.count, default=6, help="attention heads")
    flag("--width", type=cli.count, default=768, help="of the residual stream")
    flag("--context", type=cli.count, default=256, help="tokens in a window")
    flag("--dropout", type=cli.fraction, default=0.2, help="on embeddings, attention and residuals")
    flag("--learning_rate", type=cli.positive, default=1e-3, help="at its peak; it decays to a tenth of this")
    flag("--warmup_steps", type=cli.count_or_zero, default=100, help="of linear warm-up")
    flag("--log_every", type=cli.count, default=10, help="steps between loss lines")
    flag("--eval_every", type=cli.count, default=250, help="steps between validations")
    flag("--eval_batches", type=cli.count, default=200, help="in each validation")

    flag = parsers["sample"].add_argument
    flag("--prompt", default="\n", help="the text to continue (default: %(default)r)")
    flag("--tokens", type=cli.count, default=100, help="how many to draw")
    flag("--temperature", type=cli.positive, default=0.8, help="lower is more predictable")
    flag("--top_k", type=cli.count, default=200, help="draw among this many of the likeliest tokens")
    flag("--seed", type=cli.count_or_zero, default=42, help="decides the draws")

    flag = parsers["kurtosis"].add_argument
    flag("--batch_size", type=cli.count, default=64, help="windows to measure activations on")
    flag("--plot", type=Path, default=OUT / "kurtosis.png", help="where to save the picture")

    flag = parsers["upload-weights"].add_argument
    flag("--bucket", default=os.environ.get("S3_BUCKET"), help="else taken from S3_BUCKET")
    flag("--prefix", default="softmax1/", help="put before each file's name")

    args = parser.parse_args(argv)
    if args.step == "train":
        cli.apply_preset(parsers["train"], PRESETS, args.preset)
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.launch(main, parse_args())
