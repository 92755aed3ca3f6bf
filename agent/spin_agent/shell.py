"""The environment that commands get from the user's login shell and from `activate`.

Both are captured rather than wrapped around the command, so that the command's arguments never pass through a shell.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Mapping, NamedTuple, Sequence

from .refusal import Refusal

_LOGIN_TIMEOUT = 20.0
_ACTIVATE_TIMEOUT = 120.0
_START_UP_FILES = (
    "/etc/profile /etc/profile.d/* /etc/environment /etc/bash.bashrc /etc/bashrc /etc/zsh/z* ~/.profile "
    "~/.bash_profile ~/.bash_login ~/.bashrc ~/.bash_aliases ~/.bashrc.d/* ~/.zshenv ~/.zprofile ~/.zshrc ~/.zlogin "
    "~/.cshrc ~/.tcshrc ~/.login ~/.config/fish/config.fish ~/.config/fish/conf.d/* "
    "~/bin ~/.local/bin"  # a stock .profile adds these two only if they exist
)
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")
_BEGIN = "\0spin-environment\0"
# One line with no single quote, backslash, `!` or `$`, so that every shell passes it through.
_REPORT = (
    "import json,os,resource as r;"
    'limits={n:r.getrlimit(getattr(r,n)) for n in dir(r) if n.startswith("RLIMIT_")};'
    'print(chr(0)+"spin-environment"+chr(0)+json.dumps([dict(os.environ),os.getcwd(),limits,os.umask(0)]))'
)
_REPORT_COMMAND = f"{shlex.quote(sys.executable)} -I -S -X utf8 -c '{_REPORT}'"


class Shell(NamedTuple):
    """What a shell would hand to a command."""

    env: dict[str, str]
    cwd: str
    limits: dict[str, list[int]]
    umask: int | None


class LoginEnvironment:
    """The login shell's environment, kept until its start-up files change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stamp: list[tuple[str, int]] | None = None
        self._env: dict[str, str] = {}

    def get(self) -> dict[str, str]:
        with self._lock:
            stamp = _start_up_stamp()
            if stamp != self._stamp:
                self._env, self._stamp = _log_in(), stamp
            return dict(self._env)


def activate(script: str | None, env: Mapping[str, str], workspace: str, cwd: str) -> Shell:
    """Run `activate` at the top of the workspace. Unless it changes folder, the command runs in `cwd`."""
    if not script:
        return Shell(dict(env), cwd, {}, None)
    program = bash_or_sh(env)
    # An ERR trap catches a failure on any line; `set -e` would also trip inside conda's and Lmod's functions.
    trap = "trap exit ERR\n" if program.endswith("bash") else ""
    argv = [program, "-c", f"{trap}{script}\n[ $? = 0 ] && exec {_REPORT_COMMAND}", "activate"]
    shell, output = _capture(argv, env, workspace, _ACTIVATE_TIMEOUT)
    if shell is None:
        last_lines = " / ".join(output.strip().splitlines()[-3:]) or "it printed nothing"
        raise Refusal(
            f"`activate` failed: {last_lines}",
            "Mend it in spin.yaml. If it needs `setup:`, `spinctl run` runs that first.",
            "activate",
        )
    return shell._replace(cwd=cwd) if os.path.samefile(shell.cwd, workspace) else shell


def bash_or_sh(env: Mapping[str, str]) -> str:
    return shutil.which("bash", path=os.pathsep.join(filter(None, [env.get("PATH"), os.defpath]))) or "/bin/sh"


def locate(program: str, env: Mapping[str, str], cwd: str) -> str:
    """Return the file that running `program` means, or say why there is none."""
    path = env.get("PATH", os.defpath)
    folders = [""] if "/" in program else path.split(os.pathsep)
    files = [file for file in (os.path.join(cwd, folder, program) for folder in folders) if os.path.isfile(file)]
    for file in files:
        if os.access(file, os.X_OK):
            return file
    if files:
        raise Refusal(f"{files[0]} is not executable", "Run `chmod +x` on it and push, or name its interpreter.", "127")
    if "/" in program and " " not in program:
        raise Refusal(f"{program} does not exist in {cwd}", "Check the path, and that the project is pushed.", "127")
    next_step = "Install it there, or put it on PATH with `activate:` in spin.yaml."
    if " " in program:
        next_step = "Arguments are not shell text; for that, use: sh -c '...'"
    elif os.path.isfile(os.path.join(cwd, program)):
        next_step = f"To run the file in the workspace, write ./{program} or name its interpreter."
    raise Refusal(f"{program!r} is not on PATH ({path})", next_step, "127")


def _start_up_stamp() -> list[tuple[str, int]]:
    stamp = []
    for pattern in _START_UP_FILES.split():
        for path in glob.glob(os.path.expanduser(pattern)):
            with contextlib.suppress(OSError):
                stamp.append((path, os.stat(path).st_ctime_ns))
    return stamp


def _log_in() -> dict[str, str]:
    inherited = _cleaned(os.environ)
    program = inherited.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell
    # Interactive first: a stock .bashrc returns before conda's lines otherwise. csh takes -l only on its own.
    for flags in (["-l", "-i"], ["-l"], []):
        shell, _ = _capture(
            [program, *flags, "-c", _REPORT_COMMAND], inherited, os.path.expanduser("~"), _LOGIN_TIMEOUT
        )
        if shell:
            return {**shell.env, "PATH": _restore_path(shell.env.get("PATH", ""), inherited.get("PATH", ""))}
    return inherited


def _restore_path(login: str, inherited: str) -> str:
    """Debian's /etc/profile resets PATH, dropping what sshd or a container image had put before the system's."""
    folders = login.split(os.pathsep)
    dropped = [folder for folder in inherited.split(os.pathsep) if folder not in folders]
    first_system = next((at for at, folder in enumerate(folders) if folder in _SYSTEM_FOLDERS), len(folders))
    return os.pathsep.join(filter(None, [*folders[:first_system], *dropped, *folders[first_system:]]))


def _cleaned(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith("SSH_") and name not in _SHELLS_OWN}


def _capture(argv: Sequence[str], env: Mapping[str, str], cwd: str, timeout: float) -> tuple[Shell | None, str]:
    # A file, not a pipe: start-up files may leave a daemon that holds the stream open.
    with tempfile.TemporaryFile() as stream:
        try:
            child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=env, cwd=cwd, start_new_session=True
            )
        except OSError as error:
            return None, str(error)
        watchdog = threading.Timer(timeout, os.killpg, (child.pid, signal.SIGKILL))
        watchdog.start()
        child.wait()
        watchdog.cancel()
        stream.seek(0)
        output, found, report = os.fsdecode(stream.read()).partition(_BEGIN)
    if not found:
        return None, output + (f"\nit took over {timeout:.0f} s" if child.returncode == -signal.SIGKILL else "")
    (reported, folder, limits, umask), _ = json.JSONDecoder().raw_decode(report)
    return Shell(_cleaned(reported), folder, limits, umask), output
