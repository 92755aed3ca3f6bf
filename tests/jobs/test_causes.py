"""The cause as the workers report it. Most of these jobs throw their output away, so no log could give it."""

import os
import sys
from pathlib import Path

import pytest

from tests.cluster import wait_until
from tests.jobs.support import Gate, sh

HIDDEN = "> /dev/null 2>&1"
HEAD = "import ctypes, os, sys, time\nif os.environ['RANK'] != '3': time.sleep(600)\n"
TORCHRUNS = [
    pytest.param(str(Path(sys.executable).with_name("torchrun")), id="newest"),
    *(pytest.param(path, id="oldest") for path in filter(None, [os.environ.get("SPIN_TEST_OLDEST_TORCHRUN")])),
]


def cause_of(world, code, redirection=HIDDEN, *options, **more):
    world.write({"launch.py": Path(__file__).with_name("ranks_launcher.py").read_text(), "train.py": HEAD + code})
    job = world.detach("--all", "--push", *options, *sh(f"{sys.executable} launch.py train.py {redirection}"), **more)
    return world.json("wait", job, code=1)["cause"]


def place(cause):
    return cause["node"], cause["worker"], cause["file"], cause["line"]


def test_an_exception_is_reported_whole_with_the_users_innermost_frame(local_world):
    code = """import json
def load():
    json.loads("{")
try:
    load()
except ValueError as error:
    error.args = (f"one\\ntwo\\nthree\\nthe key {os.environ['KEY']} is wrong",)
    raise
"""
    cause = cause_of(local_world, code, HIDDEN, "--secret", "KEY", env={"KEY": "hunter2-hunter2"})
    assert place(cause) == ("node1", 3, "train.py", 5)
    assert cause["message"] == "json.decoder.JSONDecodeError: one two three the key *** is wrong"
    assert cause["lines"][-2:] == ["three", "the key *** is wrong"]
    stored = Path(local_world.env["XDG_STATE_HOME"]).rglob("state.json")
    assert not any("hunter2" in path.read_text() for path in stored)


def test_the_scripts_own_excepthook_runs_and_the_cause_is_still_known(local_world):
    code = "assert sys.excepthook is sys.__excepthook__\nsys.excepthook = lambda *_: open('handled', 'w')\n{}['lr']"
    cause = cause_of(local_world, code)
    assert (cause["message"], cause["line"]) == ("KeyError: 'lr'", 5)
    assert (local_world.workspace("node1") / "handled").exists()


@pytest.mark.parametrize("redirection", ["", HIDDEN, "> out.log 2>&1"])
def test_an_abort_shows_the_line_that_explains_it(local_world, redirection):
    code = """os.write(2, b"terminate called after throwing an instance of 'c10::Error'\\n")
os.write(2, b"  what():  CUDA error: uncorrectable ECC error encountered\\n" + b"frame #1: f\\n" * 30)
os.abort()
"""
    cause = cause_of(local_world, code, redirection)
    assert cause["message"] == "killed by SIGABRT: CUDA error: uncorrectable ECC error encountered"
    assert (place(cause), cause["worker_exit_code"]) == (("node1", 3, "train.py", 5), -6)
    assert "hardware" in cause["next_step"]


def test_a_segfault_shows_its_python_stack(local_world):
    cause = cause_of(local_world, "def decode():\n    ctypes.string_at(0)\ndecode()")
    assert (cause["message"], place(cause)) == ("killed by SIGSEGV", ("node1", 3, "train.py", 4))
    assert cause["lines"][-2].endswith("line 4 in decode")


def test_a_crash_of_a_forked_child_is_not_the_ranks(local_world):
    cause = cause_of(
        local_world, "os.fork() or os.abort()\nos.wait()\nraise ConnectionResetError(104, 'reset by peer')"
    )
    assert cause["message"] == "ConnectionResetError: [Errno 104] reset by peer"


@pytest.mark.parametrize(
    ("rest", "code", "message"),
    [
        ("exit 1", 1, "ZeroDivisionError: division by zero"),
        ("{python} -c '[][0]'", 1, "IndexError: list index out of range"),
        ("{python} -c 'exit(3)'", 3, "exited with code 3"),
    ],
)
def test_an_exception_that_a_script_survived_is_not_the_cause(local_world, rest, code, message):
    script = f"exec {HIDDEN}; {{python}} -c 1/0; {rest}".format(python=sys.executable)
    cause = local_world.json("wait", local_world.detach(*sh(script)), code=code)["cause"]
    assert (cause["message"], cause["worker"]) == (message, None)


def test_a_rank_that_raises_and_cannot_exit_is_the_cause_of_a_stall(local_world):
    code = "import threading\nthreading.Thread(target=time.sleep, args=[600]).start()\nraise ValueError('bad')"
    local_world.write({"train.py": HEAD + code})
    command = sh(f"RANK=3 {sys.executable} train.py")
    job = local_world.detach("--push", "--stall-timeout", "3", "--grace", "0", *command)
    cause = local_world.json("wait", job, code=124)["cause"]
    assert (cause["message"], place(cause)) == ("ValueError: bad (the job then hung)", ("node0", 3, "train.py", 5))


# Rank 0 outlasts its TERM, which keeps torchrun from exiting.
STUBBORN = """import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open(f"up{os.environ['LOCAL_RANK']}", "w")
while not os.path.exists(sys.argv[1] if os.environ["LOCAL_RANK"] == "0" else "up0"): time.sleep(0.05)
if os.environ["LOCAL_RANK"] == "1": os.kill(os.getpid(), signal.SIGKILL)
"""


def start_stubborn(world, line):
    """Only the second node runs torchrun. The first waits for the gate too."""
    gate = Gate(world)
    torchrun = line.format(f"--standalone --nproc_per_node=2 train.py {gate.path}")
    world.write(
        {"train.py": STUBBORN, "run.sh": f'if [ "$SPIN_NODE_RANK" = 0 ]; then {gate.wait}; exit; fi\n{torchrun}'}
    )
    return world.detach("--all", "--push", "--no-torch-env", "--", "bash", "run.sh"), gate


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", TORCHRUNS)
@pytest.mark.parametrize("line", ["set -e\nTORCHRUN {} " + HIDDEN + "\necho done", "PYTHONPATH=. TORCHRUN {}"])
def test_the_others_stop_as_soon_as_a_scripts_torchrun_has_a_dead_worker(local_world, torchrun, line):
    job, gate = start_stubborn(local_world, line.replace("TORCHRUN", torchrun))

    def nodes():
        return {process.environ["SPIN_NODE_NAME"] for process in local_world.job_processes()}

    wait_until(lambda: (local_world.workspace("node1") / "up1").exists() and "node0" not in nodes(), "a halt", 120)
    assert nodes() == {"node1"}
    gate.open()
    cause = local_world.json("wait", job, code=1)["cause"]
    assert (cause["node"], cause["worker"], cause["worker_exit_code"]) == ("node1", 1, -9)


@pytest.mark.slow
def test_a_script_that_handles_its_torchruns_failure_succeeds(local_world):
    torchrun = TORCHRUNS[0].values[0]
    job, gate = start_stubborn(local_world, f"PET_SHUTDOWN_TIMEOUT=3 {torchrun} {{}} || echo handled")
    local_world.await_log(job, "handled")
    gate.open()
    local_world.spin("wait", job)


GLOO = """import datetime, os, sys, time, torch, torch.distributed as dist
class Shards(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    __getitem__ = lambda self, index: open("shard-17.bin")
def train(local=None):
    place = {} if local is None else {"rank": 2 * int(os.environ["NODE_RANK"]) + local, "world_size": 4}
    dist.init_process_group("gloo", **place)
    dist.barrier()
    if dist.get_rank() == 3:
        list(torch.utils.data.DataLoader(Shards(), num_workers=1))
    dist.barrier()
if __name__ == "__main__":
    train() if "RANK" in os.environ else torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", TORCHRUNS)
@pytest.mark.parametrize(
    "line",
    ["{torchrun} --role rank --tee 3 train.py", "{torchrun} train.py " + HIDDEN, "{python} train.py " + HIDDEN],
    ids=["tee", "hidden", "spawn"],
)
def test_the_rank_whose_loader_raised_is_named_among_its_victims(local_world, torchrun, line):
    local_world.write({"train.py": GLOO})
    script = line.format(torchrun=torchrun, python=Path(torchrun).with_name("python"))
    job = local_world.detach("--all", "--push", "-e", "PET_NPROC_PER_NODE=2", *sh(script))
    cause = local_world.json("wait", job, code=1)["cause"]
    assert place(cause) == ("node1", 3, "train.py", 4)
    assert cause["message"].endswith("No such file or directory: 'shard-17.bin'")
