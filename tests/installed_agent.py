"""The agent as earlier commands would have left it on a node. Compiling it anew would cost more than most tests do."""

import compileall
import functools
import shutil
from pathlib import Path

import spin_agent
from spin.transport.bootstrap import agent_version


class InstalledAgent:
    def __init__(self, folder):
        self._folder = folder

    def copy_to(self, cluster):
        for home in {cluster.home(node) for node in cluster.names}:
            (state := home / ".local/state/spin").mkdir(0o700, parents=True)
            shutil.copytree(self._compiled, state / "agents" / agent_version())

    @functools.cached_property
    def _compiled(self):
        source = Path(spin_agent.__file__).parent
        shutil.copytree(source, self._folder / source.name)  # with the bytecode that is still current
        assert compileall.compile_dir(self._folder, quiet=1)
        return self._folder
