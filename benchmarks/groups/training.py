"""The training examples. Set TINY_SHAKESPEARE to its path, or they train on the corpus that they find themselves."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .. import scratch
from ..lab import PROGRAMS, Lab, Link
from ..registry import benchmark
from ..rows import MB, Row, at_most, ratio_at_least, ratio_at_most
from ..sampling import check

EXAMPLES = Path(__file__).parents[2] / "examples"
SEEDS = (101, 102, 103)  # none was used in tuning
NANOGPT_CPU_LOSS = 1.914  # at its default seed
SLOW_LINK = Link("slow", rate=100, delay=10, between_nodes=True)
STEPS = 300
LOCAL_STEPS = "--sync_every 25 --compress bf16"
MORE_STEPS = 450  # for local steps to reach DDP's loss


class Finished(NamedTuple):
    seconds: float
    megabytes: float  # of memory, or on the wire
    output: str

    def last(self, key):
        return float(re.findall(rf"\b{key}=(\S+)", self.output)[-1])

    def typical(self, key):
        return median(map(float, re.findall(rf"\b{key}=(\S+)", self.output)))


@benchmark("cpu", repeats=1)
def cpu(settings):
    """Tokens a second for three model shapes, against Hugging Face's GPT-2."""
    from .. import training  # which has the method, and runs by itself too

    logging.getLogger("transformers").setLevel(logging.ERROR)
    for name, shape in training.SHAPES.items():
        ours, theirs = zip(*(training.measure(shape) for _ in range(settings.repeats)), strict=True)
        yield Row(f"training, {name}", "tokens/s", ours, "transformers", theirs, ratio_at_least(training.TARGET))


@benchmark("speedrun", repeats=1)
def speedrun(settings):
    """`speedrun-cpu` with three seeds, and `nanogpt-cpu` with as many of them as there are repeats."""
    with scratch.folder() as folder:
        train = [EXAMPLES / "train.py", "--data", corpus(folder)]
        ours = [python(folder, *train, "--preset", "speedrun-cpu", "--seed", seed) for seed in SEEDS]
        theirs = [python(folder, *train, "--preset", "nanogpt-cpu", "--seed", s) for s in SEEDS[: settings.repeats]]

    def row(work, unit, figure, target, mine=ours):
        return Row(f"speedrun-cpu, {work}", unit, [*map(figure, mine)], "nanogpt-cpu", [*map(figure, theirs)], target)

    yield row("the whole command", "s", lambda run: run.seconds, ratio_at_most(0.3))
    yield row("size", "parameters", lambda run: run.last("parameters"), ratio_at_most(1))
    for seed, run in zip(SEEDS, ours, strict=True):
        yield row(f"val_loss, seed {seed}", "nats", lambda run: run.last("val_loss"), at_most(NANOGPT_CPU_LOSS), [run])


@benchmark("memory", repeats=1)
def memory(settings):
    """What each of 4 ranks holds of GPT-2 124M, with FSDP and with DDP."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=4"]

    def measure(**env):
        with scratch.folder() as folder:
            runs = [python(folder, *torchrun, PROGRAMS / "training_state.py", kind, **env) for kind in ("fsdp", "ddp")]
        fsdp, ddp = (json.loads(run.output.splitlines()[-1]) for run in runs)
        check(all(abs(a - b) < 1e-5 for a, b in zip(fsdp["losses"], ddp["losses"], strict=True)), f"{fsdp} and {ddp}")
        return fsdp, ddp

    # By default glibc keeps freed blocks of up to 32 MB, and FSDP frees one for every layer that it has gathered.
    usual, returning = measure(), measure(MALLOC_MMAP_THRESHOLD_="131072")
    for (fsdp, ddp), key, work, target in [
        (usual, "state", "weights, gradients and moments", ratio_at_most(0.35)),
        (usual, "peak", "peak", None),
        (returning, "peak", "peak, if malloc returns what is freed", None),
    ]:
        yield Row(f"FSDP, GPT-2 124M on 4 ranks: one's {work}", "MB", [fsdp[key] / MB], "DDP", [ddp[key] / MB], target)


@benchmark("local-steps", repeats=1, contenders=[(LOCAL_STEPS, STEPS), (LOCAL_STEPS, MORE_STEPS)], steps=STEPS)
@benchmark("compress", repeats=1, contenders=[("--compress bf16", 100), ("--compress powersgd", 100)], steps=100)
def slow_link(settings, contenders, steps):
    """A model of `nanogpt-cpu`'s size on two nodes with 100 Mbit/s and 10 ms between them, beside DDP."""
    with Lab.open(2, SLOW_LINK) as lab:
        shutil.copytree(EXAMPLES / "core", lab.project / "core", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(EXAMPLES / "train.py", lab.project)
        shutil.copy(corpus(lab.cluster.root), lab.project / "corpus.txt")
        lab.spin("push")
        lab.spin("run", "--all", "--", "python", "train.py", "--help")  # so that none is the first to start
        ddp = train_on(lab, "", steps // settings.shrink)
        runs = [train_on(lab, flags, count // settings.shrink) for flags, count in contenders]

    for (flags, count), run in zip(contenders, runs, strict=True):
        to_ddps_loss = count > steps  # the others show what equal steps give
        for what, unit, figure, limit in [
            ("val_loss", "nats", lambda run: run.last("val_loss"), 1),
            ("the whole command", "s", lambda run: run.seconds, 0.33),
            ("sent by both nodes", "MB", lambda run: run.megabytes, 0.05),
            ("network_wait", "of a step", lambda run: run.typical("network_wait"), None),
        ]:
            target = ratio_at_most(limit) if to_ddps_loss and limit else None
            yield Row(f"{flags}, {count} steps: {what}", unit, [figure(run)], f"DDP, {steps}", [figure(ddp)], target)


def train_on(lab, flags, steps):
    """The whole of `spinctl run`, from start-up to the last sample."""
    command = f"torchrun train.py --preset nanogpt-cpu --arch modern --data corpus.txt --seed {SEEDS[0]}"
    command += f" --steps {steps} --eval_every {steps} --warmup_steps 20 --log_every 1 {flags}"
    before = sum(map(lab.cluster.sent, lab.nodes))
    sample = lab.time_spin("run", "--all", "--", *command.split())
    return Finished(sample.seconds, (sum(map(lab.cluster.sent, lab.nodes)) - before) / MB, sample.stdout.read_text())


@benchmark("tokenize-gpt2", repeats=1, kind="gpt2")
@benchmark("tokenize-bpe", repeats=1, kind="bpe")
def tokenize(settings, kind):
    """Tokenizing 1 GB, beside 100 MB. Both are one text many times over."""
    with scratch.folder() as folder:
        text, large = corpus(folder), folder / "large.txt"
        python(folder, PROGRAMS / "tokenize_corpus.py", kind, text)  # trains or fetches the tokenizer
        copies = max(100 * MB // settings.shrink // text.stat().st_size, 1)
        runs = []
        for more in (copies, 9 * copies):
            with large.open("ab") as file:
                file.writelines([text.read_bytes()] * more)
            runs.append(python(folder, PROGRAMS / "tokenize_corpus.py", kind, large))
        work = f"tokenizing {large.stat().st_size / MB:,.0f} MB, {kind}"
    small, big = runs
    check(round(int(big.output.split()[-1]) / int(small.output.split()[-1]), 2) == 10, "tokens are missing")
    yield Row(f"{work}: the whole command", "s", [big.seconds], "a tenth of it", [small.seconds], ratio_at_most(10))
    yield Row(f"{work}: peak memory", "MB", [big.megabytes], "a tenth of it", [small.megabytes], ratio_at_most(10))


def corpus(folder):
    if path := os.environ.get("TINY_SHAKESPEARE"):
        return Path(path).resolve()
    fetch = "from core import corpus, world; print(corpus.fetch(world.World(), None))"
    return folder / python(folder, "-c", fetch).output.splitlines()[-1]


def python(folder, *arguments, **env):
    reading = folder / "stopwatch.json"
    argv = [sys.executable, "-I", "-S", PROGRAMS / "stopwatch.py", reading, sys.executable, *map(str, arguments)]
    env |= {"PYTHONPATH": str(EXAMPLES), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(argv, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    check(done.returncode == 0, f"{arguments} exited with {done.returncode}: {done.stderr[-2000:]}")
    measured = json.loads(reading.read_text())
    return Finished(measured["seconds"], measured["memory"] / MB, done.stdout)
