"""A command begins as it did the last time, before it has read its configuration."""

import contextlib
import os
import socket

import pytest

from spin.transport.head_start import HeadStart
from spin_agent.shared.frames import Frame
from spin_agent.shared.rpc import Channel, listen_privately
from tests.sync.files import contents, everywhere


@pytest.fixture
def listener(tmp_path):
    with listen_privately(str(tmp_path / "s")) as listener:
        listener.settimeout(30)
        yield listener


def pushed_before(listener, argv):
    earlier = HeadStart()
    earlier.begin(argv)
    assert earlier.take_link(listener.getsockname(), "node0") is None
    assert earlier.take_prescan("~/work", ["node0"]) is None
    earlier.remember()


@pytest.mark.parametrize("workdir", ["~/work", "~/moved"])
def test_the_same_command_connects_and_asks_for_a_prescan_at_once(listener, workdir):
    pushed_before(listener, ["run", "myset", "--push", "--name=a", "--", "ls", "--all"])
    head_start = HeadStart()
    head_start.begin(["run", "myset", "--name", "b", "--push", "--", "true"])
    with contextlib.closing(Channel(listener.accept()[0])) as agent:
        agent.send(Frame({"socket": "", "network": "", "time": 0}))
        request = agent.receive().header
        assert (request["op"], request["args"]["workdir"]) == ("prescan", "~/work")

        assert head_start.take_link("another socket", "node0") is None
        link = head_start.take_link(listener.getsockname(), "node0")
        assert link.await_greeting() and head_start.take_link(listener.getsockname(), "node0") is None
        expected = (workdir, request["args"]["token"], {link}) if workdir == "~/work" else None
        assert head_start.take_prescan(workdir, ["node0"]) == expected
        assert head_start.take_prescan(workdir, ["node0"]) is None  # a later push must see later changes


@pytest.mark.parametrize("argv", [["push", "other"], ["push", "myset", "--nodes", "1"], ["pull", "myset"]])
def test_another_command_connects_to_nothing(listener, argv):
    pushed_before(listener, ["push", "myset"])
    HeadStart().begin(argv)
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_socket_that_has_gone_or_is_in_a_strangers_folder_is_passed_over(listener, monkeypatch):
    pushed_before(listener, ["push", "myset"])
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda me=os.getuid(): me + 1)  # noqa: B008
        (strangers := HeadStart()).begin(["push", "myset"])
    path = listener.getsockname()
    listener.shutdown(socket.SHUT_RDWR)
    os.unlink(path)
    (gone := HeadStart()).begin(["push", "myset"])
    assert strangers.take_link(path, "node0") is None and gone.take_link(path, "node0") is None


@pytest.mark.parametrize("command", [["push"], ["run", "--push", "--all", "--", "true"]], ids=["push", "run"])
def test_a_repeated_push_misses_no_change_on_either_side(local_world, command):
    world = local_world
    for version in "12":
        world.write({"edited": version, "lost": "x", "theirs": "x"})
        world.spin(*command)
    (world.workspace("node1") / "lost").unlink()
    world.write({"edited": "3"})
    world.spin(*command)
    assert everywhere(world) == {"edited": b"3", "lost": b"x", "theirs": b"x"}

    (world.workspace("node0") / "theirs").write_text("y")
    assert "keeping the node's own version of theirs" in world.spin(*command).stderr

    world.configure(workdir="~/spin/{project}-moved")
    world.spin(*command)
    assert contents(f"{world.workspace('node0')}-moved")["theirs"] == b"x"
