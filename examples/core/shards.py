"""Checkpoints of runs whose ranks hold different state. They stand in for <name>.pt.

    shards/<name>/step<i>-<random>/     one save. The suffix keeps it apart from an earlier attempt's at that step.
        __<rank>_0.distcp, .metadata    the Trainer's state, as torch.distributed.checkpoint stores it
        index.pt                        a checkpoint's other fields, and `files`. Every node writes it, last of all.

An entry of the state that differs between nodes or ranks has several copies: `model`, `model@1`, `model@2`...
"""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from core import replicas
from core.checkpoint import Checkpoint
from core.errors import UserError
from core.world import World

INDEX = "index.pt"
Copies = Mapping[str, int]  # entries of the state, and which copy of each is this rank's

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # plain `python` is a world of one


def folder_for(path: Path) -> Path:
    """One folder holds the shards of all the checkpoints beside it, so that spin.yaml can name them at once."""
    return path.parent / "shards" / path.name.removesuffix(".pt")


def indexes(folder: Path) -> list[Path]:
    return list(folder.glob(f"step*/{INDEX}"))


def write(save: Path, state: Checkpoint, copies: Copies, group: ProcessGroup | None) -> Callable[[], list[str]]:
    """Copy this rank's part and begin to write it. What is returned waits for all ranks, and names their files."""
    flat = dict(_flatten({_copy_name(entry, copy): state[entry] for entry, copy in copies.items()}))
    writing: Any = state_dict_saver.async_save(flat, storage_writer=FileSystemWriter(save), process_group=group)

    def written() -> list[str]:
        try:
            pieces = writing.result().storage_data.values()
        except CheckpointException as error:
            raise UserError(
                f"cannot write {save}: {_first_failure(error)}", "Check the path and the free space"
            ) from error
        return sorted({".metadata", *(piece.relative_path for piece in pieces)})

    return written


def collect(world: World, save: Path, files: list[str]) -> None:
    """Put all of a save's files on every node. A collective."""
    held = world.gather({name for name in files if (save / name).is_file()})
    if lost := set(files).difference(*held):
        raise UserError(
            f"{save} lacks {', '.join(sorted(lost))}, which other nodes wrote",
            "Include those nodes or copy their files here. To do without this save, remove its folder on every node",
        )
    for name in files:
        holders = [name in names for names in held]
        if not all(holders):
            replicas.send(world, save / name, source=holders.index(True), wanted=not holders[world.rank])


def load(world: World, save: Path, copies: Copies, like: torch.Tensor | None = None) -> dict[str, Any]:
    """Those of the entries that the save has, sharded as `like` is, whichever way they were. A collective.

    A node or rank that has no copy of its own there, because there were fewer, gets the first.
    """
    with world.together():
        try:
            stored = FileSystemReader(save).read_metadata().state_dict_metadata
        except (EOFError, pickle.UnpicklingError) as error:
            raise UserError(f"{save} is damaged ({error})", "Move it away") from error
    names = {key.partition("/")[0] for key in stored}
    entries = {own if (own := _copy_name(entry, copy)) in names else entry: entry for entry, copy in copies.items()}
    flat = {key: _empty(described, like) for key, described in stored.items() if key.partition("/")[0] in entries}
    try:
        state_dict_loader.load(flat, storage_reader=FileSystemReader(save))
    except CheckpointException as error:
        raise UserError(f"{save} is damaged ({_first_failure(error)})", "Move it away") from error
    return {entries[name]: value for name, value in _unflatten(flat).items()}


def _copy_name(entry: str, copy: int) -> str:
    return f"{entry}@{copy}" if copy else entry


def _empty(described: Any, like: torch.Tensor | None) -> torch.Tensor | None:
    if not isinstance(described, TensorStorageMetadata):
        return None  # a plain value, which loading replaces
    size, dtype = described.size, described.properties.dtype
    if isinstance(like, dtensor.DTensor) and size:
        return dtensor.empty(size, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)
    return torch.empty(size, dtype=dtype)


def _flatten(state: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}/")
        else:  # DCP would take a list apart
            yield f"{prefix}{key}", tuple(value) if isinstance(value, list) else value


def _unflatten(flat: dict[str, Any]) -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    for key, value in flat.items():
        *parents, last = (int(part) if part.isdigit() else part for part in key.split("/"))
        level = state
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = list(value) if isinstance(value, tuple) else value
    return state


def _first_failure(error: CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"on rank {rank}, {getattr(cause, 'strerror', None) or str(cause).partition(chr(10))[0]}"
