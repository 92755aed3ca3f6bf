"""Finding a command's program, and explaining why the kernel would refuse to run it. The kernel's errors mislead."""

from __future__ import annotations

import codecs
import os
import shutil
import sys
from typing import Mapping, Sequence

from spin_agent.shared.errors import AgentError
from spin_agent.shared.shell_text import SHELLS

_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_PAGES_IN_AN_ARGUMENT = 32  # Linux's MAX_ARG_STRLEN
_TO_LF = "Save it with LF line ends (dos2unix does that), and push again."


def locate(program: str, env: Mapping[str, str], cwd: str) -> str:
    """Return the file that running `program` means, or say why there is none."""
    path = env.get("PATH", os.defpath)
    folders = [""] if "/" in program else path.split(os.pathsep)
    files = [file for file in (os.path.join(cwd, folder, program) for folder in folders) if os.path.isfile(file)]
    for file in files:
        if os.access(file, os.X_OK):
            _check_format(file, program, env, cwd)
            return file
    if files:
        raise AgentError(
            f"{files[0]} is not executable", "Run `chmod +x` on it and push, or name its interpreter.", "127"
        )
    if "/" in program and os.path.islink(link := os.path.join(cwd, program)):
        cause = f"{program} is a link to {os.readlink(link)}, which is no program here"
        raise AgentError(cause, "Make it again on the node, as `setup:` does for a virtual environment.", "127")
    if "/" in program and " " not in program:
        raise AgentError(f"{program} does not exist in {cwd}", "Check the path, and that the project is pushed.", "127")
    next_step = "Install it there, or put it on PATH with `activate:` in spin.yaml."
    if " " in program:
        next_step = "Arguments are not shell text; for that, use: sh -c '...'"
    elif os.path.isfile(os.path.join(cwd, program)):
        next_step = f"To run the file in the workspace, write ./{program} or name its interpreter."
    raise AgentError(f"{program!r} is not on PATH ({path})", next_step, "127")


def check_sizes(argv: Sequence[str], env: Mapping[str, str]) -> None:
    sizes = {f"argument {at}": len(os.fsencode(text)) for at, text in enumerate(argv)}
    sizes.update((f"the variable {name}", len(os.fsencode(f"{name}={value}"))) for name, value in env.items())
    largest, next_step = max(sizes, key=sizes.__getitem__), "Put the text in a file, and pass its path."
    limit = _PAGES_IN_AN_ARGUMENT * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "linux" and sizes[largest] >= limit:
        raise AgentError(f"{largest} is too long: {sizes[largest]:,} bytes, and Linux takes {limit - 1:,}", next_step)
    total, limit = sum(size + 9 for size in sizes.values()), os.sysconf("SC_ARG_MAX")  # each has a NUL and a pointer
    if total >= limit:
        raise AgentError(f"the arguments and variables are too long: {total:,} bytes, over {limit:,}", next_step)


def warnings(argv: Sequence[str], cwd: str) -> list[str]:
    """Warn if the script in `bash train.sh` has CRLF line ends. It is not an error, since the shell still starts."""
    if os.path.basename(argv[0]) not in SHELLS:
        return []
    script = next((argument for argument in argv[1:] if not argument.startswith("-")), "")
    if b"\r\n" not in _head(os.path.join(cwd, script)):
        return []
    return [f"{script} has Windows line ends (CRLF), which {argv[0]} takes for part of each line's last word. {_TO_LF}"]


def _check_format(file: str, program: str, env: Mapping[str, str], cwd: str) -> None:
    head = _head(file)
    if head.startswith(b"#!"):
        _check_interpreter(os.fsdecode(head[2:].partition(b"\n")[0]), program, env, cwd)
    elif head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise AgentError(
            f"{program} begins with a byte order mark", "Save it as UTF-8 without one, and push again.", "127"
        )
    elif head.startswith(_MACH_O) and sys.platform == "linux":
        raise AgentError(f"{program} was built for macOS", "Build it on the node, with `setup:` for example.", "127")
    elif head and b"\0" not in head:
        next_step = f"Make `#!/bin/bash` or the like its first line, or name the interpreter: bash {program}"
        raise AgentError(f"{program} does not begin with a #! line", next_step, "127")


def _check_interpreter(line: str, program: str, env: Mapping[str, str], cwd: str) -> None:
    interpreter, *arguments = line.split() or [""]
    if line.endswith("\r") and not ("perl" in interpreter and arguments):  # `perl -w` reads past it
        raise AgentError(f"{program} has Windows line ends (CRLF), so its #! line cannot work", _TO_LF, "127")
    next_step = "Install it there, or correct the #! line."
    if not os.path.isfile(os.path.join(cwd, interpreter)):
        raise AgentError(f"{program} names the interpreter {interpreter!r}, which this node lacks", next_step, "127")
    if os.path.basename(interpreter) == "env" and len(arguments) == 1 and not {"/", "="} & set(arguments[0]):
        path = os.pathsep.join(os.path.join(cwd, folder) for folder in env.get("PATH", os.defpath).split(os.pathsep))
        if not arguments[0].startswith("-") and not shutil.which(arguments[0], path=path):
            raise AgentError(
                f"{program} names the interpreter {arguments[0]!r}, which is not on PATH", next_step, "127"
            )


def _head(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(4096)
