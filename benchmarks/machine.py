"""What the figures were measured on."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

_TOOLS = {"OpenSSH": "ssh -V", "rsync": "rsync --version", "pdsh": "pdsh -V", "clush": "clush --version"}


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "CPU": f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "load at the start": f"{os.getloadavg()[0]:.1f}",
        "Linux": platform.release(),
        "Python": platform.python_version(),
        **{name: _tool_version(command) for name, command in _TOOLS.items()},
        **{name: _package_version(name) for name in ("paramiko", "torch")},
    }


def _tool_version(command):
    status, output = subprocess.getstatusoutput(command)
    version = re.search(r"\d+\.\d[\w.]*", output)
    return version[0] if version and status == 0 else "missing"


def _package_version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
