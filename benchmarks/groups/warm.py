"""From an edit, or a crash, to the next optimizer step on 2 far nodes, against rsync, ssh and torchrun by hand."""

import contextlib
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

from tests.agent.worker.warm.support import await_parents

from .. import peers, trees
from ..lab import FAR, PROGRAMS, Lab
from ..registry import benchmark
from ..rows import Row, ratio_at_most
from ..sampling import check, interleave

EXAMPLES = Path(__file__).parents[2] / "examples"
BY_HAND = "rsync, ssh, torchrun"
_BETWEEN_RUNS = 3.0
_DDP = "torchrun {flags} first_step.py"
# train.py prints no time, and only rank 0 prints. Its first loss is the mean over all ranks, after their step.
_EXAMPLE = (
    "rm -rf ckpt; torchrun {flags} train.py --preset tiny --steps 1 --warmup_steps 0 --data README.md | "
    'while read -r line; do case $line in "step=1 loss"*) echo stepped $(date +%s.%N) $(wc -c <train.py);; esac; done'
)


@contextlib.contextmanager
def filled_lab():
    with Lab.open(2, FAR) as lab:
        ignored = shutil.ignore_patterns("spin.yaml", ".*", "__pycache__", "data", "ckpt")
        shutil.copytree(EXAMPLES, lab.project, ignore=ignored, dirs_exist_ok=True)
        shutil.copy(PROGRAMS / "first_step.py", lab.project)
        (lab.project / "README.md").write_text((EXAMPLES / "README.md").read_text() * 4)
        lab.spin("push")
        peers.time_rsync(lab)
        yield lab


def with_spin(lab, command, *options):
    return lab.time_spin("run", "--warm", "--push", "--all", *options, "--", "sh", "-c", command.format(flags=""))


def by_hand(lab, command, flags=""):
    flags += f" --nnodes=2 --master_addr={lab.cluster.address(lab.nodes[0])}"
    setting = f"cd {peers.FOLDER}; export GLOO_SOCKET_IFNAME=eth0; "
    logins = [
        peers.ssh(node, setting + command.format(flags=f"{flags} --node_rank={rank}"))
        for rank, node in enumerate(lab.nodes)
    ]
    return lab.time(peers.shell(peers.rsync(lab), peers.in_parallel(logins)))


def warm_up(lab, command, *options):
    with_spin(lab, command, *options)
    await_parents(lab)


def last_step(output, script, count):
    reports = re.findall(r"stepped (\S+) (\d+)", output)
    check([int(size) for _, size in reports] == [script.stat().st_size] * count, f"the ranks said:\n{output}")
    check("starting cold" not in output, f"the run was not warm:\n{output}")
    return max(float(moment) for moment, _ in reports)


def time_edit(script, count, launch):
    time.sleep(_BETWEEN_RUNS)
    trees.add_line(script)
    sample = launch()
    return last_step(sample.stdout.read_text(), script, count) - (sample.began + time.time() - time.monotonic())


@benchmark("ddp", repeats=3, what="DDP with AdamW", command=_DDP)
@benchmark("transformers", repeats=3, what="with transformers", command=f"{_DDP} transformers")
@benchmark("example", repeats=3, what="examples/train.py", command=_EXAMPLE, script="train.py", count=1)
def edit(settings, what, command, script="first_step.py", count=2):
    """From an edit to the first optimizer step on every rank, with `run --warm --push`."""
    with filled_lab() as lab:
        warm_up(lab, command)
        ours, theirs = interleave(
            settings.repeats,
            lambda: time_edit(lab.project / script, count, lambda: with_spin(lab, command)),
            lambda: time_edit(lab.project / script, count, lambda: by_hand(lab, command)),
        )
    yield Row(f"edit to first step, `--warm`, 2 nodes, far: {what}", "s", ours, BY_HAND, theirs, ratio_at_most(0.25))


@benchmark("watch", repeats=3)
def watch(settings):
    """From a save to the first optimizer step on every rank, under `run --watch`, which stops the last job."""

    def read_run():
        output = ""
        while output.count("stepped") < 2:
            line = watcher.stdout.readline()
            check(line and "waiting for the next save" not in line, f"the job ended:\n{output}")
            output += line
        return output

    def time_save():
        time.sleep(_BETWEEN_RUNS)
        began = time.time()
        trees.add_line(script)
        return last_step(read_run(), script, 2) - began

    with filled_lab() as lab:
        script = lab.project / "first_step.py"
        warm_up(lab, _DDP)
        # By hand first, since those edits would set the watcher to work beside it.
        (theirs,) = interleave(settings.repeats, lambda: time_edit(script, 2, lambda: by_hand(lab, _DDP)))
        watcher = lab.start(
            "run", "--watch", "--all", "--", "torchrun", script.name, "forever", stderr=subprocess.STDOUT
        )
        read_run()
        (ours,) = interleave(settings.repeats, time_save)
        watcher.send_signal(signal.SIGINT)
        watcher.wait()
    yield Row(
        "save to first step, `run --watch` on a running job, 2 nodes, far",
        "s",
        ours,
        BY_HAND,
        theirs,
        ratio_at_most(0.25),
    )


@benchmark("crash", repeats=3)
def crash(settings):
    """From a worker's crash to the job's next step, against torchrun's own --max-restarts."""

    def recovery(sample):
        output = sample.stdout.read_text()
        [crashed], steps = (
            list(map(float, re.findall(rf"{event} ([\d.]+)", output))) for event in ("crashed", "stepped")
        )
        check(len(steps) == 4, f"the ranks said:\n{output}")
        return max(steps) - crashed

    with filled_lab() as lab:
        warm_up(lab, _DDP, "--restarts", "1")
        ours, theirs = interleave(
            settings.repeats,
            lambda: recovery(with_spin(lab, f"{_DDP} crash", "--restarts", "1")),
            lambda: recovery(by_hand(lab, f"timeout 60 {_DDP} crash", "--max-restarts=1")),
        )
    work = "a worker's crash to the next step, `--warm`, 2 nodes"
    yield Row(work, "s", ours, "torchrun --max-restarts", theirs, ratio_at_most(0.35))
