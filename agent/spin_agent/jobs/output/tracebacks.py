"""Reading Python's tracebacks and faulthandler's stacks: what was raised, and where in the user's code."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple, Sequence

_FRAME = r'[ |]* File "(.{1,4096}?)", line (\d{1,9})'
_HEADING = r"(Original )?Traceback \(most recent call last\)"
_CHAINING = ("During handling of the above exception", "The above exception was the direct cause")
_HARMLESS = "Exception ignored in"  # a destructor or an atexit callback raised it, which ends no process
_LIBRARY = r"/(site|dist)-packages/|/lib(64)?/python[\d.]+t?/|/spin_agent/worker/|/bin/[\w-]+$|^<"
_NATIVE_FRAME = r"frame #\d|#\d+ |Exception raised from |C\+\+ CapturedTraceback"


class Raised(NamedTuple):
    """One exception of a chain."""

    text: list[str]  # its type and message, and whatever follows in the output
    innermost: str  # the file of its last frame

    @property
    def name(self) -> str:
        return self.text[0].partition(":")[0]


class Place(NamedTuple):
    file: str
    line: int


def is_native_frame(line: str) -> bool:
    return bool(re.match(_NATIVE_FRAME, line))


def split(lines: Sequence[str]) -> list[list[str]]:
    """Cut output before each traceback that continues no other. Leave out what precedes the first, and ignored ones."""
    found: list[list[str]] = []
    lines = list(_unboxed(lines))
    current: list[str] | None = None
    for before, line in zip(["", *lines], lines):
        is_first = line.startswith("Traceback (most") and not before.startswith((*_CHAINING, _HARMLESS))
        if line.startswith(_HARMLESS):
            current = []
        elif is_first or (current is None and line.startswith('  File "')):
            found.append(current := [])
        if current is not None:
            current.append(line)
    return found


def _unboxed(lines: Sequence[str]) -> Iterator[str]:
    """Rewrite the tracebacks that `rich` draws as Python's own."""
    is_inside = False
    for line in lines:
        if line.startswith("╭") and "Traceback (most" in line:
            is_inside = True
            yield "Traceback (most recent call last):"
        elif not (is_inside and line.startswith(("│", "╰"))):
            is_inside = False
            yield line
        elif frame := re.match(r"│ (\S{1,4096}):(\d{1,9}) (in \S+)?", line):
            yield f'  File "{frame[1]}", line {frame[2]}' + (f", {frame[3]}" if frame[3] else "")


def chain(lines: Sequence[str]) -> list[Raised]:
    """A traceback's exceptions, the earliest first. One that quotes a traceback, as DataLoader's do, counts once."""
    found: list[Raised] = []
    innermost, is_open = None, False
    for line in lines:
        if line.startswith(_CHAINING):
            innermost, is_open = None, False
        elif is_open:
            found[-1].text.append(line)
        elif frame := re.match(_FRAME, line):
            innermost = frame[1]
        elif innermost is not None and re.match(r"[\w.<>]+(:|$)", line):
            found.append(Raised([line], innermost))
            is_open = True
    return found


def without_frames(lines: Sequence[str]) -> list[str]:
    """The lines of a message, without the tracebacks that it quotes."""
    kept, in_frame = [], False
    for line in lines:
        in_frame = bool(re.match(_FRAME, line)) or (in_frame and line.startswith("    "))
        if not in_frame and not re.match(_HEADING, line) and not is_native_frame(line):
            kept.append(line)
    return kept


def users_frame(innermost_first: Sequence[str], project: str) -> Place | None:
    """The innermost frame in the project, or else the innermost that is in no installed package."""
    frames = (re.match(_FRAME, line) for line in innermost_first)
    own = [Place(frame[1], int(frame[2])) for frame in frames if frame and not re.search(_LIBRARY, frame[1])]
    for file, line in own:
        if project and file.startswith(f"{project}/"):
            return Place(re.sub(r"^(\./)+", "", file[len(project) + 1 :]), line)
        if not file.startswith("/"):
            return Place(file, line)
    return own[0] if own else None
