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
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Each column is one cell of many lines, which rich lays out five times as fast as many cells.
    columns = zip(header, *([plain(str(cell)).expandtabs() for cell in row] for row in rows), strict=True)
    table = Table.grid(padding=(0, 2))
    table.add_row(*(Text("\n".join(column), overflow="ignore") for column in columns))
    lines = Console(width=sys.maxsize, force_terminal=False).render_lines(table, pad=False)
    first, *rest = ("".join(segment.text for segment in line).rstrip() for line in lines)
    print(click.style(first, bold=True) if has_colour(sys.stdout) else first, *rest, sep="\n")
