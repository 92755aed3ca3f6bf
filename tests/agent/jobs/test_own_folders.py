"""A job's own folder is never mistaken for another, and copying from one holds nobody up."""

import shutil

import pytest

from spin_agent.jobs.submit import isolation
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths
from spin_agent.sync.workspace import Workspace
from tests.agent.sync.test_transfer import stage
from tests.jobs.support import Gate, lines_of, sh
from tests.sync.files import contents, put


@pytest.mark.parametrize("isolate", [["--isolate"], []], ids=["isolated", "in the workspace"])
def test_from_brings_nothing_to_a_node_where_the_job_never_ran(local_world, isolate):
    local_world.spin("run", "--push", "--all", *sh("echo unrelated > last.pt"))
    local_world.spin("run", "--nodes", "0", *isolate, "--name", "good", *sh("echo good > last.pt"))
    shown = local_world.spin("run", "--all", "--from", "good", *sh("cat last.pt 2> /dev/null || echo none")).stdout
    assert [lines_of(node, shown) for node in local_world.nodes] == [["good"], ["none"]]


def test_a_folder_that_has_gone_is_an_error_and_never_the_workspace(local_world):
    world = local_world
    world.spin("run", "--push", *sh("echo unrelated > last.pt"))
    world.spin("run", "--isolate", "--name", "gone", *sh("echo good > last.pt"))
    shutil.rmtree(world.workspace("node0") / ".spin/jobs")
    for command in (["ls"], ["pull"], ["pull", "last.pt"], ["shell"]):
        assert "own folder is missing" in world.spin(*command, "--job", "gone", code=1).stderr, command
    assert "no longer in" in world.spin("run", "--from", "gone", "--", "true", code=125).stderr
    assert len(world.json("clean", "--older-than", "0")["removed"]) == 2
    assert (world.workspace("node0") / "last.pt").exists()


def test_a_waiting_job_whose_folder_has_gone_does_not_start(local_world):
    world, gate = local_world, Gate(local_world)
    world.configure({"tasks": {"first": {"run": gate.wait}, "second": {"run": "touch ran", "needs": ["first"]}}})
    world.spin("task", "second", "--push", "--isolate", "-d")
    shutil.rmtree(world.workspace("node0") / ".spin/jobs")
    gate.open()
    assert "own folder is missing" in world.json("wait", "second", code=125)["cause"]["message"]
    assert not (world.workspace("node0") / "ran").exists()


@pytest.fixture
def prepare(tmp_path):
    """Prepare a job in tmp_path, and return its folder."""
    workspace = Workspace(str(tmp_path))
    stage(tmp_path, {"code": b"1"}).apply()

    def prepare(job, isolate=True, from_job=None):
        spec = {"id": job, "folder": job, "isolate": isolate, "from_job": from_job, "members": ["n"]}
        spec |= {"shared": [], "carried": [], "frozen": None, "waits": False}
        spec["snapshot"] = workspace.pushed.read().snapshot
        isolation.prepare(workspace, spec, [], NodePaths("n", str(tmp_path), str(tmp_path / ".spin/state")))
        return tmp_path / ".spin/jobs" / job if isolate else tmp_path

    return prepare


def while_copying(monkeypatch, name, action):
    copy = shutil.copystat

    def interrupted(source, *arguments, **options):
        copy(source, *arguments, **options)
        if source.endswith(name):
            action()

    monkeypatch.setattr(shutil, "copystat", interrupted)


@pytest.mark.parametrize("isolate", [True, False])
def test_a_push_goes_ahead_while_checkpoints_are_copied(tmp_path, prepare, monkeypatch, isolate):
    def push():
        assert not (tmp_path / ".spin/apply.lock").is_symlink()
        stage(tmp_path, {"code": b"2"}).apply()

    put(prepare("first", isolate), {"last.pt": b"weights"})
    while_copying(monkeypatch, "last.pt", push)
    assert contents(prepare("second", from_job="first")) == {"code": b"1", "last.pt": b"weights"}
    assert (tmp_path / "code").read_bytes() == b"2"


def test_a_clean_up_during_the_copy_stops_the_job_from_starting(tmp_path, prepare, monkeypatch):
    put(prepare("first"), {"a.pt": b"1", "b.pt": b"2"})
    while_copying(monkeypatch, "a.pt", lambda: isolation.discard(Workspace(str(tmp_path)), "first"))
    with pytest.raises(AgentError, match="partly removed"):
        prepare("second", from_job="first")
    assert list((tmp_path / ".spin/jobs").iterdir()) == []
