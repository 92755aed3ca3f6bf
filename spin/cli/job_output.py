"""Printing a job's output, as `run`, `task` and `logs` do."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from spin.cli import terminal
from spin.cli.prefixer import Prefixer

if TYPE_CHECKING:
    from spin.jobs.job import Job
    from spin.jobs.logs import LogBlock


def folded_on_a_terminal(set_name: str, job: Job, blocks: Iterable[LogBlock]) -> Iterable[LogBlock]:
    if not sys.stdout.isatty():
        return blocks
    from spin.cli.folding import folded

    return folded(blocks, f"`spinctl logs {set_name} {job.id} --no-fold` shows all")


def print_lines(blocks: Iterable[LogBlock], show_ranks: bool) -> None:
    prefix = Prefixer(terminal.has_colour(sys.stdout))
    previewed: dict[tuple[str, int | None], bytes] = {}
    for block in blocks:
        data, source = block.data, (block.node, block.rank)
        if block.preview:
            previewed[source] = data
        elif source in previewed:
            data = data.removeprefix(previewed.pop(source))  # the line ended just as it was shown
        if data:
            _write(prefix(block.node, data, block.rank if show_ranks else None))


def print_raw(blocks: Iterable[LogBlock]) -> None:
    for block in blocks:
        _write(block.data)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
