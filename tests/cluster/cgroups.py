"""Control groups of a cluster's own, below those of this process, so that the machine's stay as they are."""

import contextlib
import os
import shlex
from pathlib import Path

from .waiting import wait_until

_MOUNTS = Path("/sys/fs/cgroup")
_BUSY_PROCESSES = 6


def unavailable():
    return None if (_MOUNTS / "freezer").is_dir() else "the test clusters need cgroup v1"


class Cgroups:
    def __init__(self, name):
        self._folders = {}  # by the hierarchy's mount options; none for cgroup2
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, options, own = line.split(":", 2)
            parent = _mount_point(options) / own.lstrip("/")
            if parent.is_dir():
                self._folders[options] = parent / name

    def create(self):
        for options, folder in self._folders.items():
            folder.mkdir()
            if options == "cpuset":  # a new one has no cores and no memory
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (folder / name).write_text((folder.parent / name).read_text())
            if "cpu" in options.split(","):  # or on a busy machine all its processes together would count as one
                (folder / "cpu.shares").write_text(str(1024 * _BUSY_PROCESSES))

    def command(self, enter, shell_text):
        """The argv that runs shell text behind the prefix `enter`, seeing these groups as the roots of all."""
        join = "".join(f"echo $$ >{shlex.quote(str(folder))}/cgroup.procs\n" for folder in self._folders.values())
        mounts = [f"mount -t tmpfs -o mode=755 tmpfs {_MOUNTS}"]
        for options in self._folders:
            kind = f"cgroup -o {'none,' * options.startswith('name=')}{options}" if options else "cgroup2"
            mounts.append(f"mount -o X-mount.mkdir -t {kind} cgroup {_mount_point(options)}")
        inside = ["unshare", "--cgroup", "--mount", "bash", "-ec", "\n".join([*mounts, shell_text])]
        return ["sh", "-ec", f'{join}exec "$@"', "sh", *enter, *inside]

    def remove(self):
        def removed():
            for folder in self._folders.values():
                for group, _, _ in os.walk(folder, topdown=False):
                    with contextlib.suppress(OSError):  # busy, until the kernel has let go of its last process
                        os.rmdir(group)
            return not any(folder.exists() for folder in self._folders.values())

        wait_until(removed, "the control groups to empty")


def _mount_point(options):
    return _MOUNTS / (options.removeprefix("name=") or "unified")
