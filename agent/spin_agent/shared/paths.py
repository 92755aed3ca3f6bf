"""Where a node keeps things. Home may be shared between nodes, so state is keyed by the node; sockets are local."""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import stat
import sys
from typing import NamedTuple

from spin_agent.shared.errors import AgentError

AGENT_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_LONGEST_RUNTIME_DIR = 64  # a socket's whole path must fit in about 100 bytes


class NodePaths(NamedTuple):
    node: str
    home: str  # what `~` means in a workdir
    state: str

    @property
    def folder(self) -> str:
        return os.path.join(self.state, "nodes", self.node)

    @property
    def jobs(self) -> str:
        return os.path.join(self.folder, "jobs")

    @property
    def sweeps(self) -> str:
        return os.path.join(self.folder, "sweeps")

    @property
    def top(self) -> str:
        """Spin's state folder. Each Slurm allocation keeps its own state below it."""
        above = os.path.dirname(self.state)
        return os.path.dirname(above) if os.path.basename(above) == "slurm" and self.state[-1].isdigit() else self.state

    def neighbours(self) -> list[NodePaths]:
        """Every node that keeps its state in this home, in any allocation, this one included."""
        import glob  # here, since the controller's quick commands import this module

        top = glob.escape(self.top)
        found = [*glob.glob(f"{top}/nodes/*/"), *glob.glob(f"{top}/slurm/*/nodes/*/")]
        return [self._replace(state=state, node=node) for state, _, node, _ in (path.rsplit("/", 3) for path in found)]

    @property
    def log(self) -> str:
        return os.path.join(self.folder, "agent.log")

    def socket(self, purpose: str) -> str:
        key = hashlib.sha256(os.fsencode(f"{self.folder}\0{purpose}")).hexdigest()[:16]
        return os.path.join(runtime_dir(), key)

    def resolve(self, workdir: str) -> str:
        if workdir == "~" or workdir.startswith("~/"):
            workdir = workdir[2:]
        path = os.path.normpath(os.path.join(self.home, workdir))
        if path in ("/", os.path.normpath(self.home)):
            raise AgentError(f"the workspace would be {path} itself", "Set `workdir:` to a folder of its own.")
        return path


def is_listening(socket_path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(socket_path) in (0, errno.EAGAIN)


def runtime_dir(*preferred: str | None) -> str:
    """Return a folder on local disk that only this user can enter, passing over any that someone else has made."""
    for parent in (*preferred, os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"):
        path = os.path.join(parent or "", f"spin-{os.getuid()}")
        if not os.path.isabs(path) or len(os.fsencode(path)) > _LONGEST_RUNTIME_DIR:
            continue
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            pass
        except OSError:
            continue
        found = os.lstat(path)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return path
    raise AgentError("no private folder for sockets can be made in /tmp", "Point TMPDIR at a short, writable path.")


def warm_socket(node: str) -> str:
    """Where this version of the agent offers warm starts."""
    return os.path.join(runtime_dir(), "warm-" + hashlib.sha256(os.fsencode(f"{AGENT_ROOT}\0{node}")).hexdigest()[:12])


def agent_command(module: str, *args: str) -> list[str]:
    """The argv that runs one of the agent's modules, untouched by the user's Python settings."""
    code = f"import sys; sys.path.insert(0, sys.argv[1]); from spin_agent.{module} import main; main(*sys.argv[2:])"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, AGENT_ROOT, *args]
