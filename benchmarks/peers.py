"""What people use instead of Spin, as commands for a lab's controller."""

import shlex
import sys

from . import trees
from .lab import PROGRAMS

FOLDER = "copy"  # in each node's home
_MULTIPLEXED = ["-oControlMaster=auto", "-oControlPersist=600", "-oControlPath=~/.ssh/%n"]
_MULTIPLEXED_TEMPLATE = " ".join(_MULTIPLEXED).replace("%", "%%")  # pdsh and clush both expand % themselves


def copies(lab):
    return [lab.home(node) / FOLDER for node in lab.nodes]


def connect(lab):
    """Leave the ControlPersist masters running, for every peer that uses them."""
    lab.time(shell(in_parallel(ssh(node, "true") for node in lab.nodes)))


def shell(*steps):
    return ["sh", "-ec", "\n".join(steps)]


def in_parallel(commands):
    """Shell text that starts all the commands, and fails if one does."""
    starts = [f"{shlex.join(argv)} & pid{number}=$!" for number, argv in enumerate(commands)]
    return "\n".join([*starts, *(f"wait $pid{number}" for number in range(len(starts)))])


def ssh(node, command):
    return ["ssh", *_MULTIPLEXED, node, command]


def rsync(lab, source=None):
    """Shell text: one rsync for each node, all at once, with ControlPersist."""
    options = ["-az", "--delete", "-e", shlex.join(["ssh", *_MULTIPLEXED])]
    options += [f"--exclude=/{name}" for name in trees.SETTINGS]
    return in_parallel(["rsync", *options, f"{source or lab.project}/", f"{node}:{FOLDER}/"] for node in lab.nodes)


def time_rsync(lab, source=None):
    return lab.time(shell(rsync(lab, source)))


def time_sftp(lab):
    return lab.time([sys.executable, PROGRAMS / "sftp_loop.py", FOLDER, ",".join(lab.nodes), *trees.SETTINGS])


def time_pdsh(lab, *command, warm=False):
    """As installed, pdsh logs in anew each time."""
    env = {"PDSH_SSH_ARGS_APPEND": _MULTIPLEXED_TEMPLATE} if warm else {}
    return lab.time(["pdsh", "-R", "ssh", "-S", "-w", ",".join(lab.nodes), *command], env)


def time_clush(lab, *command):
    return lab.time(["clush", "-S", "--nostdin", "-o", _MULTIPLEXED_TEMPLATE, "-w", ",".join(lab.nodes), *command])
