"""What every kind of cluster has: named nodes, and a controller with an environment of its own."""

import abc
import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from . import processes

CONTROLLER = "controller"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MARKER = "TEST_CLUSTER_HOST"  # in the environment: the folder of the host that the process runs on

_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "SHELL", "LD_LIBRARY_PATH")


def node_path(venv):
    return f"{os.path.abspath(venv)}/bin:{SYSTEM_PATH}" if venv else SYSTEM_PATH


class Cluster(abc.ABC):
    """Running from when it is made until it is closed."""

    _parent_folder = "/tmp"  # not $TMPDIR: sockets live below it, and their paths must be short

    def __init__(self, count):
        self.names = [f"node{index}" for index in range(count)]
        self.root = Path(tempfile.mkdtemp(prefix="spin-", dir=self._parent_folder)).resolve()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(_remove_tree, self.root)
        try:
            self._set_up_controller()
            self._start()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def home(self, node):
        """The home folder of a node, or of CONTROLLER, as seen from here."""
        return self.root / node / "home"

    def command(self, argv):
        """The argv that runs this one on the controller, as the same process. Run it with `env=cluster.env`."""
        return [os.fspath(argument) for argument in argv]

    def processes(self, node=None):
        """What runs on a node, on CONTROLLER, or anywhere. The cluster's own servers are left out."""
        hosts = [node] if node else [CONTROLLER, *self.names]
        return processes.describe(sorted(set(self._pids(hosts)) - self._server_pids()))

    def close(self):
        """End every process that was started in the cluster, and remove its files."""
        with self._cleanup:
            processes.kill_all(lambda: self._pids([CONTROLLER, *self.names]))

    @abc.abstractmethod
    def _start(self):
        """Bring the nodes up, leaving in `_cleanup` what must be undone once their processes are gone."""

    def _server_pids(self):
        return set()

    def _pids(self, hosts):
        markers = {str(self.root / host) for host in hosts}

        def belongs(process):
            # An ssh master overwrites its environment with a title, which holds the path of its socket.
            is_master = " ".join(process.cmdline).startswith(f"ssh: {self.root}/")
            return (is_master and CONTROLLER in hosts) or process.environ.get(MARKER) in markers

        marked = [process.pid for process in processes.describe(processes.recent_pids()) if belongs(process)]
        return [process.pid for process in processes.describe(processes.with_descendants(marked))]

    def _set_up_controller(self):
        home = self.home(CONTROLLER)
        folders = {
            "HOME": home,
            "XDG_CONFIG_HOME": home / ".config",
            "XDG_STATE_HOME": home / ".local/state",
            "XDG_CACHE_HOME": home / ".cache",
            "XDG_RUNTIME_DIR": self.root / "run",
            "TMPDIR": self.root / "tmp",
        }
        for folder in (*folders.values(), home / ".ssh"):
            folder.mkdir(mode=0o700, parents=True)
        self.ssh_config = home / ".ssh/config"
        self.ssh_config.touch(mode=0o600)
        self.env = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **{name: str(folder) for name, folder in folders.items()},
            "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', SYSTEM_PATH)}",
            "SPIN_SSH_CONFIG": str(self.ssh_config),
            MARKER: str(self.root / CONTROLLER),
        }


def _remove_tree(root):
    for parent, folders, _ in os.walk(root):  # tests make folders read-only
        for folder in folders:
            if not os.path.islink(path := os.path.join(parent, folder)):
                os.chmod(path, 0o700)
    shutil.rmtree(root)
