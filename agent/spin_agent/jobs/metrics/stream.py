"""One stream's lines as numbers. What a line means can depend on those before it."""

from __future__ import annotations

import functools
import math
import re
import zlib
from typing import Iterator, Sequence

from spin_agent.jobs.metrics import headings, names, numbers, tables
from spin_agent.jobs.metrics.layout import Field, Layout, layout_of
from spin_agent.jobs.metrics.numbers import MARK
from spin_agent.shared.operations.jobs import SHARED

_LONGEST_LINE = 1 << 14
_USUAL_RANKS = 8  # on a node
_INDENTED = re.compile(r"^(?:\[rank\d+\]: ?)?(?:\s|Parameter Group)(?<!\]: )")
_OPENS_A_BLOCK = re.compile(r"[({]\s*$")
_NOTHING = Layout()


class Stream:
    """Its attributes are stored as JSON between readings."""

    def __init__(self, number: int, attempt: int) -> None:
        self.number, self.attempt = number, attempt
        self.step = self.epoch = math.nan  # the latest
        self.evaluation = ""  # the tag of the last line with numbers, if that was an evaluation's
        self._header: Sequence[str] = ()  # of the latest table
        self._lines_since_row = 0
        self._row = self._stride = math.nan  # the counter in the table's last row, and its longest advance
        self._block = ""  # in a "traceback", or in the "settings" that a printed object lists
        self._phase, self._indent = "", 0  # of the heading that holds for lines that are indented further

    def lines(self, data: bytes, wants_all: bool) -> Iterator[tuple[str, list[str], Layout]]:
        """Yield the lines that have numbers, or all: each with its parts, and their layout."""
        header, block, split, join = tuple(self._header), self._block, numbers.split, MARK.join
        phase, indent = self._phase, self._indent
        for line in numbers.lines(data):
            if not line or len(line) > _LONGEST_LINE:
                continue
            parts = split(line)
            layout, new_header, block, phase, indent = _judge(join(parts[::2]), header, block, phase, indent)
            if new_header:
                header, self._lines_since_row, self._row, self._stride = new_header, -1, math.nan, math.nan
            elif layout.table == "row" and not self._continues_table(parts, layout):
                layout = _NOTHING
            elif header and layout.table != "row":
                self._lines_since_row += 1
            if layout is not _NOTHING or wants_all:
                yield line, parts, layout
        self._header, self._block, self._phase, self._indent = header, block, phase, indent

    def rank_in(self, parts: list[str], layout: Layout) -> int:
        """The rank that a line says it is from, or -1."""
        if not isinstance(layout.rank, Field):
            return -1 if layout.rank is None else layout.rank
        rank = value_of(parts, layout.rank)
        is_credible = layout.is_rank_sure or (self.number == SHARED and rank < _USUAL_RANKS)
        return int(rank) if is_credible and rank.is_integer() else -1

    def _continues_table(self, parts: list[str], layout: Layout) -> bool:
        """After other text, a row belongs to the table only if its step follows on. It could be a matrix's."""
        counter = layout.step or layout.epoch
        row = value_of(parts, counter) if counter else math.nan
        advance, usual = row - self._row, self._row + 1 if math.isnan(self._stride) else self._stride
        is_first = math.isnan(self._row) and counter is not None
        if self._lines_since_row > 0 and not (is_first or 0 <= advance <= 2 * usual):
            return False
        if advance > 0 and not advance < self._stride:
            self._stride = advance
        self._row, self._lines_since_row = row, -1 if counter is None else 0  # -1 leaves room for a rule
        return True


def value_of(parts: list[str], field: Field) -> float:
    _, _, place, multiplier, divisor, more = field
    value = float(parts[place].replace(",", "")) * multiplier
    if divisor != 1:
        value = float(f"{value / divisor:.15g}")  # 88.44ms is 0.08844, not 0.08843999999999999
    for place, multiplier in more:
        value += (float(parts[place].replace(",", "")) if place else 1) * multiplier
    return value


@functools.lru_cache(maxsize=512)
def _judge(
    shape: str, header: tuple[str, ...], block: str, phase: str, indent: int
) -> tuple[Layout, tuple[str, ...] | None, str, str, int]:
    """What `_parse` finds, seen under the heading that holds, and the heading that holds after the line."""
    layout, new_header, block = _parse(shape, header, block)
    if phase and headings.indent_of(shape) <= indent:
        phase, indent = "", 0
    if not layout.fields:
        heading = headings.heading_of(shape)
        if heading and not (phase and heading[0] == headings.UNNAMED):
            phase, indent = heading
    elif phase:
        layout = headings.under(phase, layout)
    elif not (layout.step or layout.epoch) and headings.indent_of(shape):
        layout = layout._replace(is_listed=True)
    return layout, new_header, block, phase, indent


def _parse(shape: str, header: tuple[str, ...], block: str) -> tuple[Layout, tuple[str, ...] | None, str]:
    """A line's layout, its columns if it is a header, and the block that holds after it."""
    layout = _NOTHING
    if new_header := tables.header_of(shape):
        return layout, new_header, ""
    if not (block and _INDENTED.match(shape)):
        block = ""
    if block != "traceback" and MARK in shape:
        layout = tables.row_of(shape, header) or layout_of(shape)
    if block and not (layout.step or layout.epoch):
        layout = layout._replace(fields=tuple(field for field in layout.fields if names.is_quality(field.name)))
    if layout.fields or layout.step or layout.epoch:
        layout = layout._replace(form=zlib.crc32(re.sub(r"[\W\d]+", "", shape).encode()))
    else:
        layout = _NOTHING
    if "Traceback (most recent call last)" in shape:
        return layout, None, "traceback"
    return layout, None, block or ("settings" if _OPENS_A_BLOCK.search(shape) else "")
