"""A trainer saves when its job is ended, whenever `kill -TERM` on it alone would let it, and gets TERM once."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from spin_agent.system import processes
from spin_agent.system.term_order import Tree
from spin_agent.system.traits import Traits
from tests.cluster import wait_until

TRAINER = Path(__file__).with_name("trainer.py")
GRACE = 45
FORWARD = "trap 'kill $pid; wait $pid; touch trapped; exit' TERM; python trainer.py & pid=$!; wait; touch next"
RELAY = "p = Popen(T, stdout=PIPE); [sys.stdout.buffer.write(line) for line in p.stdout]"


def wrapper(code):
    imports = "import signal, sys, time; from subprocess import *; T = [sys.executable, 'trainer.py']"
    return f'exec python -c "{imports}\n{code}"'


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def end(tmp_path):
    """Run a bash script until these files exist, and end it. Returns whether that took all of the grace."""
    shutil.copy(TRAINER, tmp_path)
    (tmp_path / "Makefile").write_text("saved-0:\n\tpython trainer.py | tee log\n\ttouch next\n")
    marker = os.urandom(8).hex()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, processes.MARKER: marker, "PATH": path, "UV_NO_CACHE": "1"}

    def run(script, ready=("up-0",), grace=GRACE):
        child = subprocess.Popen(
            ["bash", "-c", script], cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, start_new_session=True
        )
        stack.callback(child.wait)
        stack.callback(processes.end, marker, time.monotonic)
        wait_until(lambda: all((tmp_path / name).exists() for name in ready), "the job to start", 180)
        kill_at = time.monotonic() + grace
        processes.end(marker, lambda: kill_at)
        assert not processes.find(marker)
        assert not (tmp_path / "next").exists()
        return time.monotonic() >= kill_at

    with contextlib.ExitStack() as stack:
        yield run


@pytest.mark.parametrize(
    "script",
    [
        "exec python trainer.py service",
        "exec sh -c 'python trainer.py pool; touch next'",
        "python trainer.py 2>&1 | grep -v x | tee log; touch next",
        "python trainer.py > >(tee log); touch next",
        "exec > >(tee log); trap 'kill 0' EXIT; python trainer.py; touch next",
        'python trainer.py | while read -r line; do echo "$line"; done > log',
        "python trainer.py | python -c 'import signal, sys; signal.signal(15, sys.exit); print(*sys.stdin)' > log",
        "yes | python trainer.py",
        "timeout 600 python trainer.py pool | tee log",
        "make",
        "uv run --no-project --offline python trainer.py service; touch next",
        wrapper("run(T); open('next', 'w')"),
        wrapper("signal.signal(15, sys.exit); run(T)"),
        wrapper("p = Popen(T); signal.signal(15, lambda *_: p.terminate()); p.wait()"),
        wrapper("p = Popen(T)\nwhile p.poll() is None: time.sleep(0.01)"),
        wrapper(RELAY),
        wrapper("run(T, capture_output=True)"),
        "python trainer.py loader-fork | tee log",
        slow("python trainer.py loader-spawn"),
        slow("timeout 600 python trainer.py loader-forkserver"),
    ],
)
def test_a_trainer_saves(script, end, tmp_path):
    assert not end(script)
    assert (tmp_path / "saved-0").read_text() == "1"
    if " log" in script:
        assert "last words" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "script",
    [
        "torchrun --standalone --nproc-per-node 2 trainer.py pool; touch next",
        slow("torchrun --standalone --nproc-per-node 2 trainer.py loader-fork"),
        slow("torchrun --standalone --nproc-per-node 2 --no-python sh -c 'python trainer.py pool | cat'"),
        slow("python trainer.py mp.spawn-spawn"),
        slow("python trainer.py mp.spawn-fork-handler"),
        slow("python trainer.py mp.spawn-forkserver"),
        "RANK=1 python trainer.py & python trainer.py; touch next",
    ],
)
def test_every_worker_saves_although_one_exits_sooner(script, end, tmp_path):
    assert not end(script, ready=("up-0", "up-1"))
    assert [(tmp_path / f"saved-{rank}").read_text() for rank in (0, 1)] == ["1", "1"]


def test_a_trap_that_forwards_term_runs_after_the_save(end, tmp_path):
    assert not end(FORWARD)
    assert (tmp_path / "saved-0").read_text() == "1"
    assert (tmp_path / "trapped").exists()


def test_a_server_beside_the_trainer_outlives_it(end, tmp_path):
    server = "trap 'cp saved-0 seen; exit' TERM; touch serving; sleep 600 & wait"
    assert not end(f'(setsid sh -c "{server}" &); python trainer.py', ready=("up-0", "serving"))
    assert (tmp_path / "seen").exists()


def test_a_script_that_saves_in_its_trap_keeps_its_tee(end, tmp_path):
    assert not end("""sh -c 'trap "sleep 0.1; echo saved; exit" TERM; touch up-0; sleep 600' | tee log""")
    assert (tmp_path / "log").read_text() == "saved\n"


@pytest.mark.parametrize(
    "script",
    [
        "touch up-0; sleep 600 | tee log; touch next",
        "trap 'echo bye' EXIT; touch up-0; sleep 600; touch next",
        "timeout 600 sh -c 'touch up-0; sleep 600; touch next'; touch next",
        # It has no handler, and its service has one but lives for as long as it does.
        wrapper(
            "service = 'import signal, sys; signal.signal(15, print); open(*sys.argv[1:]); sys.stdin.read()'\n"
            "p = Popen([sys.executable, '-c', service, 'up-0', 'w'], stdin=PIPE); time.sleep(600)"
        ),
    ],
)
def test_a_job_with_no_handler_does_not_wait_for_the_grace(script, end):
    assert not end(script)


def test_a_handler_that_never_ends_is_killed_and_does_not_keep_term_from_others(end, tmp_path):
    other = "sh -c 'trap \"touch trapped; exit\" TERM; touch waiting; sleep 600 & wait'"
    stubborn = wrapper("signal.signal(15, print); open('up-0', 'w'); time.sleep(600)")
    assert end(f"{other} & ({stubborn}); touch next", ready=("up-0", "waiting"), grace=3)
    assert (tmp_path / "trapped").exists()


def test_stop_lets_a_task_save_through_tee(local_world):
    local_world.write({"trainer.py": TRAINER.read_text()})
    local_world.configure({"tasks": {"train": "python3 trainer.py service | tee log\ntouch next"}})
    local_world.spin("push")
    job = local_world.spin("task", "-d", "train").stdout.split()[-1]
    workspace = local_world.workspace("node0")
    wait_until((workspace / "up-0").exists, "the trainer to start")
    local_world.spin("stop", job)
    assert (workspace / "saved-0").read_text() == "1"
    assert "last words" in local_world.spin("logs", job).stdout
    assert not (workspace / "next").exists()


def python(pid, parent, **traits):
    return Traits(pid, parent, (str(pid),), "python3.12", handles_term=True)._replace(**traits)


@pytest.mark.parametrize(
    ("parent", "child", "first"),
    [
        ({"waits_for": "pipe:[2]"}, {"stdin": "pipe:[1]", "outputs": frozenset(["pipe:[2]"])}, 1),  # asks its service
        ({"waits_for": "pipe:[2]"}, {"outputs": frozenset(["pipe:[2]"])}, 2),  # passes output on
        ({"waits_for": "2", "has_framework": True}, {}, 1),  # a trainer that runs an upload script
        ({}, {"has_framework": True}, 2),  # a wrapper that polls
        ({"handles_term": False}, {"is_data_worker": True}, None),
    ],
)
def test_which_of_two_pythons_is_the_trainer(parent, child, first):
    assert Tree([python(1, 0, **parent), python(2, 1, **child)]).next_round().handlers == ([first] if first else [])


@pytest.mark.parametrize("holds_the_store", [True, False])
def test_torchrun_is_paused_at_once_unless_its_workers_need_it(holds_the_store):
    torchrun = python(1, 0, has_socket=True, listens=holds_the_store)
    coming = Tree([torchrun, python(2, 1, under_torchrun=True)]).next_round()
    assert (coming.handlers, coming.paused, coming.watched) == (
        [2],
        *(([], {1: [2]}) if holds_the_store else ([1], {})),
    )
