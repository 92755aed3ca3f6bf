"""Whether a launcher's failure is sure to fail the job, given the scripts and programs that it runs under.

A wrong yes would end a job that was going to succeed, and a wrong no only makes it end later. So any doubt means no.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Sequence

from spin_agent.jobs.run import pipelines
from spin_agent.jobs.run.pipelines import Stage
from spin_agent.system import processes

_SHELLS = ("sh", "bash", "dash")
_TRANSPARENT = ("uv", "pixi", "time", "timeout")  # they exit as their child does
_INTERPRETER = r"python[\d.]*|(ba|da)?sh|-.*"  # with its flags
_LONGEST_SCRIPT = 256 << 10
_BLANKS = r"(?:[ \t]|\\\n)*"
_SEPARATORS = r"(?:[ \t\n]|;(?!;)|\\\n|#[^\n]*\n)*"
_EXITS_WITH_IT = rf"exit(?: +\"?\$\?\"?)?{_BLANKS}[;\n]"


def pass_failure_on(launcher: int, command: int, marker: str) -> bool:
    """Whether every process between the launcher and the job's command exits with an error if its child does."""
    parents = {process.pid: process.parent for process in processes.find(marker)}
    child = launcher
    while child != command:
        if (parent := parents.get(child, 0)) not in parents:
            return False
        argv, childs = arguments(parent), arguments(child)
        program = os.path.basename(argv[0]) if argv else ""
        is_subshell = program in _SHELLS and argv == childs  # the script has been read for it
        if not (is_subshell or program in _TRANSPARENT or (program in _SHELLS and _shell_fails(parent, argv, childs))):
            return False
        child = parent
    return True


def arguments(pid: int) -> list[str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]
    return []


def _shell_fails(pid: int, argv: list[str], child: list[str]) -> bool:
    words = argv[1:]
    flags = []
    while words and words[0].startswith("-"):
        flags += [words.pop(0) for _ in words[: 2 if words[0].endswith("o") else 1]]
    if not words:
        return False
    script = words[0] if any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags) else _open_script(pid, words[0])
    return fails_with(f"set {' '.join(flags)}\n{script}", child)


def _open_script(pid: int, name: str) -> str:
    """Read it through the shell's own descriptor, since the shell may have changed its folder."""
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{number}"
            if os.path.basename(os.readlink(path)) == os.path.basename(name) and os.path.isfile(path):
                with open(path, errors="replace") as file:
                    return file.read() if os.path.getsize(path) <= _LONGEST_SCRIPT else ""
    return ""


def fails_with(script: str, child: Sequence[str]) -> bool:
    """Whether the script exits with an error, and runs nothing more, if the command that started `child` fails."""
    script += "\n"
    try:
        found = pipelines.find(script, shortest=1)
    except (ValueError, RecursionError):
        return False
    stages = [stage for pipeline in found for stage in pipeline]
    if any(_program(stage) == "trap" for stage in stages):
        return False
    name = next((word for word in map(os.path.basename, child) if not re.fullmatch(_INTERPRETER, word)), None)
    named = [stage for stage in stages if _program(stage) not in ("", "echo", "printf") and name in _names(stage)]
    unknown = [stage for stage in stages if re.search(r"[$`]|^eval$", _program(stage))]
    return bool(named) and all(_is_fatal(stage, found, script) for stage in named + unknown)


def _program(stage: Stage) -> str:
    return next((word for word in stage.words if not re.match(r"\w+=", word)), "")


def _names(stage: Stage) -> set[str]:
    return {os.path.basename(word.strip("\"'")) for word in stage.words}


def _is_fatal(command: Stage, found: list[list[Stage]], script: str) -> bool:
    """Either `set -e` ends the script there, or the command is the last of each block that holds it."""
    settings = [stage for pipeline in found for stage in pipeline if stage.words[:1] == ["set"]]
    if any(re.match(r"\+[a-z]*[eo]", word) for stage in settings for word in stage.words):
        return False
    in_force = [stage for stage in settings if stage.end < command.start and len(_holders(stage, found)) == 1]
    options = [word for stage in in_force for word in stage.words]
    errexit, is_last = any(re.fullmatch(r"-[a-z]*e[a-z]*|errexit", word) for word in options), True
    for pipeline, stage in _holders(command, found):
        before, after = script[: pipeline[0].start].rstrip(), script[pipeline[-1].end :]
        text = script[stage.start : stage.end]
        is_loop = bool(re.match(r"(for|while|until)\b", text))
        if stage is not command and not (is_loop or re.match(r"(if|case)\b|[{(]", text)):
            return False  # a function or a substitution, whose caller may handle the failure
        if stage is not pipeline[-1] and "pipefail" not in options:
            return False
        if re.search(r"(^|[\s;&|({])(if|elif|while|until|!)$", before[-8:]) or re.match(
            rf"{_SEPARATORS}(then|do)\b", after
        ):
            return False
        is_last = is_last and not is_loop
        exits = re.match(rf"{_BLANKS}\|\|{_BLANKS}(exit +[1-9]\d?{_BLANKS}[;\n]|{_EXITS_WITH_IT})", after)
        if exits or re.match(_SEPARATORS + _EXITS_WITH_IT, after):
            if any(script[outer.start] == "(" for _, outer in _holders(stage, found)):
                return False  # that ends only a subshell
            errexit = errexit or is_last
        elif re.match(rf"{_BLANKS}[&|]", after):
            return False
        elif not re.match(rf"{_SEPARATORS}(\Z|(fi|else|elif|esac)\b|;;(?!&)|[)}}])", after):
            is_last = False
    return errexit or is_last


def _holders(command: Stage, found: list[list[Stage]]) -> list[tuple[list[Stage], Stage]]:
    """The command and then the compound commands around it, each with its pipeline."""
    return [(one, stage) for one in found for stage in one if stage.start <= command.start and command.end <= stage.end]
