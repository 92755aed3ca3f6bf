"""One node of a NamespaceCluster: its own processes, hostname and folders over this machine's system files."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil

from .network import SYSTEM_ENV, run
from .waiting import wait_until

HOME = "/srv"
_PRIVATE = ("/tmp", "/root", "/home", HOME)


class Machine:
    def __init__(self, name, folder, *, home, etc, visible, enter):
        """`etc` holds sshd_config, passwd and group. `visible` paths are not hidden by the node's own folders."""
        self.name = name
        self._folder = folder
        self._home = home
        self._etc = etc
        self._visible = visible
        self._enter = enter
        self._unshare = None
        self._log = folder / "log"
        self._ready = folder / "sshd.pid"  # written once sshd listens
        self.server_pids = set()

    def power_on(self):
        if self._unshare:
            raise RuntimeError(f"{self.name} is already running")
        shutil.rmtree(self._folder / "tmp", ignore_errors=True)
        for name, mode in (("tmp", 0o1777), ("root", 0o755), ("home", 0o755)):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
            (self._folder / name).chmod(mode)
        (self._folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")
        (self._folder / "init").write_text(self._init_script())
        self._ready.unlink(missing_ok=True)
        with self._log.open("a") as log:
            self._unshare = subprocess.Popen(
                [*self._enter, "unshare", "--uts", "--pid", "--fork", "--mount-proc", "bash", self._folder / "init"],
                env=SYSTEM_ENV,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                umask=0o022,
            )

    def await_sshd(self):
        def listening():
            if self._unshare.poll() is not None:
                raise RuntimeError(f"{self.name} did not start:\n{self._log.read_text()}")
            return self._ready.exists()

        wait_until(listening, f"sshd on {self.name}", timeout=120)
        (init,) = psutil.Process(self._unshare.pid).children()
        self._init_pid = init.pid
        self.server_pids = {self._unshare.pid, init.pid, *(child.pid for child in init.children())}

    def enter(self):
        """The argv prefix that runs a program inside the node."""
        return ["nsenter", f"--target={self._init_pid}", "--net", "--mount", "--pid", "--uts"]

    def run(self, shell_text):
        return run(*self.enter(), "sh", "-ec", shell_text)

    def reap(self):
        """Collect the node once its processes have been killed."""
        if self._unshare:
            self._unshare.communicate()
        self._unshare = None
        self.server_pids = set()

    def _init_script(self):
        own = {target: self._home if target == HOME else self._folder / target[1:] for target in _PRIVATE}
        commands = [["set", "-e"], ["hostname", self.name], ["mount", "--bind", self._folder / "hosts", "/etc/hosts"]]
        commands += [["mount", "--bind", self._etc / name, f"/etc/{name}"] for name in ("passwd", "group")]
        for target, source in own.items():
            for path in self._visible:
                if path.is_relative_to(target):
                    commands.append(["mount", "--bind", "-o", "X-mount.mkdir", path, source / path.relative_to(target)])
            if os.path.isdir(target):
                commands.append(["mount", "--rbind", source, target])
        commands += [
            ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"],
            ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run"],
            ["mkdir", "/run/sshd"],
            ["/usr/sbin/sshd", "-f", self._etc / "sshd_config", "-E", self._log, "-o", f"PidFile={self._ready}"],
            # Bash reaps orphans while it reads. Its input closes if the test dies, and the node goes with it.
            ["read"],
        ]
        return "".join(shlex.join(map(str, command)) + "\n" for command in commands)


def python_folders(venv):
    """What must be in sight for a virtual environment's Python to run."""
    venv = Path(venv).absolute()
    python = venv / "bin/python"
    linked = python.parent / python.readlink() if python.is_symlink() else python
    return [venv, linked.parents[1], python.resolve().parents[1]]
