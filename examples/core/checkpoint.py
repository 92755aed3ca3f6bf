"""The checkpoint file: a dictionary of plain values and tensors, so it loads with `weights_only=True`.

format                          FORMAT
config, vocabulary              the fields of GPTConfig, and what its token ids mean
step, model, optimizer, scaler  the Trainer's state
options, history                the command line, and whatever the script recorded on the way
job, began                      SPIN_JOB_ID if there was one, and when the run took its first step
"""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from core import replicas
from core.errors import UserError
from core.files import atomic_write
from core.model import GPT, GPTConfig
from core.world import World

FORMAT = 1

Checkpoint = dict[str, Any]


def save(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as file:
        try:
            torch.save({"format": FORMAT, **checkpoint}, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch buries a full disk under its failure to close the file
                raise error.__context__ from None
            raise


def load(path: Path, *, mmap: bool = False) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}", "Train first, or check the path")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or is not a checkpoint", "Move it away") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("format"), int):
        raise UserError(f"{path} was not written by these scripts", "Move it away")
    if checkpoint["format"] > FORMAT:
        raise UserError(
            f"{path} has format {checkpoint['format']}, and this code reads up to format {FORMAT}",
            "Use the newer code that wrote it",
        )
    return checkpoint


def config_of(checkpoint: Checkpoint) -> GPTConfig:
    return GPTConfig(**checkpoint["config"])  # a field that an older checkpoint lacks has its default


def restore_model(checkpoint: Checkpoint) -> GPT:
    model = GPT(config_of(checkpoint))
    model.load_state_dict(checkpoint["model"])
    return model.eval()


def share_newest(world: World, candidates: Iterable[Path], job: str | None) -> Path | None:
    """Find the newest checkpoint on any node (of `job` alone, if given) and put it on every node.

    Newest means the furthest step of the latest run: a long run from last week does not beat today's short one.
    Shards beat the file that was merged from them, which lacks the ranks' own state.
    """
    mine = []
    with world.together():
        for path in filter(Path.exists, candidates):
            found = load(path, mmap=True)  # mapped, so the tensors are never read
            if job is None or found["job"] == job:
                mine.append((found["began"], found["step"], "files" in found, path))
    offers = world.gather(max(mine, default=None))
    newest = max(filter(None, offers), default=None)
    if newest is None:
        return None
    if any(offer != newest for offer in offers):
        replicas.send(world, newest[-1], source=offers.index(newest), wanted=offers[world.rank] != newest)
    return newest[-1]
