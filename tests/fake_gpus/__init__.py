"""A stand-in for nvidia-smi, for machines that have no GPU."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path


def install(folder):
    shutil.copy(Path(__file__).with_name("nvidia_smi.py"), folder)
    program = folder / "nvidia-smi"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -IS "${{0%/*}}/nvidia_smi.py" "$@"\n')
    program.chmod(0o755)


def describe(folder, nodes):
    """Say what it reports on each node, or on "all"."""
    (folder / "nodes.new").write_text(json.dumps(nodes))
    (folder / "nodes.new").replace(folder / "nodes.json")


class FakeGpus:
    """Healthy GPUs, which other people's processes can take and leave."""

    def __init__(self, folder, count):
        self.folder = folder
        self._gpus = [{"uuid": f"GPU-{os.urandom(8).hex()}"} for _ in range(count)]  # claims go by these
        folder.mkdir(parents=True)
        install(folder)
        self.set_users({})

    @classmethod
    def on_node(cls, home, count):
        """Put it on the PATH of a node's login shell."""
        (home / ".profile").write_text("PATH=~/bin:$PATH\n")
        return cls(home / "bin", count)

    def set_users(self, pids_by_gpu):
        apps = [
            {"gpu_uuid": self._gpus[index]["uuid"], "pid": pid, "used_gpu_memory": 20000}
            for index, pid in pids_by_gpu.items()
        ]
        describe(self.folder, {"all": {"gpus": self._gpus, "apps": apps}})
