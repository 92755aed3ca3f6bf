"""Which Pythons register as ranks. They are real processes, served by a real registry."""

import os
import subprocess
import sys

import pytest

from spin_agent.jobs.run.stacks import HOOK_FOLDER
from spin_agent.jobs.run.workers import Workers
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.paths import runtime_dir

PYTHONS = [sys.executable, *filter(None, [os.environ.get("SPIN_TEST_PYTHON38")])]
HOOK = "import sys; hook = sys.modules['_spin_worker.hook']\n"

# The two steps of init_process_group that the hook watches, without the seconds that torch takes to import.
C10D = """
import types
def rendezvous(url, rank=-1, world_size=-1): pass
def _update_default_pg(group): pass
def init_process_group(rank, size):
    rendezvous("env://", rank, size)
    _update_default_pg(types.SimpleNamespace(rank=lambda: rank, size=lambda: size))
"""
JOIN = "from torch.distributed.distributed_c10d import init_process_group as join\n"


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.troubles = Troubles()
        self.workers = Workers(self.troubles)
        self.env = {
            "PYTHONPATH": f"{HOOK_FOLDER}:{folder}",
            "SPIN_WORKERS": f"{runtime_dir()}/{os.urandom(8).hex()}.w",
            "SPIN_NODE_RANK": "1",
            "SPIN_NNODES": "2",
        }
        (folder / "torch/distributed").mkdir(parents=True)
        (folder / "torch/__init__.py").touch()
        (folder / "torch/distributed/distributed_c10d.py").write_text(C10D)

    def run(self, code, python=sys.executable, name="script.py", **env):
        (self.folder / name).write_text(code)
        argv = [python, "-X", "dev", str(self.folder / name)]
        done = subprocess.run(argv, env=self.env | env, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        self.workers.catch_up()
        return done.stdout

    def ranks(self):
        return sorted((w.rank, w.local_rank, w.source) for w in self.workers.all() if not w.is_launcher)


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    node.workers.listen(node.env)
    yield node
    node.workers.close()
    assert not os.path.exists(node.env["SPIN_WORKERS"])
    assert node.troubles.all() == []


@pytest.mark.parametrize("python", PYTHONS)
def test_a_rank_registers_and_its_children_do_not(node, python):
    code = """
import multiprocessing, os, subprocess, sys
if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "pass"])
    for method in ("fork", "spawn"):
        loader = multiprocessing.get_context(method).Process(target=os.getpid)
        loader.start()
        loader.join()
    print(os.getpid())
"""
    pid = int(node.run(code, python, RANK="5", LOCAL_RANK="1", WORLD_SIZE="8"))
    (worker,) = node.workers.all()
    assert (worker.pid, worker.rank, worker.local_rank, worker.world_size) == (pid, 5, 1, 8)
    assert worker.gone_at and node.workers.ranks() == []


def test_a_lone_script_has_its_nodes_rank_and_a_launcher_has_none(node):
    node.run("pass", name="torchrun")
    assert node.ranks() == []
    node.run("pass")
    assert node.ranks() == [(1, None, "alone")]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_spawned_processes_register_when_they_make_a_group(node, method):
    code = f"""{JOIN}
import multiprocessing
if __name__ == "__main__":
    ranks = [multiprocessing.get_context({method!r}).Process(target=join, args=(rank, 4)) for rank in (2, 3)]
    [process.start() for process in ranks], [process.join() for process in ranks]
"""
    node.run(code)
    assert node.ranks() == [(2, None, "group"), (3, None, "group")]


def test_lightnings_first_process_and_the_ones_that_it_starts_are_ranks(node):
    code = f"""{JOIN}
import os, subprocess, sys
os.environ.update(LOCAL_RANK="0", NODE_RANK="1", WORLD_SIZE="4")
subprocess.run([sys.executable, "-c", "pass"])
subprocess.run([sys.executable, "-c", "pass"], env=dict(os.environ, LOCAL_RANK="1"))
join(2, 4)
"""
    node.run(code)
    assert node.ranks() == [(2, 0, "group"), (3, 1, "launcher")]


@pytest.mark.parametrize(("first", "is_replaced"), [("", True), ("join(3, 4)", False)], ids=["wrapper", "rank"])
def test_a_child_with_a_group_replaces_only_a_parent_without_one(node, first, is_replaced):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {JOIN + 'join(3, 4)'!r}])"
    pid = int(node.run(f"{JOIN}{first}\n{child}\nimport os; print(os.getpid())", RANK="3", WORLD_SIZE="4"))
    assert [worker.pid != pid for worker in node.workers.all() if not worker.is_launcher] == [is_replaced]


def test_messages_arrive_whole_with_their_descriptors_and_never_from_a_fork(node):
    heard = []
    node.workers.on("note", lambda worker, message: heard.append((worker.rank, message)))
    code = f"""{HOOK}
import os
reading, writing = os.pipe()
os.write(writing, b"piped")
print(hook.send("note", dict(text="x" * 1000000)), hook.send("note", dict(), [reading]), hook.send("note", dict(a=os)))
if os.fork() == 0:
    os._exit(hook.send("note", dict()) or hook.rank() is not None)
assert os.wait()[1] == 0
"""
    node.env["PYTHONUNBUFFERED"] = "1"
    assert node.run(code) == "True True False\n"
    (_, long), (rank, piped) = heard
    assert (len(long.fields["text"]), long.descriptors, rank) == (1000000, [], 1)
    with open(piped.descriptors[0], "rb") as pipe:
        assert pipe.read() == b"piped"


def test_a_worker_runs_without_its_supervisor(node):
    assert node.run(f"{HOOK}print(hook.send('note', dict()))", SPIN_WORKERS=str(node.folder)) == "False\n"


def test_nothing_is_sent_to_a_descriptor_that_the_program_has_reused(node):
    code = f"""{HOOK}
import os, socket
os.closerange(3, 100)
with socket.socket() as own:
    print(hook.send("note", dict()))
"""
    assert node.run(code) == "False\n"


@pytest.mark.parametrize("python", PYTHONS)
def test_the_hook_imports_nothing_slow_and_leaves_the_path_alone(node, python):
    code = "import sys; print(*sys.path, *sys.modules, sep='\\n')"
    without = node.run(code, python, PYTHONPATH=str(node.folder)).split()
    added = set(node.run(code, python, RANK="0").split()) - set(without)
    assert not added & {HOOK_FOLDER, "typing", "re", "enum", "json", "socket", "threading", "functools", "contextlib"}
    assert "_spin_worker.hook" in added


def test_the_socket_is_the_users_alone(node):
    assert os.stat(node.env["SPIN_WORKERS"]).st_mode & 0o777 == 0o700
