"""Results, on stdout: JSON, tables, and what commands on nodes printed."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Sequence

from spin.cli.terminal import has_colour, plain

# Every escape sequence and control character but colours, tab and newline: they could retitle or rewrite the terminal.
_UNSAFE = (
    rb"(\x1b\[[0-9;:]*m)"
    rb"|\x1b\[[0-?]*[ -/]*[@-~]?"
    rb"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    rb"|\x1b[ -/]*[0-~]?"
    rb"|[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]"
)
_SUSPECT = bytes([*range(9), *range(11, 32), 0x7F, 0xC2])
_COLOURS = (36, 33, 35, 32, 34)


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
    table = [list(header), *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in table) for column in range(len(header))]
    for number, row in enumerate(table):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        print(f"\x1b[1m{line}\x1b[0m" if number == 0 and has_colour(sys.stdout) else line)


def harmless(lines: bytes) -> bytes:
    if len(lines.translate(None, _SUSPECT)) == len(lines):
        return lines
    while (cleaned := re.sub(_UNSAFE, rb"\1", lines)) != lines:  # a removal may join two halves into something new
        lines = cleaned
    return lines


class Prefixer:
    """Puts each line behind `[node name] `."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._prefixes: dict[str, bytes] = {}

    def __call__(self, name: str, lines: bytes) -> bytes:
        if name not in self._prefixes:
            colour = _COLOURS[len(self._prefixes) % len(_COLOURS)]
            self._prefixes[name] = (f"\x1b[0;{colour}m[{name}]\x1b[0m " if self._colour else f"[{name}] ").encode()
        prefix, lines = self._prefixes[name], harmless(lines).removesuffix(b"\n")
        reset = b"\x1b[0m" if self._colour and b"\x1b" in lines else b""
        return b"".join([prefix, lines.replace(b"\n", b"\n" + prefix), reset, b"\n"])
