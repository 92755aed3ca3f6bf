import contextlib
import json
import os
import shutil
import signal

from tests.cluster import wait_until
from tests.sync.files import agents, contents, put


def start_watching(world):
    watcher = world.start("push", "--watch", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    await_line(watcher, "watching")
    return watcher


def await_line(watcher, text):
    assert any(text in line for line in watcher.stderr), f"it ended without saying {text!r}"


def await_files(world, files):
    def arrived():
        with contextlib.suppress(FileNotFoundError):
            return all(contents(world.workspace(node)) == files for node in world.nodes)

    wait_until(arrived, f"{files} on the nodes", timeout=60)


def test_edits_new_folders_and_ignore_rules_are_followed(world):
    rules = "/spin.yaml\n/.spinignore\n"
    world.write({".spinignore": rules + "later/\n", "later/x": "1", "a": "1"})
    watcher = start_watching(world)
    expected = {}
    for change in ({"a": b"2"}, {"new/deep/b": b"1"}, {"new/deep/b": b"2"}):
        world.write(change)
        await_files(world, expected := expected | change)
    world.write({".spinignore": rules})
    await_files(world, expected | {"later/x": b"1"})
    world.write({"later/x": "2"})
    shutil.rmtree(world.project / "new")
    await_files(world, {"a": b"2", "later/x": b"2"})
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130
    assert "Traceback" not in watcher.stderr.read()


def test_a_folder_that_is_replaced_is_still_watched(local_world):
    world = local_world
    world.write({"src/a": "1"})
    watcher = start_watching(world)
    for version in (b"2", b"3"):  # by the second, the watch is surely set up
        world.write({"src/a": version})
        await_files(world, {"src/a": version})
    watcher.send_signal(signal.SIGSTOP)
    shutil.rmtree(world.project / "src")
    world.write({"src/a": "4"})
    watcher.send_signal(signal.SIGCONT)
    for version in (b"4", b"5", b"6"):
        world.write({"src/a": version})
        await_files(world, {"src/a": version})


def test_names_that_are_not_text_do_not_end_it(local_world):
    start_watching(local_world)
    expected = {}
    for name in ("first", os.fsdecode(b"\xff"), os.fsdecode(b"\xfe/x"), "tab\t/x", "tab\t/y", "last"):
        local_world.write({name: "1"})
        await_files(local_world, expected := expected | {name: b"1"})


def test_it_outlasts_a_conflict_and_a_killed_agent(ssh_world):
    world = ssh_world
    world.write({"a": "1"})
    watcher = start_watching(world)
    put(world.workspace("node1"), {"a": b"node"})
    world.write({"a": "2"})
    await_line(watcher, "changed both here and on the node")
    (world.workspace("node1") / "a").unlink()
    await_files(world, {"a": b"2"})
    for pid in agents(world, "node1"):
        os.kill(pid, signal.SIGKILL)
    world.write({"a": "3"})
    await_files(world, {"a": b"3"})


def test_json_is_one_line_for_each_push(local_world):
    local_world.write({"a": "1"})
    assert json.loads(local_world.start("push", "--watch", "--json").stdout.readline())["changed"] == 1
