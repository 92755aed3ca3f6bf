"""Fine-tune GPT-2 124M, starting from its published weights.

By default it overfits one batch of Tiny Shakespeare. The ten losses are known, so this checks a cluster's arithmetic.

    python train_gpt2.py
    python train_gpt2.py --gpus 8 --walk_data --batch_size 64 --sequence_length 1024 --dtype bfloat16 --compile
"""

import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tiktoken import Encoding

from core import cli, corpus, gpt2_tokenizer, gpt2_weights, hardware, hub, log, replicas, token_files
from core.batches import Windows
from core.errors import UserError
from core.files import locked, sha256
from core.gpt2_tokenizer import END_OF_TEXT, NEW_DOCUMENT
from core.parallel import Parallelism
from core.run import Run
from core.sampling import generate
from core.trainer import Recipe, Trainer
from core.world import World

TRAIN_BIN, VAL_BIN = corpus.DATA / "gpt2/train.bin", corpus.DATA / "gpt2/val.bin"
VAL_TOKENS = 32768

PRESETS: cli.Presets = {"full": {}, "tiny": {}}  # the default run is already small enough for a CPU


def main(world: World, args: Namespace) -> None:
    recipe = Recipe(seed=args.seed, dtype=args.dtype, compile=args.compile, parallelism=Parallelism.from_flags(args))

    text = corpus.fetch(world, args.data)
    with world.patiently():
        tokenizer = gpt2_tokenizer.load(args.model)
        if world.leads_node:
            tokenize(tokenizer, text)

    def windows(name: str, path: Path) -> Windows:
        replicas.confirm(world, path)
        return Windows(world, name, token_files.read(path, llmc=True), args.sequence_length, args.batch_size, args.seed)

    val = windows("validation", VAL_BIN)
    train = windows("training", TRAIN_BIN) if args.walk_data else None

    with world.patiently():
        model = gpt2_weights.load(args.model)
    if args.sequence_length > model.config.context:
        raise UserError(f"{args.model} has only {model.config.context} positions", "Lower --sequence_length")
    trainer = Trainer(world, model, recipe)
    run = Run(trainer, args, args.checkpoint, vocabulary=hub.GPT2)
    model_bytes = sum(4 * parameter.numel() for parameter in model.parameters())
    log.metrics(model_mib=model_bytes // 2**20, optimizer_mib=2 * model_bytes // 2**20)  # AdamW keeps two moments

    with run.until(args.num_iterations) as steps:
        for step in steps:
            batch = train.consecutive(step) if train else val.consecutive(1)
            result = trainer.step(batch, args.learning_rate)
            memory = hardware.peak_memory_mib(world.device)
            log.metrics(step=step, loss=result.loss, grad_norm=result.grad_norm, **result.speed, memory_mib=memory)

    if train:
        val_loss = trainer.evaluate(val.consecutive(i + 1) for i in range(args.eval_batches))
        log.metrics(step=trainer.steps_done, val_loss=val_loss)
    if not args.skip_test and (whole := trainer.whole_model()):
        ids = generate(whole, [END_OF_TEXT], 16, temperature=1.0, top_k=40, seed=args.seed)
        log.say("sample:\n" + tokenizer.decode(ids))


def tokenize(tokenizer: Encoding, text: Path) -> None:
    """Write the token files as llm.c does: a document ends at each blank line, and starts with end-of-text."""
    with locked(TRAIN_BIN):
        sources = {"text": sha256(text)}
        fault = token_files.fault(TRAIN_BIN, sources) or token_files.fault(VAL_BIN, sources)
        if not fault:
            return
        log.note(f"a token file in {TRAIN_BIN.parent} is {fault}: tokenizing {text}")
        pieces = (piece.replace("\n\n", "\n\n" + NEW_DOCUMENT) for piece in corpus.pieces(text))
        tokens = gpt2_tokenizer.encode(tokenizer, itertools.chain([NEW_DOCUMENT], pieces))
        val, train = token_files.split_at(tokens, VAL_TOKENS)
        token_files.write(VAL_BIN, val, sources, llmc=True)
        token_files.write(TRAIN_BIN, train, sources, llmc=True)


def restart_under_torchrun(ranks: int) -> NoReturn:
    # A launcher's PET_* variables would make torchrun wait for other nodes.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    os.execve(sys.executable, [sys.executable, *torchrun, "--", *sys.argv], environment)


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_training_flags(parser, PRESETS, dtype="float32", checkpoint_every=1000)
    cli.add_parallel_flags(parser)
    length = cli.number(int, "a whole number from 1 to 1024", lambda value: 1 <= value <= 1024)
    flag = parser.add_argument
    flag("--data", help="a text file, .tgz or URL, instead of Tiny Shakespeare")
    flag("--model", default=hub.GPT2, help="a GPT-2 model on the Hugging Face Hub, or a folder that holds one")
    flag("--checkpoint", type=Path, default="ckpt/gpt2.pt", help="where each node saves")
    flag("--num_iterations", type=cli.count, default=10, help="optimiser steps")
    flag("--batch_size", type=cli.count, default=4, help="global: it is split over the ranks")
    flag("--sequence_length", type=length, default=64, help="tokens in a window")
    flag("--learning_rate", type=cli.positive, default=1e-4, help="constant")
    flag("--walk_data", action="store_true", help="walk the training data instead of overfitting one batch")
    flag("--eval_batches", type=cli.count, default=8, help="in the validation that ends --walk_data")
    flag("--skip_test", action="store_true", help="print no sample at the end")
    flag("--gpus", type=cli.count, default=1, help="ranks to start on this machine, when not under torchrun")
    return cli.parse(parser, PRESETS, argv)


if __name__ == "__main__":
    arguments = parse_args()
    if arguments.gpus > 1 and "RANK" not in os.environ:
        restart_under_torchrun(arguments.gpus)
    cli.launch(main, arguments)
