import functools
import os
import re
import shutil
import sys
from pathlib import Path

from . import machine, processes
from .base import CONTROLLER, SYSTEM_PATH, Cluster, node_path
from .credentials import Credentials
from .network import Network, run

_REPOSITORY = Path(__file__).resolve().parents[2]
_PACKAGES = {"sshd": "openssh-server", "ssh": "openssh-client", "ip": "iproute2", "nft": "nftables"}
_DELAY_PACKAGES = {"vde_switch": "vde-switch", "wirefilter": "vde-wirefilter"}
_UNPRIVILEGED_ID = 2077


class NamespaceCluster(Cluster):
    """Stock Linux hosts, each running OpenSSH's sshd in namespaces of its own. Needs root.

    As on Debian, a node's hostname resolves to 127.0.1.1. Nodes have no keys to each other. Each has its own home
    (/srv), /tmp, /run and /dev/shm, and sees nothing of this machine's /tmp, /root or /home but the repository, the
    running Python, `venv` and the paths in `visible`. The controller sees all of this machine's files.

    `rate` (Mbit/s, outgoing) and `delay` (ms, each way) apply to the controller's link. With `slow_nodes`, the rate
    is every node's instead, and the delay is the last node's. `user` names an unprivileged login to use instead of
    root. `sshd_options` are lines of sshd_config, and win over the cluster's own.
    """

    _parent_folder = "/var/tmp"  # nodes need these files, and have a /tmp of their own

    def __init__(
        self,
        count,
        *,
        venv=None,
        rate=None,
        delay=None,
        slow_nodes=False,
        shared_home=False,
        user=None,
        shell="/bin/bash",
        sshd_options="",
        visible=(),
    ):
        if reason := self.available(delay=bool(delay)):
            raise RuntimeError(reason)
        self.user = user or "root"
        self._uid = 0 if self.user == "root" else _UNPRIVILEGED_ID
        self._venv = venv
        self._rate = rate
        self._delay = delay
        self._slow_nodes = slow_nodes
        self._shared_home = shared_home
        self._shell = shell
        self._sshd_options = sshd_options
        pythons = [*machine.python_folders(sys.prefix), *(machine.python_folders(venv) if venv else [])]
        self._visible = sorted({Path(os.path.abspath(path)) for path in (_REPOSITORY, *pythons, *visible)})
        self._network = None
        self._machines = {}
        super().__init__(count)

    @staticmethod
    @functools.cache
    def available(delay=False):
        """Why this machine cannot run such a cluster, or None if it can."""
        if sys.platform != "linux" or os.geteuid() != 0:
            return "real SSH hosts need root on Linux"
        packages = _PACKAGES | (_DELAY_PACKAGES if delay else {})
        if missing := [package for tool, package in packages.items() if not shutil.which(tool, path=SYSTEM_PATH)]:
            return f"real SSH hosts need {', '.join(missing)}"
        try:
            probe = "ip link add name br0 type bridge; ip link add name near type veth peer name far"
            run("unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "sh", "-ec", probe)
        except (OSError, RuntimeError) as error:
            return f"namespaces are not allowed here: {error}"
        return None

    def home(self, node):
        if node == CONTROLLER:
            return super().home(node)
        return self.root / ("shared" if self._shared_home else node) / "srv"

    def command(self, argv):
        # ssh finds ~ in /etc/passwd, not in $HOME.
        script = 'mount --bind "$0" /etc/passwd && exec "$@"'
        passwd = str(self.root / CONTROLLER / "passwd")
        return [*self._network.enter(CONTROLLER), "/bin/sh", "-c", script, passwd, *super().command(argv)]

    def address(self, node):
        return self._network.addresses[node]

    def port(self, node):
        return 22

    def run_on(self, node, shell_text):
        """Run shell text as root inside the node, without ssh. Returns its output, and raises if it fails."""
        return self._machines[node].run(shell_text)

    def sent(self, host=CONTROLLER):
        """Bytes that the controller, or a node, has put on the wire so far."""
        return self._network.sent(host)

    def cut(self, node):
        """Pull the cable of a node, or of CONTROLLER."""
        self._network.set_cable(node, connected=False)

    def heal(self, node):
        self._network.set_cable(node, connected=True)

    def partition(self, groups):
        """Drop traffic between groups of nodes; those in no group form one more. The controller still reaches all."""
        self._network.partition(groups)

    def isolate_peers(self):
        self.partition([node] for node in self.names)

    def rejoin_peers(self):
        self.partition([])

    def crash(self, node):
        """Kill all that runs on the node. Its peers see their connections close; `cut` it first for silence."""
        processes.kill_all(lambda: self._pids([node]))
        self._machines[node].reap()

    def boot(self, node):
        """Start a crashed node again, with the same home and an empty /tmp."""
        self._machines[node].power_on()
        self._machines[node].await_sshd()

    def _start(self):
        self.root.chmod(0o755)
        self.env["PDSH_RCMD_TYPE"] = "ssh"
        self._start_network()
        self.credentials = Credentials(self.root, self.ssh_config.parent)
        endpoints = {node: (self.address(node), self.port(node)) for node in self.names}
        self.ssh_config.write_text(self.credentials.introduce(endpoints, self.user))
        self._write_accounts()
        self._write_sshd_config()
        for node in self.names:
            self._add_machine(node).power_on()
        for node in self.names:
            self._machines[node].await_sshd()
        self._network.await_links()

    def _start_network(self):
        self._network = Network(self.root.name, self.names)
        self._cleanup.callback(self._network.remove)
        self._network.build()
        slow = self.names if self._slow_nodes else [CONTROLLER]
        if self._rate:
            for host in slow:
                self._network.limit(host, self._rate)
        if self._delay:
            self._network.delay(slow[-1], self._delay, self.root / "wire")

    def _add_machine(self, node):
        home = self.home(node)
        home.mkdir(parents=True, exist_ok=True)
        os.chown(home, self._uid, self._uid)
        self._machines[node] = machine.Machine(
            node, self.root / node, home=home, etc=self.root, visible=self._visible, enter=self._network.enter(node)
        )
        self._cleanup.callback(self._machines[node].reap)
        return self._machines[node]

    def _write_accounts(self):
        # The first line for a name wins, so these shadow the machine's own.
        passwd, group = Path("/etc/passwd").read_text(), Path("/etc/group").read_text()
        login = f"{self.user}:*:{self._uid}:{self._uid}::{machine.HOME}:{self._shell}\n"
        (self.root / "passwd").write_text(login + passwd)
        (self.root / "group").write_text(f"{self.user}:x:{self._uid}:\n{group}")
        (self.root / CONTROLLER / "passwd").write_text(f"root:*:0:0::{self.home(CONTROLLER)}:/bin/bash\n{passwd}")

    def _write_sshd_config(self):
        ours = (
            f"HostKey {self.credentials.host_key}\nAuthorizedKeysFile {self.credentials.authorized_keys}\n"
            "StrictModes no\nPermitRootLogin yes\nPasswordAuthentication no\nUsePAM no\n"
            f'SetEnv "PATH={node_path(self._venv)}"\nSubsystem sftp internal-sftp\n'
        )
        # An option's first value wins, but a Match block runs to the end of the file.
        general, *match_blocks = re.split(r"(?im)^(?=\s*Match\s)", self._sshd_options)
        (self.root / "sshd_config").write_text("\n".join([general, ours, *match_blocks]))

    def _pids(self, hosts):
        return self._network.pids(hosts) if self._network else []

    def _server_pids(self):
        return set().union(*(each.server_pids for each in self._machines.values()))
