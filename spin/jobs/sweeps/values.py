"""The values that a parameter can take, as they are written after `-p NAME=`.

1e-4,3e-4,adam      a list. A comma in brackets, or written `\\,`, is part of its value
1..3   0..1:0.25    whole numbers, or steps; both ends count. These can stand in a list
0.1..0.5            any number between, for drawing from
1e-5..1e-2:log      the same, with each order of magnitude as likely
"""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from spin.errors import UsageError

_NUMBER = r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{1,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?"
_RANGE = rf"({_NUMBER})\.\.({_NUMBER})(?::(.*))?"
_DIGITS = 4  # that tell the draws from a range apart


@dataclass(frozen=True)
class _Steps:
    first: Decimal
    step: Decimal
    count: int
    width: int  # as in 01..10

    def at(self, index: int) -> str:
        return f"{self.first + index * self.step:f}".zfill(self.width)


class Choices:
    """A finite list, whose ranges are not written out."""

    def __init__(self, parts: Sequence[str | _Steps]) -> None:
        self._parts = parts
        self.count = sum(1 if isinstance(part, str) else part.count for part in parts)

    def all(self) -> list[str]:
        spelled = ([part] if isinstance(part, str) else map(part.at, range(part.count)) for part in self._parts)
        return [value for values in spelled for value in values]

    def at(self, index: int) -> str:
        if self.count == len(self._parts) and isinstance(value := self._parts[index], str):
            return value
        for part in self._parts:
            if index < (count := 1 if isinstance(part, str) else part.count):
                return part if isinstance(part, str) else part.at(index)
            index -= count
        raise IndexError(index)

    def draw(self, rng: random.Random) -> str:
        return self.at(rng.randrange(self.count))


@dataclass(frozen=True)
class Interval:
    text: str
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def draw(self, rng: random.Random) -> str:
        low, high = self.low, self.high + self.is_whole
        value = low * (high / low) ** rng.random() if self.is_log else low + (high - low) * rng.random()
        if self.is_whole:
            return str(int(min(value, self.high)))
        digits = _DIGITS + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
        return repr(min(max(float(f"{value:.{digits}g}"), low), high))


def parse(name: str, text: str, warn: Callable[[str], None]) -> Choices | Interval:
    parts = [_parse_part(name, part) for part in _split(text)]
    if odd := [part for part in parts if isinstance(part, str) and (not part or part != part.strip())]:
        warn(f"{name} has the value {odd[0]!r}, which is passed just so")
    intervals = [part for part in parts if isinstance(part, Interval)]
    if intervals and len(parts) > 1:
        raise UsageError(
            f"{name}: the range {intervals[0].text} cannot stand in a list", "Give it a step, as in 0..1:0.25."
        )
    return intervals[0] if intervals else Choices([part for part in parts if not isinstance(part, Interval)])


def _split(text: str) -> list[str]:
    is_balanced = all(text.count(opening) == text.count(closing) for opening, closing in ("()", "[]", "{}"))
    parts, depth = [""], 0
    for piece in re.findall(r"\\,|.", text, re.DOTALL):
        depth = max(0, depth + (piece in "([{") - (piece in ")]}")) if is_balanced else 0
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece[-1]
    return parts


def _parse_part(name: str, text: str) -> str | _Steps | Interval:
    if not (match := re.fullmatch(_RANGE, text)):
        return text
    low, high, how = Decimal(match[1]), Decimal(match[2]), match[3]
    is_whole = all(re.fullmatch(r"[-+]?\d+", end) for end in match.group(1, 2))
    if high < low:
        raise UsageError(f"{name}: the range {text} runs backwards", f"Write {match[2]}..{match[1]}.")
    if how == "log" and low <= 0:
        raise UsageError(f"{name}: the range {text} has no logarithm", "Both ends must be above 0.")
    if how == "log" or (how is None and not is_whole):
        return Interval(text, float(low), float(high), how == "log", is_whole) if float(low) < float(high) else match[1]
    if how is not None and not (re.fullmatch(_NUMBER, how) and Decimal(how) > 0):
        raise UsageError(f"{name}: {how!r} in {text} is neither `log` nor a step above 0")
    step = Decimal(how or 1)
    width = len(match[1]) if is_whole and re.match(r"0\d", match[1]) else 0
    return _Steps(low, step, int((high - low) / step) + 1, width)
