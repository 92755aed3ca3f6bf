"""Numbers in text, and their units. A line's *shape* is the line with MARK in place of each number."""

from __future__ import annotations

import re
from typing import NamedTuple

MARK = "\0"

# Digits that belong to a word stay in the shape: top5, acc@1, top-1, and the 400 of 10/400.
_NUMBER = re.compile(
    r"""(?=[-+.0-9nNiI])(?<![\w.@/])(?<!\w-)([-+]?(?:
        (?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)?|[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?
        |(?<!of\ )(?:nan|NaN|NAN|Nan|inf|Inf|INF|Infinity|infinity)\b))""",
    re.VERBOSE,
)
split = _NUMBER.split  # text and numbers in turn

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_TQDM_BAR = re.compile(r"%\|[ #0-9\u2588-\u258f\ufffd]*\|")
_RICH_BAR = re.compile(r"[\u2501\u2578\u257a][\u2501\u2578\u257a\u2500]*")
_LINE_END = re.compile(r"[\r\n\b]+")  # each state of a progress bar counts

_SCALES: dict[str, tuple[float, float]] = {  # times to seconds and sizes to bytes: (multiplier, divisor)
    "ns": (1, 1e9),
    "us": (1, 1e6),
    "\u00b5s": (1, 1e6),
    "\u03bcs": (1, 1e6),
    "ms": (1, 1e3),
    "msec": (1, 1e3),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds", "%"], (1, 1)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], (60, 1)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], (3600, 1)),
    **{f"{letter}B": (1000**power, 1) for power, letter in enumerate("KMGT", 1)},
    **{f"{letter}iB": (1024**power, 1) for power, letter in enumerate("KMGT", 1)},
    "kB": (1000, 1),
}
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}  # not m or B, which have two meanings each
_UNITS = "|".join(sorted(_SCALES, key=len, reverse=True))
_ENDING = re.compile(
    rf"""(?:
        (?:\ (?!(?:s|h|min)\ +\0)(?!\S+?\ ?[=:]\ *\0))?(?P<unit>{_UNITS})(?:/(?P<per>[A-Za-z]+))?
        |(?P<multiple>[kKMGT])?(?:(?:\ (?!\S+?\ ?[=:]\ *\0)(?!\S+\ +\0))?(?P<rate>[A-Za-z]*/s(?:ec)?))?
        |/\ *(?P<total>[0-9,]*[0-9]|\0|\?)
    )(?=$|[\s;|)\]}}'"(!\u2502\u00b1]|\+/?-|,(?!\0)|:(?![\0/])|\.(?![\w\0]))""",
    re.VERBOSE,
)


_HOURS_OR_MINUTES = re.compile(r" ?(h|hrs?|hours?|m|mins?|minutes?)(?![a-z])")
_SMALLER_PART = re.compile(r" ?(\0|[0-9]+(?:\.[0-9]+)?) ?(m|mins?|minutes?|s|secs?|seconds?)(?![a-z/])")


class Ending(NamedTuple):
    """What follows a number."""

    stop: int
    multiplier: float
    divisor: float
    unit: str  # as printed, with what it is per; empty if there is none
    total: str = ""  # the 400 of 10/400
    parts: tuple[tuple[int, float], ...] = ()  # of a time like 1h 5min: where each later number is, and its seconds
    seconds: float = 0  # the same for those whose digits are in the shape, as in 1m30s

    @property
    def is_time(self) -> bool:
        return self.unit[-1:] not in ("", "B", "%") and self.unit in _SCALES


def lines(data: bytes) -> list[str]:
    """Without colours, and with each progress bar drawn alike however full it is."""
    text = data.decode(errors="replace").replace(MARK, " ").replace("\u2212", "-")
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if "%|" in text:
        text = _TQDM_BAR.sub("%||", text)
    if not text.isascii():
        text = _RICH_BAR.sub("\u2501", text)
    return _LINE_END.split(text)


def ending(shape: str, start: int) -> Ending | None:
    """None if the number before `start` is part of something else, as in 1.2.3, 12ab, 12:30 or 3,5."""
    if compound := _compound_time(shape, start):
        return compound
    found = _ENDING.match(shape, start)
    if found is None:
        return None
    if found["unit"]:
        return Ending(found.end(), *_SCALES[found["unit"]], found[0].strip())
    return Ending(found.end(), _MULTIPLES.get(found["multiple"], 1), 1, found["rate"] or "", found["total"] or "")


def _compound_time(shape: str, start: int) -> Ending | None:
    def scale(unit: str) -> float:
        return {"h": 3600, "m": 60, "s": 1}[unit[0]]

    if (first := _HOURS_OR_MINUTES.match(shape, start)) is None:
        return None
    stop, parts, seconds = first.end(), [], 0.0
    while part := _SMALLER_PART.match(shape, stop):
        if part[1] == MARK:
            parts.append((part.start(1), scale(part[2])))
        else:
            seconds += float(part[1]) * scale(part[2])
        stop = part.end()
    return Ending(stop, scale(first[1]), 1, "s", "", tuple(parts), seconds) if stop > first.end() else None


def value_of(text: str) -> float | None:
    """The one number in a piece of text, scaled by its unit."""
    parts = split(text.strip())
    if len(parts) != 3 or parts[0] or (after := ending(parts[2], 0)) is None:
        return None
    return float(parts[1].replace(",", "")) * after.multiplier / after.divisor + after.seconds
