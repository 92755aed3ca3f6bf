"""The user's own ssh, so that whatever `ssh node` reaches, Spin reaches.

The first command leaves a ControlPersist master that forwards a local socket to the agent's. Later commands connect to
that socket and start no process at all. If it is refused, an exec through the master bridges to the agent, or starts
it; if it is silent, the master is stale and is replaced.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import threading
import time

from spin.cache import key_of
from spin.config import Node, SetConfig
from spin.reporter import Reporter
from spin.transport import bootstrap, ssh_errors, ssh_settings
from spin.transport.base import Transport
from spin.transport.link import Link
from spin_agent import records

_HANDSHAKES_PER_SERVER = 8  # sshd starts dropping at ten unfinished ones, and every jump counts at the bastion
_TRIES = 5
_PROMPT_TIMEOUT = 300.0
_OPTIONS = [
    "-T",
    "-x",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",  # the user's LocalForward lines are for their own sessions
    "-oControlMaster=auto",
    "-oControlPersist=600",
    "-oServerAliveInterval=5",
    "-oServerAliveCountMax=4",
    "-oStreamLocalBindUnlink=yes",
    "-oLogLevel=INFO",
]


class OpenSsh(Transport):
    def __init__(self, config: SetConfig, reporter: Reporter) -> None:
        super().__init__(config, reporter)
        self._stamp = ssh_settings.stamp()
        self._gates: dict[str, threading.Semaphore] = {}
        self._terminal = os.ttyname(0) if os.isatty(0) and os.isatty(2) else None

    def connect(self, node: Node) -> Link:
        forwarded = self._forwarded(node)
        before = _inode(forwarded)
        stale = False
        try:
            return self._connect_warm(node, forwarded)
        except TimeoutError:
            stale = True
        except OSError:
            pass
        with open(f"{forwarded}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of many commands at once, one logs in
            if _inode(forwarded) != before:
                with contextlib.suppress(OSError):
                    return self._connect_warm(node, forwarded)
            elif stale:
                self.disconnect(node)
            link = self._log_in(node)
            self._control(node, "forward", "-L", f"{forwarded}:{link.agent_socket}")
            return link

    def disconnect(self, node: Node) -> None:
        if os.path.exists(self._master(node)):
            self._control(node, "exit")
        records.remove(self._master(node))
        records.remove(self._forwarded(node))

    def _forwarded(self, node: Node) -> str:
        config = self.config
        return self._socket_path(node, config.identity, config.jump, config.python, self._stamp)

    def _master(self, node: Node) -> str:
        return f"{self._forwarded(node)}m"

    def _log_in(self, node: Node) -> Link:
        import random

        from spin.transport.pipe import PipeFailure, open_link

        config_file = self._write(ssh_settings.layered(self.config.identity, batch=self._terminal is None))
        argv = ["ssh", "-F", config_file, *_OPTIONS, "-S", self._master(node).replace("%", "%%")]
        argv += [*ssh_settings.destination(self.config, node), bootstrap.shell_command(self.config.python)]
        timeout = _PROMPT_TIMEOUT if self._terminal else bootstrap.TIMEOUT
        tries = 0
        while True:
            try:
                with self._gate(config_file, node):
                    link, stderr = open_link(node.name, argv, env=self._prompting_env(), timeout=timeout)
            except FileNotFoundError:
                raise ssh_errors.unreachable(node, ("there is no ssh here", "Use `transport: asyncssh`.")) from None
            except PipeFailure as failure:
                meaning = ssh_errors.explain(failure.exit_code, failure.stderr, self.config.python)
                tries += 1
                if meaning != ssh_errors.DROPPED or tries == _TRIES:  # a refused login above all: retries earn a ban
                    raise ssh_errors.unreachable(node, meaning) from None
                time.sleep(random.uniform(0.1, 0.3) * 2**tries)
            else:
                if "Permanently added" in stderr:
                    self.reporter.note(f"{node.name}: accepted its host key, which was new")
                return link

    def _gate(self, config_file: str, node: Node) -> contextlib.AbstractContextManager[object]:
        if len(self.config.nodes) + len(self.config.spares) <= _HANDSHAKES_PER_SERVER:
            return contextlib.nullcontext()
        settings = ssh_settings.effective(config_file, self.config, node)
        direct = f"{settings.get('hostname')}:{settings.get('port')}"
        server = settings.get("proxyjump", "").partition(",")[0] or settings.get("proxycommand") or direct
        return self._gates.setdefault(server, threading.Semaphore(_HANDSHAKES_PER_SERVER))

    def _prompting_env(self) -> dict[str, str] | None:
        """ssh runs away from the terminal, so that Ctrl-C does not cut the link; its prompts come back by askpass."""
        if self._terminal is None:
            return None
        import shlex

        askpass = shlex.join([sys.executable, "-I", os.path.join(os.path.dirname(__file__), "askpass.py")])
        return {
            **os.environ,
            "SSH_ASKPASS": self._write(f'#!/bin/sh\nexec {askpass} "$0" "$@"\n'),
            "SSH_ASKPASS_REQUIRE": "force",
            "SPIN_TERMINAL": self._terminal,
            "SPIN_CONTROLLER": str(os.getpid()),
        }

    def _write(self, text: str) -> str:
        path = os.path.join(self._sockets, key_of(text))
        if not os.access(path, os.X_OK):
            records.write_atomically(path, os.fsencode(text), durable=False)
            os.chmod(path, 0o700)
        return path

    def _control(self, node: Node, *request: str) -> None:
        import subprocess

        argv = ["ssh", "-F", os.devnull, "-S", self._master(node).replace("%", "%%"), "-O", *request, "--", node.host]
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)


def _inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns
