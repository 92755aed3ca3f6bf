"""A cluster of real sshd nodes with one project, and a stopwatch on its controller."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from tests.cluster import NamespaceCluster
from tests.world import SPINCTL, World

from . import scratch, trees
from .sampling import Sample, check

PROGRAMS = Path(__file__).with_name("programs")
_TIMEOUT = 900


class Link(NamedTuple):
    """Between the controller and the nodes, or between two nodes. Every other link is as fast as the machine."""

    name: str
    rate: int | None = None  # Mbit/s
    delay: int | None = None  # ms, each way
    between_nodes: bool = False


NEAR = Link("near")
FAR = Link("far", rate=50, delay=20)


class _Cluster(NamespaceCluster):
    def __init__(self, parent_folder, count, link):
        self._parent_folder = parent_folder
        super().__init__(count, venv=sys.prefix, rate=link.rate, delay=link.delay, slow_nodes=link.between_nodes)


class Lab(World):
    @classmethod
    @contextlib.contextmanager
    def open(cls, count, link=NEAR, project=None, on_disk=False):
        """New nodes and a new controller: nothing is installed, cached or connected. `project` is a folder to use."""
        with (
            scratch.folder(on_disk) as parent,
            _Cluster(parent, count, link) as cluster,
            contextlib.closing(cls(cluster, nodes=count)) as lab,
        ):
            if project:
                lab.move_into(project)
            yield lab

    def move_into(self, project):
        for name in trees.SETTINGS:
            shutil.move(self.project / name, project / name)
        self.project = project

    def connect(self):
        """Install the agents, and leave Spin's connections warm."""
        self.spin("status")

    def time(self, argv, env=None):
        """Run a command on the controller. It must succeed. Entering the controller's namespace is not counted."""
        reading, stdout = self.cluster.root / "stopwatch.json", self.cluster.root / "stdout"
        stopwatch = [sys.executable, "-I", "-S", PROGRAMS / "stopwatch.py", reading]
        before = self.cluster.sent()
        # Files, not pipes: a reader would compete for the cores, and an ssh master may keep a pipe open.
        with stdout.open("wb") as output, (self.cluster.root / "stderr").open("w+", errors="replace") as errors:
            code = self.start_program([*stopwatch, *argv], env=env, stdout=output, stderr=errors).wait(_TIMEOUT)
            errors.seek(0)
            check(code == 0, f"{' '.join(map(str, argv))[:200]} exited with {code}: {errors.read()[-2000:]}")
        return Sample(**json.loads(reading.read_text()), sent=self.cluster.sent() - before, stdout=stdout)

    def time_spin(self, command, *arguments):
        return self.time([SPINCTL, command, "myset", *arguments])

    def workspaces(self):
        return [self.workspace(node) for node in self.nodes]
