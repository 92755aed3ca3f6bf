import getpass
import json
import shutil
import subprocess
import sys
from pathlib import Path

from .base import MARKER, Cluster, node_path
from .credentials import Credentials


class LoopbackCluster(Cluster):
    """SSH hosts that need neither root nor sshd: one port of 127.0.0.1 and one home folder each.

    With a password, the nodes accept it and no key.
    """

    def __init__(self, count, *, venv=None, password=None):
        self.user = getpass.getuser()
        self._venv = venv
        self._password = password
        self._server = None
        super().__init__(count)

    def address(self, node):
        return "127.0.0.1"

    def port(self, node):
        return self._ports[node]

    def _start(self):
        self.credentials = Credentials(self.root, self.ssh_config.parent)
        settings = {
            "host_key": str(self.credentials.host_key),
            "authorized_keys": str(self.credentials.authorized_keys),
            "password": self._password,
            "nodes": {node: self._make_node(node) for node in self.names},
        }
        log = self.root / "server.log"
        with log.open("w") as stderr:
            self._server = self._cleanup.enter_context(
                subprocess.Popen(
                    [sys.executable, Path(__file__).with_name("loopback_server.py")],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    text=True,
                    start_new_session=True,
                )
            )
        self._cleanup.callback(self._server.kill)
        print(json.dumps(settings), file=self._server.stdin, flush=True)
        if not (reply := self._server.stdout.readline()):
            raise RuntimeError(f"the SSH server did not start:\n{log.read_text()}")
        self._ports = json.loads(reply)
        endpoints = {node: (self.address(node), self.port(node)) for node in self.names}
        self.ssh_config.write_text(self.credentials.introduce(endpoints, self.user))

    def close(self):
        if self._server:  # first, or it could start a command after the others are gone
            self._server.kill()
        super().close()

    def _make_node(self, node):
        """Make its folders, and return the environment of its logins."""
        folder = self.root / node
        folders = {"HOME": self.home(node), "TMPDIR": folder / "tmp", "XDG_RUNTIME_DIR": folder / "run"}
        for path in folders.values():
            path.mkdir(mode=0o700, parents=True)
        return {
            **{name: str(path) for name, path in folders.items()},
            "PATH": node_path(self._venv),
            "SHELL": shutil.which("bash") or "/bin/sh",
            "USER": self.user,
            "LOGNAME": self.user,
            MARKER: str(folder),
        }
