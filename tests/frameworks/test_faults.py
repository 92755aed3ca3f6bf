"""Unchanged training scripts survive faults on real SSH hosts with separate disks, while the controller is away."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from spin_agent.shared.saves import newest
from tests.cluster import CONTROLLER, wait_until
from tests.sync.files import contents

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200)]

PROJECT = Path(__file__).with_name("project")
TIMEOUT = 300  # seconds; an attempt begins by importing its framework
TORCHRUN = ["torchrun", "--nproc-per-node=1"]
FRAMEWORKS = {  # the command; the file at which rank 0 dies in the third save; files that the last save must have
    "one_file": ([*TORCHRUN, "one_file.py"], "*/ckpt/model.pt", ["model.pt"]),
    "fsdp2": (
        [*TORCHRUN, "fsdp2.py"],
        "*/ckpt/step-009/.metadata*",
        ["step-012/.metadata", "step-012/__0_0.distcp", "step-012/__1_0.distcp"],
    ),
    "hf_trainer": (
        [*TORCHRUN, "hf_trainer.py"],
        "*/ckpt/checkpoint-9/trainer_state.json",
        ["checkpoint-12/model.safetensors", "checkpoint-12/rng_state_0.pth", "checkpoint-12/rng_state_1.pth"],
    ),
    "lightning": (["python", "lit.py"], "*/ckpt/last*.ckpt", ["last.ckpt"]),
}


class Training:
    """A job on two nodes, seen through project/probe.py and through the nodes' disks."""

    def __init__(self, world, name, *arguments):
        self._world = world
        self.folder = world.project.with_suffix(f".{name}")
        self.folder.mkdir()
        self._arguments = ["--all", "--push", "--env", f"PROBE={self.folder}", "--env", "OMP_NUM_THREADS=1", *arguments]

    def start(self):
        self.job = self._world.detach(*self._arguments)

    def hold(self, step):
        (self.folder / f"hold-{step}").touch()

    def release(self, step):
        (self.folder / f"hold-{step}").unlink()

    def tear(self, step, pattern):
        """Stop in the save that follows this step, once the file has been opened."""
        (self.folder / f"tear-{step}").write_text(pattern)

    def steps(self, attempt, rank):
        path = self.folder / f"steps-{attempt}-{rank}"
        return list(map(int, path.read_text().split())) if path.exists() else []

    def weights(self):
        return [(self.folder / f"weights-{rank}").read_text() for rank in range(2)]

    def states(self):
        records = [self._folder_on(node) / "state.json" for node in self._world.cluster.names]
        return [json.loads(path.read_text()) for path in records if path.exists()]

    def await_safe_save(self, attempt, held_at):
        """Wait until both ranks are held, and a save that was made in this attempt is reported safe."""
        self.wait_for(lambda: all(held_at in self.steps(attempt, rank) for rank in range(2)), f"step {held_at}")
        began = (self.folder / f"pid-{attempt}-0").stat().st_mtime

        def is_safe():
            saves = newest(state["saves"] for state in self.states())
            return saves and saves["copies"] > 1 and saves["time"] > began

        self.wait_for(is_safe, f"the save before step {held_at} to be safe")

    def wait_for(self, condition, what):
        def met():
            if all(state["over"] for state in self.states()):
                assert condition(), f"the job ended while the test waited for {what}"
            return condition()

        try:
            wait_until(met, what, TIMEOUT)
        except (AssertionError, TimeoutError):
            self.print_logs()
            raise

    def print_logs(self):
        for node in self._world.cluster.names:
            for path in sorted(self._folder_on(node).glob("attempt-*/**/log.*")):
                print(f"--- {path}\n{path.read_bytes()[-6000:].decode(errors='replace')}", file=sys.stderr)

    def _folder_on(self, node):
        return self._world.home(node) / ".local/state/spin/nodes" / node / "jobs" / self.job


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture
def world(own_world):
    world = own_world(3)
    world.configure(nodes=["node0", "node1"], spares=["node2"])
    world.write({path.name: path.read_text() for path in PROJECT.glob("*.py")})
    return world


@pytest.fixture
def unbroken(world, framework):
    """The weights that each rank ends with when nothing goes wrong, and Spin keeps no checkpoints."""
    training = Training(world, "unbroken", "--isolate", "--", *framework[0])
    training.start()
    assert world.spin("wait", training.job, code=None, timeout=TIMEOUT).returncode == 0, training.print_logs()
    return training.weights()


def test_a_run_that_loses_a_worker_and_then_rank_0s_disk_ends_as_an_unbroken_one(world, framework, unbroken):
    (command, torn_file, last_save), cluster = framework, world.cluster
    training = Training(world, "broken", "--checkpoints", "ckpt", "--restarts", "2", "--grace", "2", "--", *command)
    training.hold(4)
    training.hold(7)
    training.tear(8, torn_file)
    training.start()
    world.spin("disconnect")
    cluster.cut(CONTROLLER)

    training.await_safe_save(attempt=0, held_at=4)
    cluster.run_on("node1", f"kill -KILL {(training.folder / 'pid-0-1').read_text()}")
    training.wait_for(lambda: training.steps(1, 0), "the second attempt")
    training.release(4)

    training.await_safe_save(attempt=1, held_at=7)
    training.release(7)
    training.wait_for((training.folder / "torn").exists, "step 9's save to begin")
    cluster.cut("node0")
    cluster.crash("node0")
    shutil.rmtree(world.home("node0"))

    training.wait_for(lambda: all(state["over"] for state in training.states()), "the job's end")
    cluster.heal(CONTROLLER)
    world.configure(nodes=["node1"], spares=["node2"])  # so that no command waits for node0
    info = world.json("jobs", training.job)
    assert (info["state"], info["attempt"]) == ("succeeded", 2), training.print_logs()
    # Starting over would give the same weights, so where each attempt began matters too.
    assert [[training.steps(attempt, rank)[0] for rank in range(2)] for attempt in range(3)] == [[0, 0], [3, 3], [6, 6]]
    assert training.weights() == unbroken
    world.spin("pull", "ckpt", "--job", training.job, "--merge", "--to", "result")
    assert set(last_save) <= contents(world.project / "result/ckpt").keys()
