"""Finding the arguments of a command that a shell will read."""

from __future__ import annotations

import os
import re
from typing import Sequence

SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "fish", "csh", "tcsh")


def shell_text_position(command: Sequence[str]) -> int | None:
    """Where TEXT is in `sh -c TEXT`, even after a wrapper such as `env`. A script's own `-c` is not the shell's."""
    programs = [os.path.basename(argument) for argument in command]
    start = next((at for at, program in enumerate(programs) if program in SHELLS), None)
    if start is None:
        flags = [at for at, argument in enumerate(command[:-1]) if re.fullmatch(r"-[a-z]*c|--command", argument)]
        return flags[0] + 1 if flags and programs[0] in ("su", "flock", "script") else None
    has_text, values = False, 0
    for at, argument in enumerate(command[start + 1 :], start + 1):
        if values:
            values -= 1
        elif argument.startswith("--"):
            has_text |= argument == "--command"
            values = argument in ("--rcfile", "--init-file")
        elif re.fullmatch(r"[-+][a-zA-Z]+", argument):
            has_text |= "c" in argument
            values = argument.lower().count("o")  # as in `-eo pipefail`
        else:
            return at if has_text else None
    return None
