"""What the user is told: the summary in the job's state, and lines in its log."""

from __future__ import annotations

import threading
from typing import Any, Callable, cast

from spin_agent.jobs.checkpoints import names
from spin_agent.jobs.checkpoints.generation import Generation
from spin_agent.shared.saves import Saves, newest

_NAMED_CONFLICTS = 5
_NOTHING = Saves(
    revision=[0, 0],
    number=0,
    time=None,
    files=0,
    bytes=0,
    copies=0,
    shared=False,
    problem=None,
    conflicts=[],
    merged=False,
    kept_by_another=False,
)


class Notices:
    """Any thread may use this."""

    def __init__(self) -> None:
        self.summary: Saves | None = None
        self._lock = threading.Lock()
        self._unsaid: list[str] = []
        self._log: Callable[[str], object] | None = None

    def take_unsaid(self) -> list[str]:
        with self._lock:
            lines, self._unsaid = self._unsaid, []
        return lines

    def write_to(self, log: Callable[[str], object] | None) -> None:
        """Lines wait while there is no log."""
        with self._lock:
            self._log = log
            while log and self._unsaid:
                log(self._unsaid.pop(0))

    def say(self, text: str) -> None:
        with self._lock:
            (self._log or self._unsaid.append)(text)

    def hear(self, summary: Saves | None) -> None:
        with self._lock:
            self.summary = newest([self.summary, summary])

    def update(self, turn: int, **fields: Any) -> None:
        with self._lock:
            old = self.summary or _NOTHING
            if self.summary is None or {**old, **fields} != old:
                self.summary = cast(Saves, {**old, **fields, "revision": [turn, old["revision"][1] + 1]})

    def saved(self, turn: int, saved: Generation, copies: int) -> None:
        files = saved.view(None)
        self.update(
            turn,
            number=saved.order[1] if files else 0,
            time=saved.time if files else None,
            files=len(files),
            bytes=sum(file.size for file in files.values()),
            copies=copies if files else 0,
            conflicts=saved.conflicts()[:_NAMED_CONFLICTS],
        )

    def problem(self, turn: int, text: str | None, kept_by_another: bool = False) -> None:
        """The log gets a line when a problem begins and when it ends, not whenever its figures change."""
        had_one = bool(self.summary and self.summary["problem"])
        if bool(text) != had_one:
            self.say(f"new saves are not safe: {text}" if text else "saves are safe again")
        self.update(turn, problem=text, kept_by_another=kept_by_another)

    def conflicts(self, merged: Generation) -> Generation:
        """Tell of each conflict once, also if it recurs under the name of every save."""
        new = {}
        for path in merged.conflicts():
            family = names.family(names.series(merged.roots, path))
            if family not in merged.told:
                new[path] = family
        if new:
            more = f" and {len(new) - 1} more" if len(new) > 1 else ""
            self.say(f"nodes wrote different content to {next(iter(new))}{more}; each keeps its own")
        return merged._replace(told=sorted({*merged.told, *new.values()}))
