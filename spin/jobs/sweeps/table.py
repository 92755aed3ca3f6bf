"""Reading trials from a CSV file, as spreadsheets and people save one. Every value stays text."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from spin.config.text import read_text
from spin.errors import UsageError
from spin_agent.shared.sweeps import Factor

_ONE_COLUMN = "\x1f"  # a delimiter that no file has
_DELIMITERS = ",;\t|" + _ONE_COLUMN
_SAMPLE = 50  # rows from which the delimiter and the header are found
_NUMBER = r"[-+]?[\d.,]*\d([eE][-+]?\d+)?"

Row = tuple[int, list[str]]  # its line in the file, and its cells


def read_table(path: Path, expected: Collection[str], warn: Callable[[str], None]) -> Factor:
    """`expected` are the command's placeholders. Where a file can be read in two ways, they decide."""
    text = read_text(path)
    stated = re.match(r'"?sep=(.)"?\n', text)  # Excel's way to name the delimiter
    text = "\n" + text[stated.end() :] if stated else text
    delimiter = stated[1] if stated else max(_DELIMITERS, key=lambda one: _fit(text, one, expected))
    rows = _rows(path, text, delimiter, skip_spaces=False)
    if not rows:
        raise UsageError(f"{path} is empty", "It needs a line that names the parameters, and then one for each trial.")
    start = _find_header(rows, expected)
    if any(cell.strip() and cell != cell.strip() for cell in rows[start][1]):  # typed as `lr, seed`, or in columns
        rows = [(line, [cell.strip() for cell in cells]) for line, cells in _rows(path, text, delimiter, True)]
    (header_line, names), body = rows[start], rows[start + 1 :]
    if start:
        warn(f"{path}: line {header_line} names the parameters; what is above it is left out")
    if not body or any(re.fullmatch(_NUMBER, name) for name in names):
        problem = "holds a number" if body else "is the only one"
        cause = f"{path}:{header_line}: this line should name the parameters, and {problem}"
        raise UsageError(cause, "Give the names first, and then a line for each trial.")

    columns = [at for at, name in enumerate(names) if name.strip()]
    is_numbered = not names[0] and all(cells[0].isdecimal() for _, cells in body)  # as pandas and R save a table
    for line, cells in body:
        if len(cells) <= columns[-1]:
            raise UsageError(f"{path}:{line}: it has {len(cells)} of {columns[-1] + 1} values", "Fill in the rest.")
        if stray := [cell for at, cell in enumerate(cells) if cell.strip() and at not in columns][is_numbered:]:
            cause = f"{path}:{line}: {stray[0]!r} is in a column that has no name"
            raise UsageError(cause, f"Name the column, or put a value that holds {delimiter!r} in double quotes.")
        if [cells[at] for at in columns] == [names[at] for at in columns]:
            raise UsageError(f"{path}:{line}: this line repeats the names", "Remove it.")
    _warn_of_doubts(path, body, names, columns, warn)
    return Factor(names=[names[at] for at in columns], rows=[[cells[at] for at in columns] for _, cells in body])


def _fit(text: str, delimiter: str, expected: Collection[str]) -> tuple[int, bool, int, int]:
    """How well a delimiter fits: the names that it finds, and then how many rows it cuts into how many cells."""
    try:
        rows = list(itertools.islice(csv.reader(io.StringIO(text), delimiter=delimiter), _SAMPLE))
    except csv.Error:
        return 0, False, 0, 0
    named = max((_named(cells, expected) for cells in rows), default=0)
    widths = [len(cells) for cells in rows if len(cells) > 1]
    usual = max(((widths.count(width), width) for width in widths), default=(0, 0))
    return named, named > 0 and delimiter == _ONE_COLUMN, *usual


def _rows(path: Path, text: str, delimiter: str, skip_spaces: bool) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=skip_spaces, strict=not skip_spaces)
    try:
        return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise UsageError(f"{path}:{reader.line_num}: {error}", "Check the quotes up to this line.") from None


def _named(cells: Sequence[str], expected: Collection[str]) -> int:
    return len({cell.strip() for cell in cells}.intersection(expected))


def _find_header(rows: Sequence[Row], expected: Collection[str]) -> int:
    """Titles and comments come before it. A title fills one cell, where the rows that follow fill more."""
    if any(named := [_named(cells, expected) for _, cells in rows[:_SAMPLE]]):
        return named.index(max(named))
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows[:_SAMPLE]]
    is_wide = 2 * sum(count > 1 for count in filled) > len(filled) or min(filled[-2:]) > 1
    for at, count in enumerate(filled):
        is_after_index = not rows[at][1][0] and count == len(rows[at][1]) - 1
        if not rows[at][1][0].lstrip().startswith("#") and (count > 1 or not is_wide or is_after_index):
            return at
    return 0


def _warn_of_doubts(
    path: Path, body: Sequence[Row], names: Sequence[str], columns: Sequence[int], warn: Callable[[str], None]
) -> None:
    doubts = {
        "#.*": "begins with #, which starts no comment here",
        "": "is empty",
        r"[-+]?\d+,\d+([eE][-+]?\d+)?": "has a comma, which a script may not take for a decimal point",
    }
    for pattern, doubt in doubts.items():
        found = ((line, at, cells[at]) for line, cells in body for at in columns if re.fullmatch(pattern, cells[at]))
        for line, at, value in itertools.islice(found, 1):
            warn(f"{path}:{line}: {names[at]} {doubt}; it is passed as it is, {value!r}")
