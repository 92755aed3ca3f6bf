"""Numbers in tables: rows under a header, or a name and a value in each row.

step | loss | acc              Epoch   GPU_mem   box_loss          | ep_rew_mean | 288 |
  10 | 2.31 | 0.4               1/40     2.06G      2.072
"""

from __future__ import annotations

import re
from typing import Sequence

from spin_agent.jobs.metrics import names, numbers
from spin_agent.jobs.metrics.layout import Field, Layout, place_of
from spin_agent.jobs.metrics.numbers import MARK
from spin_agent.shared.metrics import STEP_NAMES, normalise

_RULE = "|\u2502\u2503"
_SEPARATOR = re.compile(rf"[{_RULE}\t]|  ")
_RULED_CELL = re.compile(rf"[^{_RULE}\s](?:[^{_RULE}]*[^{_RULE}\s])?")
_SPACED_CELL = re.compile(r"\S+(?: [^\s\0]+)*")
_BAR = re.compile(r": +\0%.*")  # a table may be the label of a progress bar
_NAME_AND_VALUE = re.compile(rf"\s*[{_RULE}]\s*([^\W\d][\w./@-]*(?: [\w./@-]+)*)\s*[{_RULE}]\s*\0\s*(?:[{_RULE}]\s*)?")
_COLUMN = re.compile(r"[^\W\d][\w ./@()%-]{0,39}")


def header_of(shape: str) -> tuple[str, ...] | None:
    """The columns' names, if this is the header of a table about training."""
    cells = [cell[0] for cell in _cells(shape)] if _SEPARATOR.search(shape) else []
    if len(cells) < 2 or not all(map(_COLUMN.fullmatch, cells)):
        return None
    columns = tuple(map(normalise, cells))
    return columns if any(name in (*STEP_NAMES, "epoch") or names.is_quality(name) for name in columns) else None


def row_of(shape: str, header: Sequence[str]) -> Layout | None:
    if found := _NAME_AND_VALUE.fullmatch(shape):
        name = normalise(found[1])
        return Layout(() if name in names.COUNTERS else (Field(name, "", 1),), table="cell")
    cells = _cells(shape) if header else []
    if len(cells) != len(header) or not cells:
        return None
    fields, labels = {}, []
    for name, cell in zip(header, cells):
        ending = numbers.ending(cell[0], 1) if cell[0][0] == MARK else None
        if ending and not (ending.parts or ending.seconds) and ending.stop == len(cell[0]):
            fields[name] = Field(name, "", place_of(shape, cell.start()), ending.multiplier, ending.divisor)
        elif MARK not in cell[0] and re.match(r"\w", cell[0]) and cell[0] not in ("all", "No log"):
            labels.append(normalise(cell[0]))
    if 2 * len(fields) < len(cells) or any(re.search("[=:] ?\0", cell[0]) and cell[0][0] != MARK for cell in cells):
        return None
    step = next((fields.pop(name) for name in STEP_NAMES if name in fields), None)
    epoch, rank = fields.pop("epoch", None), fields.pop("rank", None)
    tagged = tuple(field._replace(tag="_".join(labels)) for field in fields.values())
    return Layout(tagged, step, epoch, rank, bool(_BAR.search(shape)), table="row")


def _cells(shape: str) -> list[re.Match[str]]:
    text = _BAR.sub("", shape)
    return list((_RULED_CELL if any(rule in text for rule in _RULE) else _SPACED_CELL).finditer(text))
