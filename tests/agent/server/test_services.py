"""The agent loads most of its code at the first request for it."""

import importlib
import pkgutil
import shutil
import subprocess
import sys

from spin_agent.links.session import Session
from spin_agent.server import services
from spin_agent.shared import operations
from spin_agent.shared.paths import NodePaths
from tests.jobs.support import SLEEP, sh


def test_every_declared_operation_is_served_as_a_sessions_first(tmp_path):
    paths = NodePaths("node", str(tmp_path), str(tmp_path))
    shared = services.Services(paths)
    areas = [
        importlib.import_module(f"{operations.__name__}.{one.name}")
        for one in pkgutil.iter_modules(operations.__path__)
    ]
    names = [one.name for area in areas for one in vars(area).values() if isinstance(one, operations.Operation)]
    assert len(names) == len(set(names)) > 50
    assert [name for name in [*names, "other"] if name not in shared.handlers(Session(paths), {})] == [
        "retire",
        "other",
    ]
    assert set(shared.jobs.for_peers()) == set(services._PEERS_ABOUT_JOBS)


def test_an_agent_starts_without_the_code_that_only_some_requests_need():
    code = "import sys, spin_agent.server.daemon; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    folders = {name.split(".")[-2] for name in loaded if name.startswith("spin_agent.")}
    assert "sync" in folders and not folders & {"submit", "supervise", "run", "checkpoints", "doctor", "gateway"}


def test_an_agent_whose_files_are_removed_gets_them_again(own_world):
    world = own_world(1)
    installed = world.home("node0") / ".local/state/spin/agents"
    world.spin("push")
    shutil.rmtree(installed)
    job = world.detach(*sh(SLEEP))
    shutil.rmtree(installed)
    world.spin("clean")
    world.spin("stop", job)
    assert world.json("wait", job, code=None)["state"] == "stopped"
