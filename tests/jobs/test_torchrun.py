"""Real torchrun, on hosts whose names resolve to 127.0.1.1."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.jobs import wheels
from tests.jobs.support import await_no_processes, blamed, lines_of, start, states


def with_worker(world):
    world.write({"worker.py": Path(__file__).with_name("worker.py").read_text()})
    world.spin("push")
    return world


@pytest.fixture
def world(ssh_world):
    return with_worker(ssh_world)


def assert_ranks_met(result, workers_per_node=1):
    total = sum(range(2 * workers_per_node + 1))
    for node in ("node0", "node1"):
        assert lines_of(node, result.stdout).count(f"up {total}") == workers_per_node, result.stdout


@pytest.mark.parametrize(
    "flags",
    [[], ["--nnodes=$SPIN_NNODES", "--node_rank=$SPIN_NODE_RANK"], ["--rdzv_backend=c10d"]],
    ids=["bare", "static", "c10d"],
)
def test_torchrun_spans_the_nodes(world, flags):
    assert_ranks_met(world.spin("run", "--all", "--", "torchrun", *flags, "worker.py", "finish"))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_torchrun_spans_nodes_that_have_only_uv(own_world):
    world = with_worker(own_world(2, venv=None, shared_home=True))  # so that they unpack torch once
    home = world.home("node0")
    (home / ".local/bin").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(sys.executable).with_name("uv"), home / ".local/bin")
    wheels.repack(["requests", "torch", "numpy"], folder := world.cluster.root / "wheels")
    python = str(Path(sys.executable).resolve())
    world.configure(env={"UV_OFFLINE": "1", "UV_NO_INDEX": "1", "UV_FIND_LINKS": str(folder), "UV_PYTHON": python})
    script = """~/.local/bin/uv run --with requests --with torch --with numpy \
        torchrun --nnodes=$SPIN_NNODES --node_rank=$SPIN_NODE_RANK --nproc_per_node=2 \
        --rdzv_endpoint=$SPIN_MASTER_ADDR:29500 worker.py finish"""
    assert_ranks_met(world.spin("run", "--all", "--", "sh", "-c", script, timeout=500), workers_per_node=2)


def test_the_node_that_raised_is_named_though_the_other_exits_first(world):
    stderr = world.spin("run", "--all", "--", "torchrun", "worker.py", "raise", code=1).stderr
    assert "node1 (worker rank 1) raised an exception: ValueError: bad batch 17\n" in stderr
    assert '|     raise ValueError("bad batch 17")\n' in stderr
    assert "collateral: 1 other node (node0)" in stderr


@pytest.mark.slow
def test_the_others_stop_while_torchrun_still_waits_for_a_dead_workers_sibling(world):
    world.configure(nodes=["node0", "node1"], activate="export PET_NPROC_PER_NODE=$((SPIN_NODE_RANK + 1))")
    job = start(world, "--", "torchrun", "worker.py", "die")
    await_no_processes(world, "node0")
    assert world.job_processes("node1")
    info = world.json("wait", job, code=1)
    assert (blamed(info), info["cause"]["worker"], info["cause"]["worker_exit_code"]) == (("node1", "signal"), 2, -9)


@pytest.mark.parametrize("seconds", ["2", pytest.param("40", marks=pytest.mark.slow)])
def test_a_term_handler_gets_one_signal_and_the_whole_grace(world, seconds):
    start(world, "--grace", "60", "--", "torchrun", "worker.py", "save", seconds)
    assert set(states(world.json("stop")).values()) == {"stopped"}
    assert not world.job_processes()
    assert all((world.workspace(node) / f"checkpoint.{rank}").exists() for rank, node in enumerate(world.nodes))


def test_a_stall_points_at_the_rank_that_the_others_wait_for(world):
    # The imports print as they go, so that a slow start is no stall.
    command = ["-e", "PYTHONPROFILEIMPORTTIME=1", "--", "torchrun", "worker.py", "hang"]
    info = world.json("wait", world.detach("--all", "--stall-timeout", "10", *command), code=124)
    assert (blamed(info), info["cause"]["worker"]) == (("node1", "stall"), 1)
    assert info["cause"]["lines"][0] == "rank 1 on node1:"
    assert info["cause"]["lines"][1].endswith("in dawdle")
    assert any(line.endswith("in barrier") for line in info["cause"]["lines"])
