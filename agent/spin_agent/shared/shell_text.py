"""Finding the arguments of a command that a shell will read."""

from __future__ import annotations

import os
import re
from typing import Sequence

SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "fish", "csh", "tcsh")


def shell_text_positions(command: Sequence[str]) -> set[int]:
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
