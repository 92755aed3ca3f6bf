"""Expanding $SPIN_NNODES and similar variables in a command's arguments, since no shell is there to do it."""

from __future__ import annotations

import os
import re
from typing import Mapping, Sequence

from spin_agent.shared.shell_text import SHELLS

_NAMES = "SPIN_NNODES|SPIN_NODE_RANK|SPIN_MASTER_ADDR|SPIN_MASTER_PORT|SPIN_NPROC_PER_NODE"
_REFERENCE = rf"\$(?:({_NAMES})(?![A-Za-z0-9_])|\{{({_NAMES})\}})"


def substitute(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    scripts = _shell_text_positions(command)
    return [_substituted(text, values, at in scripts) if "$" in text else text for at, text in enumerate(command)]


def _shell_text_positions(command: Sequence[str]) -> set[int]:
    """The positions of TEXT in `sh -c TEXT`, even after a wrapper such as `env` or `uv run`."""
    positions = set()
    in_shell = awaits_text = False
    for at, argument in enumerate(command):
        if awaits_text and not argument.startswith("-"):
            positions.add(at)
            in_shell = awaits_text = False
        elif in_shell and re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", argument):
            awaits_text = True
        elif os.path.basename(argument) in (*SHELLS, "su", "flock", "script"):
            in_shell = True
    return positions


def _substituted(text: str, values: Mapping[str, str], is_shell_text: bool) -> str:
    done, position = "", 0
    for match in re.finditer(_REFERENCE, text):
        name = match[1] or match[2]
        done, position = done + text[position : match.start()], match.end()
        is_left = name not in values or (is_shell_text and _is_for_the_shell(name, values[name], done, text[position:]))
        done += match[0] if is_left else values[name]
    return done + text[position:]


def _is_for_the_shell(name: str, value: str, before: str, after: str) -> bool:
    """Whether to leave this variable for the shell to expand, because pasting its value would change the meaning."""
    if re.search(r"(\$\w*|\\)\Z", before[-200:]):  # `$A$SPIN_NODE_RANK` is not `$A0`
        return True
    if not re.fullmatch(r"[\w.:%-]+", value):
        return True
    if before.count("'") % 2:  # the shell expands nothing in single quotes
        return False
    is_assigned = re.search(rf"\b{name}=|\b(for|read|unset) {name}\b", before + after)
    return bool(is_assigned) or after.startswith(("<", ">"))  # `$SPIN_NODE_RANK>f` is not `0>f`
