import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.worker.warm.support import await_parents, parents

# A package that shows where and how it was imported.
LIBRARY = """
import os, sys
imported_by = os.getpid()
threads = os.environ.get("HEAVY_THREADS")
os.environ["HEAVY_LOADED"] = "yes"
print("heavy is loading", file=sys.stderr)
version = 1
"""
PROBE = (
    "import heavy, os\nprint('warm' if heavy.imported_by != os.getpid() else 'cold', heavy.version, heavy.threads)\n"
)


class Environment:
    """A virtual environment without torch, so that tests of warm starts are quick."""

    def __init__(self, world, folder, python=sys.executable):
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        self.world, self.folder = world, folder
        [self.packages] = Path(folder).glob("lib/*/site-packages")
        self.install("heavy", LIBRARY)
        world.configure(nodes=world.nodes[:1], activate=f". {folder}/bin/activate")
        world.write({"probe.py": PROBE})

    def install(self, name, text):
        (self.packages / f"{name}.py").write_text(text)

    def run(self, *command, flags=("--warm",), code=0, **options):
        """The job's lines, without the prefix."""
        done = self.world.spin("run", "--push", *flags, "--", *command, code=code, **options)
        return [line.partition("] ")[2] for line in done.stdout.splitlines()]

    def warm_up(self, *command, **options):
        lines = self.run(*command, **options)
        await_parents(self.world)
        return lines

    def parents(self):
        return parents(self.world)


@pytest.fixture
def environment(local_world, tmp_path):
    yield Environment(local_world, tmp_path / "venv")
    local_world.spin("disconnect")
