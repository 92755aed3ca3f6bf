"""Keeping ranks apart under `torchrun --tee`, where workers write to files and torchrun prints their lines."""

from __future__ import annotations

import io
import sys

from . import hook
from .imports import harmlessly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = "torch.distributed.elastic.multiprocessing"
_ranks: dict[str, int] = {}  # by the file that each writes to


def start() -> None:
    when_imported(f"{_PACKAGE}.api", _watch_workers)
    when_imported(f"{_PACKAGE}.tail_log", _watch_printing)


def _watch_workers(api: Any) -> None:
    start_workers = api.PContext.start

    def start(context: Any) -> Any:
        harmlessly(_note_ranks, context)
        return start_workers(context)

    api.PContext.start = start


def _note_ranks(context: Any) -> None:
    for files in (context.stdouts, context.stderrs):
        _ranks.update({path: int(context.envs[local_rank]["RANK"]) for local_rank, path in files.items()})


def _watch_printing(tail_log: Any) -> None:
    tail = tail_log.tail_logfile

    def tail_logfile(*args: Any, **options: Any) -> Any:
        try:
            shared = options["dst"]
            is_standard = shared in (sys.__stdout__, sys.__stderr__)
            pipe = is_standard and hook.load("output").own_pipe(shared.fileno(), _ranks[options["file"]])
        except Exception:  # a torch with other internals must still print
            pipe = None
        if not pipe:
            return tail(*args, **options)
        writing, spare = io.FileIO(pipe[0], "w"), io.FileIO(pipe[1])
        with spare, io.TextIOWrapper(writing, shared.encoding, shared.errors, write_through=True) as own:
            return tail(*args, **{**options, "dst": own})

    tail_log.tail_logfile = tail_logfile
