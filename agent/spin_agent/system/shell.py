"""Running `activate`, with the shell functions that it would have at a login."""

from __future__ import annotations

import os
import re
import shutil
from typing import Mapping

from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Login
from spin_agent.system.capture import REPORT_COMMAND, Shell, capture, last_lines

_TIMEOUT = 120.0
# `conda activate` is a shell function. These are each tool's variable, and the arguments that print that function.
_CONDA_HOOKS = {
    "conda": ("CONDA_EXE", "shell.bash hook"),
    "mamba": ("MAMBA_EXE", "shell hook --shell bash"),
    "micromamba": ("MAMBA_EXE", "shell hook --shell bash"),
}


def activate(script: str | None, env: Mapping[str, str], workspace: str, cwd: str, login: Login | None = None) -> Shell:
    """Run `activate` at the top of the workspace. Unless it changes folder, the command runs in `cwd`."""
    start = Shell(dict(env), cwd, login["limits"] if login else {}, login["umask"] if login else None)
    if not script:
        return start
    program = bash_or_sh(env)
    prelude = definitions = ""
    if program.endswith("bash"):
        definitions = _definitions_for(script, login["definitions"], env) if login else ""
        # An ERR trap catches a failure on any line; `set -e` would also trip inside conda's and Lmod's functions.
        prelude = f"{'. /dev/stdin; exec </dev/null; ' if definitions else ''}trap exit ERR\n"
    argv = [program, "-c", f"{prelude}{script}\n[ $? = 0 ] && exec {REPORT_COMMAND}", "activate"]
    functions = conda_functions(script, env)
    shell, output = capture(argv, start._replace(env={**env, **functions}, cwd=workspace), _TIMEOUT, definitions)
    if shell is None:
        raise AgentError(
            f"`activate` failed: {last_lines(output)}",
            "Mend it in spin.yaml. If it needs `setup:`, `spinctl run` runs that first.",
            "activate",
        )
    for name in functions:
        shell.env.pop(name, None)
    return shell._replace(cwd=cwd) if os.path.samefile(shell.cwd, workspace) else shell


def conda_functions(script: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that let bash run this script's `conda activate`, whichever shell `conda init` was run for."""
    functions = {}
    for tool, (variable, hook) in _CONDA_HOOKS.items():
        is_installed = variable in env or "PATH=" in script or shutil.which(tool, path=env.get("PATH"))
        if is_installed and re.search(rf"\b{tool}\s+activate\b", script):
            functions[f"BASH_FUNC_{tool}%%"] = (
                f'() {{ if [ "$1" != activate ]; then command "${{{variable}:-{tool}}}" "$@"; return; fi; '
                f'unset -f {tool}; eval "$(command "${{{variable}:-{tool}}}" {hook})"; {tool} "$@"; }}'
            )
    return {name: text for name, text in functions.items() if name not in env}


def bash_or_sh(env: Mapping[str, str]) -> str:
    return shutil.which("bash", path=os.pathsep.join(filter(None, [env.get("PATH"), os.defpath]))) or "/bin/sh"


def _definitions_for(script: str, definitions: str, env: Mapping[str, str]) -> str:
    """The login's functions and aliases, if the script calls one. An alias of a program, like `cp -i`, is left out."""
    words = set(re.findall(r"[\w.-]+", script))
    first_function = re.search(r"(?m)^\S+ \(\) $", definitions)
    split = first_function.start() if first_function else len(definitions)
    aliases = [
        found[0]
        for found in re.finditer(r"(?m)^alias (\S+?)='.*'$", definitions[:split])
        if found[1] in words and not shutil.which(found[1], path=env.get("PATH"))
    ]
    if not aliases and words.isdisjoint(re.findall(r"(?m)^(\S+) \(\) $", definitions)):
        return ""
    return "\n".join(["shopt -s extglob expand_aliases", definitions[split:], *aliases, ""])
