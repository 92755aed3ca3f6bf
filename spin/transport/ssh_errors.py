"""What a failed SSH login means, and what to do about it."""

from __future__ import annotations

import re

from spin.config import Node
from spin.errors import Unreachable

DENIED = (
    "the login was refused",
    "Check the user and the key (`identity:`, ssh-add). For a password, use `transport: asyncssh`.",
)
CHANGED_KEY = (
    "its host key has changed",
    "If the machine was reinstalled, remove the old key with `ssh-keygen -R HOST`; if not, someone may be in between.",
)
UNKNOWN_KEY = ("its host key is unknown, and your ssh settings refuse new ones", "Add the key to known_hosts.")
UNKNOWN_HOST = ("its host name is unknown", "Check the spelling, and ~/.ssh/config.")
REFUSED = ("the connection was refused", "Check the port, and that sshd is running.")
NO_ANSWER = ("it does not answer", "Check that it is up and reachable, or leave it out with --nodes.")
DROPPED = ("the SSH server keeps closing the connection", "It may be overloaded, or may have banned this address.")

_CHATTER = r"(?m)^(debug\d|OpenSSH_|Authenticated to|Transferred:|Bytes per second).*\n?"  # of ssh -v
_BY_MESSAGE = [
    (r"IDENTIFICATION HAS CHANGED|Host key for \S+ has changed", CHANGED_KEY),
    (r"Host key verification failed", UNKNOWN_KEY),
    (r"Permission denied \(|Too many authentication failures", DENIED),
    (r"Could not resolve hostname|open failed: .*(not known|name resolution)", UNKNOWN_HOST),
    (r"Connection refused", REFUSED),
    (r"timed out|No route to host|Network is unreachable|Host is down|not responding", NO_ANSWER),
    (r"exchange_identification|Connection (closed|reset)|Broken pipe|closed by remote|mux_client", DROPPED),
]


def explain(exit_code: int | None, stderr: str, python: str) -> tuple[str, str]:
    """Return the cause and the next step. ssh's own failures exit with 255; other codes are the remote command's."""
    stderr = re.sub(_CHATTER, "", stderr)
    if exit_code in (255, None):
        for pattern, meaning in _BY_MESSAGE:
            if re.search(pattern, stderr):
                return meaning
    if exit_code in (126, 127) or re.search(rf"{re.escape(python)}: Command not found", stderr):
        return f"there is no {python} there", "Install Python 3.8 or later, or set `python:` to its full path."
    if exit_code is None:
        return "the login hangs", "Try ssh by hand: a start-up file may be waiting for input."
    last_line = stderr.strip().rpartition("\n")[2]
    if exit_code == 255 and not last_line:
        return DROPPED
    cause = (
        f"{'ssh failed' if exit_code == 255 else 'the agent did not start'}: {last_line or f'exit code {exit_code}'}"
    )
    return cause, f"Check that `ssh HOST {python} -V` works. A proxy that insists on a terminal cannot be used."


def unreachable(node: Node, meaning: tuple[str, str]) -> Unreachable:
    return Unreachable(*meaning, nodes=[node.name])
