"""Results, on stdout: JSON, lines and tables."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence

from spin.cli.terminal import has_colour, plain


def print_json(value: object, one_line: bool = False) -> None:
    def encode(item: object) -> object:
        if dataclasses.is_dataclass(item):
            return vars(item)
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        return item.isoformat(timespec="milliseconds") if hasattr(item, "isoformat") else str(item)

    print(json.dumps(value, default=encode, indent=None if one_line else 2))


def print_line(text: str) -> None:
    print(plain(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns, never wrapped or cut, so that they can be piped."""
    import click

    table = [list(header), *([plain(str(cell)).expandtabs() for cell in row] for row in rows)]
    widths = [max(map(_width, column)) + 2 for column in zip(*table, strict=True)]
    first, *rest = (
        "".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in table
    )
    print(click.style(first, bold=True) if has_colour(sys.stdout) else first, *rest, sep="\n")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
