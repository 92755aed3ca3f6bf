"""Which paths a push leaves out: git's ignore rules, with Spin's defaults beneath them.

Rules are matched one path component at a time. Each folder has a scope: the rules that can still match below it, each
with the part of its pattern that is left. An entry is then judged by its name alone, `**` needs no backtracking, and
most folders share one scope.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from spin.config.text import read_utf8
from spin.sync import wildcards
from spin.sync.wildcards import ANY_FOLDERS, Glob, GlobIndex

DEFAULT_PATTERNS = (".git", ".venv/", "venv/", "__pycache__/", "node_modules/", ".env", "spin-out/")
BUILT_IN = "built-in"


def _as_bytes(text: str) -> str:
    """One character per byte, as `wildcards` wants it."""
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


class Rule:
    """One line of an ignore file."""

    __slots__ = ("folders_only", "globs", "line", "negated", "pattern", "source")

    def __init__(self, pattern: str, source: str, line: int) -> None:
        self.pattern = pattern
        self.source = source
        self.line = line
        self.negated = pattern.startswith("!")
        self.folders_only = pattern.endswith("/")
        body = _as_bytes(pattern).removeprefix("!").removesuffix("/")
        self.globs: list[Glob] = wildcards.parse(body.removeprefix("/") if "/" in body else f"**/{body}") or []

    def __str__(self) -> str:
        place = self.source if self.source == BUILT_IN else f"{self.source}:{self.line}"
        return f"{place}: {self.pattern}"

    def __repr__(self) -> str:
        return f"<Rule {self}>"


_RESERVED = Rule("/.spin", BUILT_IN, 0)  # Spin's own folder in a workspace; no rule can bring it back


class Ignore:
    """The rules of one project. Paths are relative to its root, with `/` between components; the root is "".

    Each ignore file is read once, when first needed: make a new `Ignore` to see later edits.
    """

    def __init__(self, root: Path, filename: str | None = None) -> None:
        self.root = root
        self.filename = filename or (".spinignore" if os.path.isfile(root / ".spinignore") else ".gitignore")
        self._scopes: dict[str, _Scope] = {}

    def enter(self, folder: str, has_file: bool) -> None:
        """A hint from a caller that has just listed the folder, which saves looking for its ignore file."""
        if folder not in self._scopes:
            self._open(folder, has_file)

    def rule_for(self, path: str, is_dir: bool) -> Rule | None:
        """The rule that excludes this entry, given that none excludes a folder above it."""
        if path == ".spin":
            return _RESERVED
        folder, _, name = path.rpartition("/")
        scope = self._scopes.get(folder) or self._scope_of(folder)
        if matches := scope.endings.matching(name if name.isascii() else _as_bytes(name)):
            for rank in sorted(matches, reverse=True):
                rule = scope.rules[rank]
                if is_dir or not rule.folders_only:
                    return None if rule.negated else rule
        return None

    def excludes(self, path: str, is_dir: bool = False) -> Rule | None:
        """The rule that excludes this path or a folder above it. The path need not exist."""
        for folder in _folders_above(path):
            if rule := self.rule_for(folder, True):
                return rule
        return self.rule_for(path, is_dir) if path else None

    def _scope_of(self, folder: str) -> _Scope:
        if folder not in self._scopes:
            for step in ("", *_folders_above(folder), folder):
                if step not in self._scopes:
                    self._open(step, os.path.isfile(self.root / step / self.filename))
        return self._scopes[folder]

    def _open(self, folder: str, has_file: bool) -> None:
        if folder:
            parent, _, name = folder.rpartition("/")
            scope = self._scope_of(parent).inside(_as_bytes(name))
        else:
            scope = _Scope([], []).plus(Rule(text, BUILT_IN, line) for line, text in enumerate(DEFAULT_PATTERNS, 1))
        source = f"{folder}/{self.filename}" if folder else self.filename
        if has_file and os.path.isfile(self.root / source):
            scope = scope.plus(_parse_file(read_utf8(self.root / source), source))
        self._scopes[folder] = scope


_Cursor = tuple[int, int]  # a rule's rank, and which of its globs is to match next


class _Scope:
    def __init__(self, rules: list[Rule], cursors: Iterable[_Cursor]) -> None:
        self.rules = rules  # the last that matches decides
        self._cursors: set[_Cursor] = set()
        for rank, at in cursors:
            self._cursors.add((rank, at))
            while rules[rank].globs[at] is ANY_FOLDERS:  # it may stand for no folder at all
                at += 1
                self._cursors.add((rank, at))
        self._inner: dict[tuple[_Cursor, ...], _Scope] = {}

    def plus(self, rules: Iterable[Rule]) -> _Scope:
        """This scope with the rules of the folder's own ignore file on top."""
        combined = self.rules + [rule for rule in rules if rule.globs]
        return _Scope(combined, self._cursors | {(rank, 0) for rank in range(len(self.rules), len(combined))})

    def inside(self, name: str) -> _Scope:
        """The scope of the subfolder with this name."""
        advanced = tuple(self._steps.matching(name))
        if advanced not in self._inner:
            waiting = [(rank, at) for rank, at in self._cursors if self.rules[rank].globs[at] is ANY_FOLDERS]
            inner = _Scope(self.rules, [*waiting, *advanced])
            self._inner[advanced] = self if inner._cursors == self._cursors else inner
        return self._inner[advanced]

    @cached_property
    def endings(self) -> GlobIndex[int]:
        """The ranks of the rules that an entry of this folder would complete."""
        return GlobIndex((self.rules[rank].globs[at], rank) for rank, at in self._cursors if self._is_last(rank, at))

    @cached_property
    def _steps(self) -> GlobIndex[_Cursor]:
        return GlobIndex(
            (glob, (rank, at + 1))
            for rank, at in self._cursors
            if not self._is_last(rank, at) and (glob := self.rules[rank].globs[at]) is not ANY_FOLDERS
        )

    def _is_last(self, rank: int, at: int) -> bool:
        return at == len(self.rules[rank].globs) - 1


def _parse_file(content: bytes, source: str) -> Iterator[Rule]:
    line_end = "\n" if b"\n" in content else "\r"  # else a CR can be part of a name, as in macOS's Icon file
    for number, line in enumerate(os.fsdecode(content).split(line_end), 1):
        line = line.removesuffix("\r")
        pattern = line.rstrip(" ")
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # an odd backslash keeps the space after it
            pattern = line[: len(pattern) + 1]
        if pattern and not pattern.startswith("#"):
            yield Rule(pattern, source, number)


def _folders_above(path: str) -> Iterator[str]:
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]
