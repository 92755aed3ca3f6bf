"""What the user has after logging in to this node: variables, resource limits, umask and shell functions."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import re
import shlex
import tempfile
import threading
from typing import Iterator, Mapping

from spin_agent.shared.jobs import Login
from spin_agent.shared.rpc import in_background
from spin_agent.system.capture import REPORT_COMMAND, Shell, capture, last_lines, without_session

_TIMEOUT = 20.0
_START_UP_FILES = (
    "/etc/profile /etc/profile.d/* /etc/environment /etc/bash.bashrc /etc/bashrc /etc/zsh/z* ~/.profile "
    "~/.bash_profile ~/.bash_login ~/.bashrc ~/.bash_aliases ~/.bashrc.d/* ~/.zshenv ~/.zprofile ~/.zshrc ~/.zlogin "
    "~/.cshrc ~/.tcshrc ~/.login ~/.config/fish/config.fish ~/.config/fish/conf.d/* ~/.condarc "
    "~/bin ~/.local/bin"  # a stock .profile adds these two only if they exist
)
_READ_FOR_COMMANDS = ("~/.bashrc", "~/.zshenv", "~/.cshrc", "~/.tcshrc", "~/.config/fish")  # by `ssh node COMMAND`
_SOURCED = r"""(?:^|[\s;&|])(?:\.|source)\s+["']?(~|\$HOME|\$\{HOME\}|)["']?([^\s"';&|)$]+)"""
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_MULTIPLEXERS = ("tmux", "screen", "zellij", "byobu", "byobu-launcher")
_DEFINITIONS = "\0spin-definitions\0"
_BASH_REPORT = f'printf "\\0spin-definitions\\0"; alias -p; declare -f; {REPORT_COMMAND}'
# Exported to bash, so that start-up files which end in `exec tmux`, `exec zsh` or `exit` report before they leave.
_IN_LOGIN_SHELL = "[[ $- = *i* && $BASHPID = $$ ]]"
_BASH_OVERRIDES = {
    "BASH_FUNC_exit%%": f"""() {{
        if {_IN_LOGIN_SHELL}; then unset -f exec exit; {_BASH_REPORT}; fi
        builtin exit "$@"
    }}""",
    "BASH_FUNC_exec%%": f"""() {{
        if [ $# = 0 ] || ! {_IN_LOGIN_SHELL}; then builtin exec "$@"; return; fi
        case " $* " in *[" "/]"zsh "*|*[" "/]"fish "*) command "$@" -i -c {shlex.quote(REPORT_COMMAND)};; esac
        exit
    }}""",
}


class LoginEnvironment:
    """The user's login environment, cached until a start-up file changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._login: Login | None = None
        self._sourced: list[str] = []
        self._stamp: list[tuple[str, int]] = []
        self._inherited = Shell(without_session(os.environ), os.path.expanduser("~"), {}, None)
        self._program = os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell
        self._added_at_start: dict[str, set[str]] = {}

    def get(self, base_env: dict[str, str] | None = None) -> dict[str, str]:
        return dict(self.login(base_env)["env"])

    def login(self, base_env: dict[str, str] | None = None) -> Login:
        """Return the login environment. A transport with no login shell passes `base_env`, which is used instead."""
        if base_env:
            return Login(env=base_env, limits={}, umask=None, definitions="", warnings=[])
        with self._lock:
            if self._login is None or self._stamp != _stamp(self._sourced):
                self._sourced = _sourced_files()
                self._stamp = _stamp(self._sourced)
                self._login = _log_in(self._program, self._start())
            return self._login

    def _start(self) -> Shell:
        """What a new agent would inherit now. sshd ran start-up files before this one, and they may have changed."""
        if "SSH_CLIENT" not in os.environ:
            return self._inherited
        if self._login is None:
            if any(os.path.exists(os.path.expanduser(path)) for path in _READ_FOR_COMMANDS):
                in_background(self._note_additions)
            return self._inherited
        env = dict(self._inherited.env)
        for name, added in self._added_at_start.items():
            kept = [part for part in env.pop(name, "").split(os.pathsep) if part not in added]
            if any(kept):
                env[name] = os.pathsep.join(kept)
        return self._as_sshd_would(env) or self._inherited

    def _note_additions(self) -> None:
        """Find which variables, and which parts of lists such as PATH, the agent got from start-up files."""
        bare = {name: os.environ[name] for name in ("HOME", "USER", "LOGNAME", "SHELL") if name in os.environ}
        bare["PATH"] = os.pathsep.join(_SYSTEM_FOLDERS)
        if shell := self._as_sshd_would(bare):
            self._added_at_start = {
                name: set(value.split(os.pathsep)) - set(bare.get(name, "").split(os.pathsep))
                for name, value in shell.env.items()
            }

    def _as_sshd_would(self, env: Mapping[str, str]) -> Shell | None:
        start = self._inherited._replace(env={**env, "SSH_CLIENT": os.environ["SSH_CLIENT"]})  # bash checks this
        return capture([self._program, "-c", REPORT_COMMAND], start, _TIMEOUT)[0]


def _log_in(program: str, start: Shell) -> Login:
    # Interactive, because a stock .bashrc otherwise returns before conda's lines. csh takes -l only on its own.
    name = os.path.basename(program)
    flags = [] if name.endswith("csh") else ["-l", "-i"]
    argv = [program, *flags, "-c", _BASH_REPORT if name == "bash" else REPORT_COMMAND]
    warnings = []
    shell, output = capture(argv, start, _TIMEOUT)
    if shell is None and not output.endswith(f"it took over {_TIMEOUT:.0f} s"):
        with _reporting_before_leaving(start) as env:
            shell, output = capture(argv, start._replace(env=env), _TIMEOUT)
        if shell:
            stand_ins = env["PATH"].partition(os.pathsep)[0]
            kept = {name: value for name, value in shell.env.items() if name not in _BASH_OVERRIDES}
            kept["PATH"] = os.pathsep.join(one for one in kept.get("PATH", "").split(os.pathsep) if one != stand_ins)
            shell = shell._replace(env=kept)
    if shell is None:
        warnings.append(
            f"its start-up files for {name} do not run to their end without a terminal ({last_lines(output)}), so this "
            "command may lack what they set. Put the line at fault under `if [ -t 0 ]`."
        )
        shell, output = capture([program, *flags[:1], *argv[-2:]], start, _TIMEOUT)
    shell = shell or start
    env = {**shell.env, "PATH": _restore_path(shell.env.get("PATH", ""), start.env.get("PATH", ""))}
    definitions = output.partition(_DEFINITIONS)[2]
    return Login(env=env, limits=shell.limits, umask=shell.umask, definitions=definitions, warnings=warnings)


@contextlib.contextmanager
def _reporting_before_leaving(start: Shell) -> Iterator[dict[str, str]]:
    """Yield an environment in which tmux and similar programs, started from any shell, run REPORT_COMMAND instead."""
    with tempfile.TemporaryDirectory() as folder:
        for name in _MULTIPLEXERS:
            with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
                file.write(f"#!/bin/sh\nexec {REPORT_COMMAND}\n")
        yield {**start.env, **_BASH_OVERRIDES, "PATH": os.pathsep.join([folder, start.env.get("PATH", os.defpath)])}


def _start_up_files() -> list[str]:
    """Most of them do not exist. Each job's start looks at them all, so only a pattern is globbed."""
    patterns = [os.path.expanduser(pattern) for pattern in _START_UP_FILES.split()]
    return [path for pattern in patterns for path in (glob.glob(pattern) if "*" in pattern else [pattern])]


def _sourced_files() -> list[str]:
    """The files that start-up files read with `.` or `source`, as far as their paths are spelled out."""
    home, paths = os.path.expanduser("~"), _start_up_files()
    known = len(paths)
    for path in filter(os.path.isfile, paths):  # the list grows as it is read
        with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
            for prefix, rest in re.findall(_SOURCED, file.read(1 << 20), re.MULTILINE):
                found = home + rest if prefix else os.path.join(home, rest)
                if found not in paths and "\0" not in found and len(paths) < known + 200:
                    paths.append(found)
    return paths[known:]


def _stamp(sourced: list[str]) -> list[tuple[str, int]]:
    stamp = []
    for path in (*_start_up_files(), *sourced):
        with contextlib.suppress(OSError):
            stamp.append((path, os.stat(path).st_ctime_ns))
    return stamp


def _restore_path(login: str, inherited: str) -> str:
    """Put back the folders that sshd or a container image added to PATH, since Debian's /etc/profile resets it."""
    folders = login.split(os.pathsep)
    dropped = [folder for folder in inherited.split(os.pathsep) if folder not in folders]
    first_system = next((at for at, folder in enumerate(folders) if folder in _SYSTEM_FOLDERS), len(folders))
    return os.pathsep.join(filter(None, [*folders[:first_system], *dropped, *folders[first_system:]]))
