"""What commands on nodes printed, made safe for a terminal and labelled with the node."""

from __future__ import annotations

import re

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


def harmless(lines: bytes) -> bytes:
    if len(lines.translate(None, _SUSPECT)) == len(lines):
        return lines
    while (cleaned := re.sub(_UNSAFE, rb"\1", lines)) != lines:  # a removal may join two halves into something new
        lines = cleaned
    return lines


class Prefixer:
    """Puts each line behind `[node name] `, or `[node name rank 3] `."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._colours: dict[str, int] = {}

    def __call__(self, name: str, lines: bytes, rank: int | None = None) -> bytes:
        label = f"[{name}]" if rank is None else f"[{name} rank {rank}]"
        colour = self._colours.setdefault(name, _COLOURS[len(self._colours) % len(_COLOURS)])
        prefix = (f"\x1b[0;{colour}m{label}\x1b[0m " if self._colour else f"{label} ").encode()
        lines = harmless(lines).removesuffix(b"\n")
        reset = b"\x1b[0m" if self._colour and b"\x1b" in lines else b""
        return b"".join([prefix, lines.replace(b"\n", b"\n" + prefix), reset, b"\n"])
