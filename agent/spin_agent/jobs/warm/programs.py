"""What a program's text says about its imports, which decides whether a parent suits it."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)|import\s+(.*))")
_PREPARES = re.compile(r"environ\[[^]]*\]\s*\+?=[^=]|environ\.(setdefault|update|pop)|putenv|dotenv|sys\.path\b")
_SETS_CONSTANT = re.compile(r"""environ\[["'](\w+)["']\]\s*=\s*(["'])[^"']*\2\s*(#.*)?$""")
_LONGEST = 1 << 20


class Program(NamedTuple):
    project: str
    name: str
    imports: frozenset[str]  # the top-level packages that it names
    preamble: tuple[str, ...]  # the statements that prepare for an import, and the imports among them

    def constants(self) -> set[str]:
        """The variables that it sets to a literal, and so alike in every run and rank."""
        return {found[1] for found in map(_SETS_CONSTANT.search, self.preamble) if found}


def read(project: str, kind: str, target: str, cwd: str, workspace: str) -> Program:
    """`kind` is "-c", "-m" or "file". Only the main file is read; a worker notices what other files do as it runs."""
    if kind == "-c":
        return parse(project, kind, target)
    path, text = os.path.join(cwd, f"{target.replace('.', '/')}.py" if kind == "-m" else target), ""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        text = file.read(_LONGEST)
    return parse(project, target if kind == "-m" else os.path.normpath(path).replace(workspace, "", 1), text)


def parse(project: str, name: str, text: str) -> Program:
    imports: set[str] = set()
    statements: list[str] = []
    last_preparation = 0
    for statement in re.split(r"[\n;]", text):
        if found := _IMPORT.match(statement):
            imports.update([found[1]] if found[1] else re.findall(r"(?:^|,)\s*(\w+)", found[2]))
            statements.append(statement.strip())
        elif _PREPARES.search(statement) and not statement.lstrip().startswith("#"):
            statements.append(statement.strip())
            last_preparation = len(statements)
    return Program(project, name, frozenset(imports), tuple(statements[:last_preparation]))
