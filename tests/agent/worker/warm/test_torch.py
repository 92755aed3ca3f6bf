"""Warm starts of the real torchrun and torch, on SSH hosts."""

import json
import re
from pathlib import Path

import pytest

from tests.agent.worker.warm.support import await_parents, parents
from tests.cluster import NamespaceCluster, wait_until
from tests.conftest import require

pytestmark = pytest.mark.slow

TORCHRUN = ["torchrun", "--nproc-per-node=2", "rank.py"]
IN_A_SCRIPT = """
set -eo pipefail
size=$(python -c 'print(2)')
torchrun --nproc-per-node=$size rank.py "$1" | tee train.log
"""


@pytest.fixture(scope="module")
def world(open_world, shared_cluster):
    """Its parents are ready."""
    require(NamespaceCluster.available())
    with open_world(shared_cluster(NamespaceCluster)) as world:
        world.write({"rank.py": Path(__file__).with_name("rank.py").read_text(), "train.sh": IN_A_SCRIPT})
        assert "starting cold" in run(world, "--", "bash", "train.sh", "finish")
        await_parents(world)
        yield world
        world.spin("disconnect")


def run(world, *arguments, **options):
    return world.spin("run", "--all", "--push", "--warm", *arguments, **options).stdout


def reports(output):
    return sorted(map(json.loads, re.findall(r'\{"warm.*', output)), key=lambda one: one["seen"]["rank"])


def test_ranks_and_their_loaders_see_the_same_but_draw_their_own_numbers(world):
    cold = reports(run(world, "--cold", "--", *TORCHRUN, "load"))
    output = run(world, "--", *TORCHRUN, "load")
    warm, again = reports(output), reports(run(world, "--", *TORCHRUN, "finish"))
    assert [one["warm"] for one in cold + warm + again] == [False] * 4 + [True] * 8 and "spin:" not in output
    assert [one["seen"] for one in warm] == [one["seen"] for one in cold]
    assert len({number for one in warm + again for number in one["unseeded"]}) == 8 * 3


def test_a_shell_script_and_its_restart_are_warm(world):
    before = {one["pid"] for one in parents(world)}
    output = run(world, "--restarts", "1", "--", "bash", "train.sh", "raise-once")
    assert [one["warm"] for one in reports(output)] == [True] * 8
    assert before <= {one["pid"] for one in parents(world)}


def test_logs_and_the_cause_name_the_rank(world):
    job = world.detach("--all", "--warm", "--", *TORCHRUN, "raise")
    cause = world.json("wait", job, code=1)["cause"]
    assert (cause["node"], cause["worker"], cause["file"]) == ("node1", 3, "rank.py")
    assert cause["message"] == "ValueError: bad batch 17"
    for rank in range(4):
        [report] = reports(log := world.spin("logs", job, "--rank", str(rank)).stdout)
        assert (report["warm"], report["seen"]["rank"]) == (True, rank) and "spin_agent" not in log


def test_stacks_find_the_rank_that_hangs_and_stop_leaves_nothing(world):
    job = world.detach("--all", "--warm", "--", *TORCHRUN, "hang")
    world.await_log(job, '"warm": true', 4)

    def dawdling():
        stacks = [one for group in world.json("stacks", job)["groups"] for one in group]
        assert sorted(one["rank"] for one in stacks) == [0, 1, 2, 3]
        return [one["rank"] for one in stacks if one["frames"] and one["frames"][0].endswith(" in dawdle")]

    assert wait_until(dawdling, "the last rank to hang") == [3]
    assert world.json("stop", job)["state"] == "stopped"
    assert not world.job_processes()


@pytest.mark.parametrize("setting", ["os.environ['OMP_NUM_THREADS'] = '{}'", "import settings"])
def test_the_number_of_threads_follows_a_script_that_sets_it(world, setting):
    def threads(count):
        show = "import torch; print('threads', torch.get_num_threads(), 'torch' in before)"
        script = f"import os, sys; before = set(sys.modules)\n{setting.format(count)}\n{show}"
        world.write({"threads.py": script, "settings.py": f"import os; os.environ['OMP_NUM_THREADS'] = '{count}'"})
        output = world.spin("run", "--push", "--warm", "-e", "PYTHONDONTWRITEBYTECODE=1", "--", "python", "threads.py")
        await_parents(world)
        return output.stdout.splitlines()[-1].partition("threads ")[2]

    assert [threads(count) for count in (2, 2, 1, 1)] == ["2 False", "2 True", "1 False", "1 True"]


def test_a_variable_that_each_rank_sets_in_its_group_fails_no_run(world):
    script = """import os, torch
torch.distributed.init_process_group("gloo")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"cache{os.environ['RANK']}")
import torch._dynamo
"""
    world.write({"late.py": script})
    for _ in range(2):
        command = ["-e", "PYTHONHASHSEED=1", "--", "torchrun", "--nproc-per-node=2", "late.py"]  # a parent of its own
        output = world.spin("run", "--push", "--warm", *command).stdout
        await_parents(world)
    assert "torch._dynamo is not loaded ahead: it reads TORCHINDUCTOR_CACHE_DIR" in output
