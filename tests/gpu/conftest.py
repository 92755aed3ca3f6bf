import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests import first_gpu
from tests.cluster import LoopbackCluster, wait_until
from tests.gpu.card import holders


@pytest.fixture
def world(own_world):
    """Two SSH hosts (of three) on loopback, which all see the first GPU. It must be free before the test, and after."""
    assert holders() == [], "something else is using the GPU"
    world = own_world(3, kind=LoopbackCluster, transport="openssh" if shutil.which("ssh") else "asyncssh")
    driver = {name: world.env[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    for node in world.nodes:
        exports = driver | first_gpu.ENV | {first_gpu.HOST_ID: node}
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in exports.items()]
        (world.home(node) / ".profile").write_text("".join(lines))
    world.write({"worker.py": Path(__file__).with_name("worker.py").read_text()})
    world.spin("push")
    world.nodes = world.nodes[:2]
    world.configure(nodes=world.nodes)
    yield world
    wait_until(lambda: not holders(), "the GPU to be free")
