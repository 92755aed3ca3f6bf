"""`start_at_boot`: an entry in the user's crontab, or else a systemd user unit, that brings a node's jobs back.

The entry only names a script in the node's state folder. The script names the agent's version, and so is rewritten.
It starts supervisors and no agent, since an agent would serve later commands with the environment of cron.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
import shlex
import shutil
import socket
import subprocess
from typing import Iterator, Mapping

from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths, agent_command, runtime_dir
from spin_agent.system.capture import last_lines

# What sshd gave the agent and cron would not. The job's other variables come from the login shell, as ever.
_INHERITED = ("PATH", "SHELL", "TMPDIR", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
_TIMEOUT = 20.0
_SYSTEMD_RUNS = "/run/systemd/system"  # as in sd_booted(3)
_UNIT = """\
[Unit]
Description=Bring Spin's jobs back after a reboot
ConditionHost={host}

[Service]
Type=oneshot
ExecStart=/bin/sh "{script}"
RemainAfterExit=yes
KillMode=process

[Install]
WantedBy=default.target
"""


def install(node_paths: NodePaths, env: Mapping[str, str]) -> None:
    """`env` is the user's login environment."""
    _write_script(node_paths)
    with _alone():
        try:
            _install_in_crontab(node_paths, env)
        except AgentError:
            if not (_has("systemctl", env) and os.path.isdir(_SYSTEMD_RUNS)):
                raise
            _install_unit(node_paths, env)


def refresh(node_paths: NodePaths) -> None:
    """Make the entry, if there is one, start this version of the agent. `clean` may remove the one that it names."""
    if os.path.exists(_script(node_paths)):
        _write_script(node_paths)


def remove(node_paths: NodePaths, env: Mapping[str, str]) -> bool:
    """Return whether there was an entry."""
    with _alone():
        unit = _unit_path(node_paths, env)
        had_unit = os.path.exists(unit)
        if had_unit:
            _run(["systemctl", "--user", "disable", os.path.basename(unit)], env)
            os.unlink(unit)
        lines = _read_crontab(env) if _has("crontab", env) and not had_unit else []
        kept = [line for line in lines if line != _cron_line(node_paths)]
        if kept != lines:
            _write_crontab(kept, env)
    records.remove(_script(node_paths))
    return had_unit or kept != lines


def _script(node_paths: NodePaths) -> str:
    return f"{node_paths.folder}/at-boot.sh"


def _write_script(node_paths: NodePaths) -> None:
    variables = [f"{name}={os.environ[name]}" for name in _INHERITED if name in os.environ]
    command = shlex.join(["env", *variables, *agent_command("jobs.outages", *node_paths)])
    text = f"# Written by Spin for `start_at_boot`.\nexec {command} >>{shlex.quote(node_paths.log)} 2>&1\n"
    records.write_atomically(_script(node_paths), os.fsencode(text))


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Several nodes may be one machine, with one crontab."""
    with open(os.path.join(runtime_dir(), "boot.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _install_in_crontab(node_paths: NodePaths, env: Mapping[str, str]) -> None:
    if not (_has("crontab", env) and _may_cron_run()):
        raise AgentError("neither cron nor systemd runs there", "Install cron, and have it started at boot.")
    lines = _read_crontab(env)
    if _cron_line(node_paths) not in lines:
        _write_crontab([*lines, _cron_line(node_paths)], env)


def _may_cron_run() -> bool:
    """A container often has `crontab` and no daemon. Where other users' processes are hidden, assume that it runs."""
    for path in glob.iglob("/proc/[0-9]*/comm"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if b"cron" in file.read():
                return True
    return not os.path.exists("/proc/1/comm")


def _cron_line(node_paths: NodePaths) -> str:
    command = f"/bin/sh {shlex.quote(_script(node_paths))}"
    if "\n" in command or "%" in command:  # cron takes either for the command's end
        raise AgentError(f"a crontab cannot name {_script(node_paths)!r}", "Use a state folder with a plainer path.")
    return f"@reboot {command}"


def _read_crontab(env: Mapping[str, str]) -> list[str]:
    """Any failure but an absent crontab raises, since writing one then would erase the user's own lines."""
    try:
        text = _run(["crontab", "-l"], env)
    except AgentError as error:
        if "no crontab for" in error.cause or "No such file" in error.cause:  # the second is BusyBox's wording
            return []
        raise
    lines = text.split("\n")  # `splitlines` would also break a line at a form feed, say
    return lines if lines[-1] else lines[:-1]


def _write_crontab(lines: list[str], env: Mapping[str, str]) -> None:
    _run(["crontab", "-"], env, "".join(f"{line}\n" for line in lines))


def _unit_path(node_paths: NodePaths, env: Mapping[str, str]) -> str:
    name = f"spin-{hashlib.sha256(os.fsencode(node_paths.folder)).hexdigest()[:8]}.service"
    return os.path.join(env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "systemd", "user", name)


def _install_unit(node_paths: NodePaths, env: Mapping[str, str]) -> None:
    path, script = _unit_path(node_paths, env), _script(node_paths)
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"), ("$", "$$")):
        script = script.replace(special, escaped)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # The host is named, because a shared home would start the unit on every node.
    records.write_atomically(path, os.fsencode(_UNIT.format(host=socket.gethostname(), script=script)))
    _run(["systemctl", "--user", "enable", os.path.basename(path)], env)
    if _run(["loginctl", "show-user", str(os.getuid()), "--property=Linger"], env).strip() != "Linger=yes":
        raise AgentError("systemd starts your units only when you log in", "Run `loginctl enable-linger` there.")


def _has(program: str, env: Mapping[str, str]) -> bool:
    return shutil.which(program, path=env.get("PATH")) is not None


def _run(argv: list[str], env: Mapping[str, str], text: str = "") -> str:
    try:
        done = subprocess.run(
            argv,
            input=os.fsencode(text),
            capture_output=True,
            env={**env, "LC_ALL": "C"},
            timeout=_TIMEOUT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise AgentError(f"`{shlex.join(argv)}` took over {_TIMEOUT:.0f} s") from None
    if done.returncode:
        raise AgentError(f"`{shlex.join(argv)}` failed: {last_lines(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout)
