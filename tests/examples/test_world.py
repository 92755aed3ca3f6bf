import os
import subprocess
import sys

import pytest

from tests.examples.nodes import EXAMPLES, free_port

PROGRAM = """
import pathlib, torch
from core import world

def gloo_threads():
    return sum("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))

world.join()
torch.optim.AdamW([torch.zeros(1)])
assert gloo_threads() > 0
world.leave()
assert gloo_threads() == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_leaving_ends_the_threads_that_could_abort_the_exit():
    # In a new interpreter, because the outcome depends on what has been imported before the group is made.
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = os.environ | rank | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=EXAMPLES, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_ranks_wait_for_long_work_beyond_the_timeout(start):
    script = "../tests/examples/slow_leader.py"
    patient, hasty = start(f"{script} patiently", "a", "b"), start(f"{script} together", "c", "d")
    patient.succeeds()
    assert hasty.exit_code(1) == 1 and "Timed out" in hasty.output(1)
