"""breakpoint() in a rank, and `spinctl attach`."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from spin.errors import SpinError
from tests.agent.worker.test_hook import PYTHONS
from tests.cluster import wait_until
from tests.jobs.support import sh

TRAIN = """import os, pdb
rank = int(os.environ["RANK"])
loss = 10 * rank
if rank == 1: breakpoint()
if rank == 2: pdb.set_trace(header="look here")
loss += 1
open(f"loss{rank}", "w").write(str(loss))
"""


def start(world, code, *options, paused=1, python="python3"):
    world.write({"launch.py": Path(__file__).with_name("ranks_launcher.py").read_text(), "train.py": code})
    job = world.detach("--all", "--push", *options, *sh(f"{python} launch.py train.py > /dev/null 2>&1"))
    world.await_log(job, "is paused at", paused)
    return job


def attach(world, keys, *arguments):
    child = world.start("attach", *arguments, stdin=subprocess.PIPE)
    stdout, stderr = child.communicate(keys, timeout=120)
    assert child.returncode == 0, stderr
    return stdout


def test_paused_ranks_can_be_left_and_attached_again(world):
    job = start(world, TRAIN, paused=2)
    notice = f"[node1] spin: rank 2 is paused at train.py:5; to debug it: spinctl attach myset {job} --rank 2\n"
    assert notice in world.spin("logs").stdout
    assert "1 at train.py:4, 2 at train.py:5" in world.spin("attach", code=2).stderr
    assert "rank 0 is not paused" in world.spin("attach", "--rank", "0", code=2).stderr

    shown = attach(world, "print('loss is', loss)\nloss = 70", job, "--rank", "2")
    assert shown.startswith("look here\n") and "-> loss += 1\n(Pdb) loss is 20\n" in shown
    assert "(Pdb) 71\n" in attach(world, "next\np loss\ncontinue\n", "--rank", "2")
    attach(world, "continue\n")
    world.spin("wait")
    assert (world.workspace("node1") / "loss2").read_text() == "71"
    assert "no rank of job" in world.spin("attach", code=1).stderr


def test_the_api_drives_pdb_and_stop_ends_a_paused_job(local_world, syncset):
    start(local_world, TRAIN, paused=2)
    job = syncset.job()
    assert [(one.rank, one.node, one.line) for one in job.breakpoints()] == [(1, "node0", 4), (2, "node1", 5)]
    with job.attach(1) as first:
        assert first.run("p loss") == "10\n"
        with syncset.attach(rank=1) as second:
            assert "Breakpoint 1" in second.run("break 7")
            assert "another client has attached" in "".join(first.output())
            assert "train.py(7)" in second.run("continue")
            assert job.stop().state == "stopped"
            assert "".join(second.output()) == ""
    with pytest.raises(SpinError, match="no rank"):
        job.attach(1)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_data_loader_pauses_under_its_ranks_number(local_world, python):
    code = """import multiprocessing, os
def load(index):
    breakpoint()
if __name__ == "__main__" and os.environ["RANK"] == "3":
    for method in ("fork", "spawn"):
        loader = multiprocessing.get_context(method).Process(target=load, args=(method,))
        loader.start(), loader.join()
"""
    job = start(local_world, code, python=python)
    assert "'fork'" in attach(local_world, "p index\ncontinue\n", "--rank", "3")
    local_world.await_log(job, "is paused at", 2)
    assert "'spawn'" in attach(local_world, "p index\ncontinue\n", "--rank", "3")
    local_world.spin("wait")


@pytest.mark.parametrize(
    ("script", "shows"),
    [
        ("PYTHONBREAKPOINT=0 {}", "went on"),
        ("PYTHONBREAKPOINT=print {}", "went on"),
        ("printf 'p 6*7\\nc\\n' | {}", "42"),
    ],
)
def test_the_users_own_choice_of_debugger_or_input_holds(local_world, script, shows):
    command = script.format(f"{sys.executable} -c 'breakpoint(); print(\"went on\")'")
    assert shows in local_world.spin("run", *sh(command)).stdout


@pytest.mark.slow
def test_a_stall_timeout_waits_for_a_paused_rank_and_then_counts_again(local_world):
    code = "import os, time\nif os.environ['RANK'] == '3': breakpoint()\ntime.sleep(600)"
    job = start(local_world, code, "--stall-timeout", "4")
    overdue = time.monotonic() + 8
    wait_until(lambda: time.monotonic() > overdue, "twice the stall timeout")
    attach(local_world, "continue\n")
    assert local_world.json("wait", job, code=124)["cause"]["kind"] == "stall"


@pytest.mark.slow
def test_torchs_own_breakpoint_can_be_attached_to(local_world):
    local_world.write(
        {"a.py": "import torch.distributed as d\nd.init_process_group('gloo')\nloss = 7\nd.breakpoint(1)"}
    )
    job = local_world.detach("--all", "--push", "--", str(Path(sys.executable).with_name("torchrun")), "a.py")
    local_world.await_log(job, "rank 1 is paused")
    assert "(Pdb) 7\n" in attach(local_world, "up\np loss\ncontinue\n")
    local_world.spin("wait")
