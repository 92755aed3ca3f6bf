"""The four examples, each as a command for a run of seconds."""

from dataclasses import dataclass

import torch

SHAPE = "--preset tiny --layers 1 --heads 2 --width 16 --context 8"

# train.py, for any number of ranks up to four. Like a Workload, it never leaves its warm-up.
TRAIN = f"train.py {SHAPE} --feed_forward 32 --global_batch_size 12 --log_every 1"
TRAIN += " --learning_rate 2000 --warmup_steps 1000000"
CHECKPOINT, SHARDS = "ckpt/shakespeare_transformer.pt", "ckpt/shards/shakespeare_transformer"


@dataclass
class Workload:
    command: str  # it never leaves its warm-up, so a short run's learning rates are the start of a long one's
    steps_flag: str
    checkpoint: str
    batch_is_global: bool = False
    dropout: str = "--dropout 0.2"

    def __call__(self, steps, *, ranks, flags=""):
        """The command for a global batch of 6."""
        batch = 6 if self.batch_is_global else 6 // ranks
        return f"{self.command} {self.steps_flag} {steps} --batch_size {batch} {flags}"


def saved(job, workload, node=0):
    return torch.load(job.folders[node] / workload.checkpoint, weights_only=True)


def merged(start, job):
    """The ordinary file that the nodes of a finished TRAIN job make of its shards."""
    start(f"merge_shards.py {SHARDS}", *dict.fromkeys(folder.name for folder in job.folders)).succeeds()
    return torch.load(job.folders[0] / CHECKPOINT, weights_only=True)
