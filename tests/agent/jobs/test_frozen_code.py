"""Code is frozen once, and is in a job's folder only while the job runs."""

import errno
import os

import pytest

from spin_agent.jobs.submit import isolation
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths
from spin_agent.sync import job_code
from spin_agent.sync.frozen import Frozen
from spin_agent.sync.workspace import Workspace
from spin_agent.system import processes
from tests.agent.sync.test_transfer import stage
from tests.jobs.support import Gate, lines_of
from tests.sync.files import contents, put

CODE = {"train.py": b"old", "src/model.py": b"model", "src/deep/a.py": b"a"}


class Node:
    """A workspace, and jobs in it that never run a command."""

    def __init__(self, root):
        self.root, self.workspace = root, Workspace(str(root))
        self.push(CODE)

    def push(self, files):
        stage(self.root, files).apply()

    @property
    def snapshot(self):
        return self.workspace.pushed.read().snapshot

    def submit(self, job, **given):
        spec = {"id": job, "folder": job, "isolate": True, "from_job": None, "members": ["n"], "waits": False}
        spec |= {"shared": [], "carried": [], "frozen": None, "snapshot": self.snapshot, **given}
        isolation.prepare(self.workspace, spec, [], NodePaths("n", str(self.root), str(self.root / ".spin/state")))
        return spec

    def start(self, spec, node="n"):
        job_code.enter(self.workspace, spec, node)
        return self.folder(spec)

    def end(self, spec, node="n"):
        job_code.leave(self.workspace, spec, node)
        return self.folder(spec)

    def folder(self, spec):
        return self.root / ".spin/jobs" / spec["folder"]

    def outputs(self, spec):
        return [path for path, _ in self.workspace.outputs(spec["folder"], [])]

    def size(self):
        return sum(path.lstat().st_size for path in (self.root / ".spin").rglob("*") if not path.is_dir())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_many_runs_keep_one_copy_even_with_an_edit_before_each(node):
    weights = os.urandom(1 << 20)
    for number in range(20):
        node.push({"weights": weights, "train.py": b"lr = %d" % number})
        node.end(node.submit(f"job{number}"))
    assert 1 << 20 < node.size() < 1.1 * (1 << 20)


def test_a_waiting_job_holds_no_copy_and_starts_with_the_code_that_was_submitted(node):
    (node.root / "train.py").chmod(0o750)
    before = (node.root / "train.py").stat()
    job = node.submit("job", waits=True)
    node.push({"train.py": b"new"})
    assert os.listdir(node.folder(job)) == []
    assert contents(node.start(job)) == CODE
    after = (node.folder(job) / "train.py").stat()
    assert (after.st_mode, after.st_mtime_ns) == (before.st_mode, before.st_mtime_ns)


def test_an_edit_in_place_is_that_jobs_output_and_reaches_no_other(node):
    first, second, later = node.submit("first"), node.submit("second"), node.submit("later", waits=True)
    with open(node.folder(first) / "train.py", "r+b") as file:
        file.write(b"own")
    put(node.folder(first), {"src/out.pt": b"1", "src/deep/__pycache__/a.pyc": b"2"})
    assert contents(node.end(first)) == {"train.py": b"own", "src/out.pt": b"1"}
    assert os.listdir(node.folder(first) / "src") == ["out.pt"]
    assert node.outputs(first) == ["src/out.pt", "train.py"]
    assert contents(node.folder(second)) == contents(node.start(later)) == CODE


def test_a_later_task_finds_the_folder_as_the_earlier_left_it(node):
    first, second = node.submit("first"), node.submit("second", folder="first", waits=True)
    folder = node.folder(first)
    (folder / "train.py").chmod(0o700)
    (folder / "src/model.py").unlink()
    (folder / "src/deep").rename(folder / "moved")
    (folder / "src/deep").symlink_to("../moved")
    node.end(first)
    assert (folder / "moved/a.py").exists()
    node.start(second)
    assert (folder / "train.py").stat().st_mode & 0o777 == 0o700
    assert not (folder / "src/model.py").exists() and (folder / "src/deep").is_symlink()


def test_the_code_stays_until_the_last_node_that_shares_the_disk_has_left(node):
    job = node.submit("job")
    node.start(job, "other")
    for _ in range(2):
        assert contents(node.end(job)) == CODE
    assert contents(node.end(job, "other")) == {}


def test_a_copy_that_was_cut_short_is_no_output_and_is_made_again(node, monkeypatch):
    job = node.submit("job", waits=True)

    def cut_short(self, base, paths, folder):
        put(node.folder(job), {"train.py": b"o"})
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(Frozen, "copy_out", cut_short)
        node.start(job)
    assert node.outputs(job) == []
    assert contents(node.start(job)) == CODE


def test_code_that_a_power_cut_tore_is_mended_or_refused_but_never_run(node, monkeypatch):
    mended, lost = node.submit("mended", waits=True), node.submit("lost", waits=True)

    def power_cut(boot):
        for path in node.root.glob(".spin/frozen/files/*"):
            path.write_bytes(bytes(path.stat().st_size))
        monkeypatch.setattr(processes, "boot_id", lambda: boot)

    power_cut("second")
    assert contents(node.start(mended)) == CODE
    node.push({**CODE, "train.py": b"new"})
    power_cut("third")
    with pytest.raises(AgentError, match=r"frozen code is lost: its train\.py"):
        node.start(lost)


def test_a_node_that_comes_back_mends_what_the_power_cut_tore_and_keeps_the_jobs_edit(node, monkeypatch):
    job = node.submit("job")
    torn = node.folder(job) / "train.py"
    before = torn.stat()
    torn.write_bytes(b"")
    os.utime(torn, ns=(before.st_atime_ns, before.st_mtime_ns))
    put(node.folder(job), {"src/model.py": b"edited"})
    monkeypatch.setattr(processes, "boot_id", lambda: "second")
    job_code.return_to(node.workspace, job, "other")
    assert contents(node.end(job)) == {**CODE, "src/model.py": b"edited"}


def test_on_a_full_disk_a_visitor_still_finds_the_outputs(node, monkeypatch):
    def full(self, base, paths, folder):
        put(node.folder(job), {"train.py": b"o"})
        raise OSError(errno.ENOSPC, "no space")

    job = node.submit("job")
    put(node.end(job), {"last.pt": b"weights"})
    monkeypatch.setattr(Frozen, "copy_out", full)
    with job_code.visit(node.workspace, "job"):
        assert contents(node.folder(job)) == {"last.pt": b"weights"}


def test_held_code_outlasts_pushes_and_clean_until_nobody_has_it(node):
    isolation.freeze(node.workspace, "sweep", node.snapshot, [])
    node.push({"train.py": b"new"})
    node.end(node.submit("other"))
    isolation.discard(node.workspace, "other")
    assert isolation.remove_unused_code(node.workspace) > 0
    trial = node.submit("trial", frozen="sweep", snapshot="not the workspace's", waits=True)
    isolation.unfreeze(node.workspace, "sweep")
    assert isolation.remove_unused_code(node.workspace) == 0
    assert contents(node.start(trial)) == CODE
    isolation.discard(node.workspace, "trial")
    isolation.remove_unused_code(node.workspace)
    assert not (node.root / ".spin/frozen").exists() and os.listdir(node.root / ".spin/jobs") == []


def test_a_folder_of_an_earlier_release_keeps_its_code_and_hands_on_its_outputs(node):
    folder = node.root / ".spin/jobs/old"
    put(folder, {**CODE, "last.pt": b"weights"})
    records.write_record(f"{folder}.json", {"files": node.workspace.pushed.read().files, "shared": []})
    old = {"id": "old", "folder": "old", "isolate": True}
    node.start(old)
    assert contents(node.end(old)) == {**CODE, "last.pt": b"weights"} and node.outputs(old) == ["last.pt"]
    assert contents(node.end(node.submit("new", from_job="old"))) == {"last.pt": b"weights"}


def test_a_job_that_has_ended_lists_its_outputs_and_still_gives_its_code_by_name(local_world):
    world, gate = local_world, Gate(local_world)
    tasks = {"first": {"run": f"{gate.wait}; echo 1 > made"}, "second": {"run": "cat code made", "needs": ["first"]}}
    world.configure({"tasks": tasks})
    world.write({"code": "old\n"})
    world.spin("task", "second", "--push", "--isolate", "-d")
    world.write({"code": "new\n"})
    world.spin("push")
    gate.open()
    assert lines_of("node0", world.spin("logs", "second", "--follow").stdout) == ["old", "1"]
    [folder] = [path for path in world.workspace("node0").glob(".spin/jobs/*") if path.is_dir()]
    assert sorted(os.listdir(folder)) == [".venv", "data", "made"]
    assert world.json("pull", "--job", "second")["nodes"][0]["fetched"] == ["made"]
    assert world.json("pull", "--job", "second", "[cm]*", "--to", "both")["nodes"][0]["fetched"] == ["code", "made"]
    world.spin("pull", "--job", "second", "code")
    assert [path.read_text() for path in world.project.glob("spin-out/**/code")] == ["old\n"]
    world.spin("clean", "--job", "first", "--job", "second")
    assert not (world.workspace("node0") / ".spin/frozen").exists()
