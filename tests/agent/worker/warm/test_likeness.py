"""A warm worker cannot be told from a cold one."""

import os
from pathlib import Path

import pytest

from tests.agent.worker.warm.conftest import Environment
from tests.cluster import wait_until

OBSERVED = """
exec 2>&1; ulimit -n 321; umask 027; trap '' USR1; mkdir -p sub; cd sub
export PYTHONPATH=$PYTHONPATH:$SPIN_WORKSPACE/library:$SPIN_WORKSPACE
for how in ../observer.py '-m observer' '-OO -um observer'; do
    echo input | nice python $how 'two words' é 7< ../probe.py
done
"""
ENDINGS = {
    "raise.py": "def inner():\n    raise ValueError('boom')\ntry:\n    {}[1]\nexcept KeyError:\n    inner()",
    "exit.py": "raise SystemExit(7)",
    "text.py": "raise SystemExit('a message')",
    "interrupt.py": "raise KeyboardInterrupt",
    "syntax.py": "def (",
    "killed.py": "import os; os.kill(os.getpid(), 10)",
    "hook.py": "import sys, traceback\nsys.excepthook = lambda *e: print(len(traceback.extract_tb(e[2])))\n1 / 0",
    "thread.py": "import threading; threading.Timer(0.1, print, ['waited for']).start()",
}


def test_a_program_sees_the_same(environment):
    compare_observations(environment)


@pytest.mark.slow
@pytest.mark.skipif("SPIN_TEST_PYTHON38" not in os.environ, reason="needs Python 3.8: set SPIN_TEST_PYTHON38")
def test_a_program_sees_the_same_in_the_oldest_python(local_world, tmp_path):
    compare_observations(Environment(local_world, tmp_path / "venv", os.environ["SPIN_TEST_PYTHON38"]))
    local_world.spin("disconnect")


def compare_observations(environment):
    customize = "import sys; sys.customized = getattr(sys, 'customized', 0) + 1"
    observer = Path(__file__).with_name("observer.py").read_text()
    environment.world.write({"observer.py": observer, "library/sitecustomize.py": customize})
    cold = environment.run("sh", "-ec", OBSERVED, flags=())
    environment.warm_up("sh", "-ec", OBSERVED)
    warm = environment.run("sh", "-ec", OBSERVED)
    assert warm.count("warm: True") == cold.count("warm: False") == 3
    assert [line.replace("warm: True", "warm: False") for line in warm] == cold


@pytest.mark.slow
def test_a_program_ends_the_same(environment):
    environment.world.write({f"endings/{name}": f"import heavy\n{text}\n" for name, text in ENDINGS.items()})
    script = "exec 2>&1; for one in endings/*; do python $one; echo $one $?; done"
    script += "; python -c 'import heavy; 1/0'; python probe.py"
    cold = environment.run("sh", "-c", script, flags=())
    environment.warm_up("python", "probe.py")
    warm = environment.run("sh", "-c", script)
    assert (warm[:-1], warm[-1]) == (cold[:-1], "warm 1 None")


@pytest.mark.slow
def test_each_worker_has_random_state_of_its_own_and_a_seed_leads_to_the_same_numbers(environment):
    environment.install("heavy", "import multiprocessing, random, tempfile; random.random()")
    draw = "import heavy as h; print(h.random.random(), bytes(h.multiprocessing.current_process().authkey).hex())"
    seeded = ("python", "-c", "import random; random.seed(0); import heavy; print(random.random())")
    cold = environment.warm_up(*seeded)
    assert environment.run(*seeded) == cold[-1:]
    lines = environment.run("sh", "-c", 'python -c "$0"; python -c "$0"', draw)
    assert len({word for line in lines for word in line.split()}) == 4


SAVES_ON_TERM = """
import heavy, os, signal, subprocess, sys, time
def save(*_):
    time.sleep(0.3)
    print("saved once", flush=True)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
subprocess.run("env -i setsid sleep 1234.5 >/dev/null &", shell=True)
print("training", heavy.imported_by != os.getpid(), flush=True)
while True: signal.pause()
"""


@pytest.fixture
def training(environment):
    environment.world.write({"train.py": SAVES_ON_TERM})
    environment.warm_up("python", "probe.py")
    job = environment.world.detach("--warm", "--", "sh", "-c", "python train.py | cat")
    environment.world.await_log(job, "training True")
    return job


def leftovers(world):
    return [one for one in world.cluster.processes() if "1234.5" in one.cmdline] + world.job_processes()


def test_stacks_and_stop_reach_the_worker_though_its_parent_has_died(environment, training):
    world = environment.world
    for parent in environment.parents():
        os.kill(parent["pid"], 9)
    [[stack]] = world.json("stacks", training)["groups"]
    assert stack["frames"] == ["train.py:10 in <module>"]
    world.spin("stop", training, "--grace", "1h", timeout=120)  # which must not wait for the orphan's reaper
    assert world.spin("logs", training).stdout.count("saved once") == 1
    assert not leftovers(world)
    wait_until(lambda: not environment.parents(), "the agent to notice")
    assert environment.warm_up("python", "probe.py")[-1] == "cold 1 None"
    assert environment.run("python", "probe.py")[-1] == "warm 1 None"


@pytest.mark.slow
def test_only_the_worker_has_the_scripts_name(environment, training):
    def named():
        return [one for one in environment.world.job_processes() if list(one.cmdline[:2]) == ["python", "train.py"]]

    [worker] = wait_until(lambda: len(found := named()) == 1 and found, "one process of that name")
    assert "SPIN_FORKED" in worker.environ
    environment.world.spin("stop", training)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["stand-in", "reaper", "supervisor"])
def test_no_process_is_left_when_one_is_killed(environment, training, victim):
    world = environment.world
    [forked] = {one.environ["SPIN_FORKED"] for one in world.job_processes() if "SPIN_FORKED" in one.environ}
    pids = dict(zip(["stand-in", "reaper"], map(int, forked.split()), strict=False))
    os.kill(pids.get(victim) or world.supervisors()[0].pid, 9)
    world.spin("wait", training, code=None)
    assert not world.job_processes()
    if victim == "reaper":  # which was all that tied the orphan without an environment to the job
        for process in leftovers(world):
            os.kill(process.pid, 9)
    else:
        assert not leftovers(world)
