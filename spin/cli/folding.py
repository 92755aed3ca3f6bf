"""Folding the noise of a failed job to single lines, for a person at a terminal. No I/O.

When one rank dies, every other prints a traceback about the lost connection, and every torchrun prints its own. The
first of each kind of error is shown whole, unless it only says that another process has gone.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spin.jobs.logs import LogBlock

_HEADER = b"Traceback (most recent call last):"
_NATIVE_FRAME = b"frame #"
_PREFIX = rb"(?:\[[A-Za-z_]{1,40}\d{1,9}\]:){1,2} ?|"  # from torch, and from torchrun --tee
_TORCHRUN = rb"torch\.distributed\.elastic\.\S*\.(ChildFailedError|SignalException)\b"
_LOST_PEER = (
    rb"(RuntimeError: .{0,200}?(?:gloo|NCCL)|torch\.distributed\.\w+:).{0,400}?"  # not the script's own connections
    rb"(Connection (closed|reset) by (remote )?peer|Broken pipe|[Ff]ailed to recv|remote process exited)"
)
_IN_SUMMARY = rb"\s|$|-{5}|\[\d+\]:|Failures:|Root Cause|.* FAILED$"
_ADDRESS = rb"0x[0-9a-f]+"
_MOST_HELD, _LONGEST_HOLD = 2000, 2.0  # lines and seconds; what takes longer is not a traceback being printed
_MOST_REMEMBERED = 1000


def folded(blocks: Iterable[LogBlock], hint: str) -> Iterator[LogBlock]:
    """`hint` says how to see everything. It is added to the first folded line."""
    folder = _Folder(hint)
    for block in blocks:
        yield from folder.feed(block)
    yield from folder.release(float("inf"))


class _Held:
    """The frames of one process, until it is clear what they belong to."""

    def __init__(self, block: LogBlock, is_native: bool) -> None:
        self.block, self.is_native = block, is_native
        self.lines: list[bytes] = []
        self.texts: list[bytes] = []  # without their prefixes

    def takes(self, text: bytes) -> bool:
        return len(self.lines) < _MOST_HELD and text.startswith(_NATIVE_FRAME if self.is_native else b" ")


class _Folder:
    def __init__(self, hint: str) -> None:
        self._hint = f"; {hint}"
        self._held: dict[tuple[str, int | None, bytes], _Held] = {}
        self._rules_left: dict[str, int] = {}  # on a node whose torchrun prints its summary, between two ===== rules
        self._first_shown_by: dict[int, tuple[str, int | None]] = {}  # by the hash of the frames

    def feed(self, block: LogBlock) -> Iterator[LogBlock]:
        yield from self.release(block.time - _LONGEST_HOLD)
        is_busy = self._held or block.node in self._rules_left
        if block.preview or not (is_busy or _HEADER in block.data or _NATIVE_FRAME in block.data):
            yield block
            return
        if lines := [kept for line in block.data.split(b"\n")[:-1] for kept in self._take(block, line)]:
            yield block._replace(data=b"\n".join(lines) + b"\n")
        yield from self.release(float("-inf"))

    def release(self, before: float) -> Iterator[LogBlock]:
        """Stop waiting for the rest of what began before a time, and of C++ frames, which no line ends."""
        for key in [key for key, held in self._held.items() if held.is_native or held.block.time < before]:
            held = self._held.pop(key)
            yield held.block._replace(data=b"\n".join(self._unless_repeated(held, b"")) + b"\n")

    def _take(self, block: LogBlock, line: bytes) -> list[bytes]:
        if block.rank is None and self._is_summary(block.node, line):
            return []
        start = (re.match(_PREFIX, line) or [b""])[0]
        key, text = (block.node, block.rank, start.rstrip()), line[len(start) :]
        shown = []
        if (held := self._held.get(key)) and not held.takes(text):
            del self._held[key]
            if not held.is_native:
                return self._judge(held, line, text)
            shown, held = self._unless_repeated(held, b""), None
        if held is None and (text == _HEADER or text.startswith(_NATIVE_FRAME)):
            held = self._held[key] = _Held(block, text != _HEADER)
        if held is None:
            return [*shown, line]
        held.lines.append(line)
        held.texts.append(text)
        return shown

    def _is_summary(self, node: str, line: bytes) -> bool:
        if node not in self._rules_left:
            return False
        is_rule = line.startswith(b"=====")
        is_inside = is_rule or (self._rules_left[node] == 1 and re.match(_IN_SUMMARY, line) is not None)
        self._rules_left[node] -= is_rule
        if not (is_inside and self._rules_left[node]):
            del self._rules_left[node]
        return is_inside

    def _judge(self, held: _Held, line: bytes, error: bytes) -> list[bytes]:
        """Return what to show of a traceback that ends with this line."""
        if launcher := re.match(_TORCHRUN, error):
            if launcher[1] == b"ChildFailedError":
                self._rules_left[held.block.node] = 2
            return [self._note(f"torchrun's own traceback ({launcher[1].decode()})")]
        if lost := re.match(_LOST_PEER, error):
            prefix = line[: len(line) - len(error)]
            return [prefix + self._note(f"a traceback about a lost peer ({lost[2].decode()})")]
        lines = self._unless_repeated(held, error.partition(b":")[0])
        return [*lines, line] if lines is held.lines else [line + b" " + lines[0]]

    def _unless_repeated(self, held: _Held, kind: bytes) -> list[bytes]:
        # Nodes may keep the same code in different folders.
        frames = re.sub(rb'File "[^"\n]*/|' + _ADDRESS, b"", b"\n".join([*held.texts, kind]))
        if len(self._first_shown_by) > _MOST_REMEMBERED:
            self._first_shown_by.clear()
        if (first := self._first_shown_by.get(hash(frames))) is None or len(held.lines) < 2:
            self._first_shown_by[hash(frames)] = held.block.node, held.block.rank
            return held.lines
        who = first[0] if first[1] is None else f"rank {first[1]}"
        return [self._note(f"the same {'C++ frames' if held.is_native else 'traceback'} as above, from {who}")]

    def _note(self, what: str) -> bytes:
        hint, self._hint = self._hint, ""
        return f"[folded: {what}{hint}]".encode()
