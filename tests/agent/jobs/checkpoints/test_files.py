"""One node's part, on a real disk: watching, capturing and installing."""

import errno
import io
import json
import os
import subprocess
import sys
import zipfile

import pytest

from spin_agent.jobs.checkpoints import formats, inotify, watcher
from spin_agent.jobs.checkpoints.capture import capture
from spin_agent.jobs.checkpoints.generation import File, Generation
from spin_agent.jobs.checkpoints.installation import Installation
from spin_agent.jobs.checkpoints.store import Store
from spin_agent.jobs.checkpoints.tree import Tree
from spin_agent.jobs.checkpoints.watcher import Watcher
from spin_agent.shared.errors import AgentError
from spin_agent.shared.manifest import CHUNK_SIZE, digest


class Node:
    """A watcher, and a child process that does the writing."""

    def __init__(self, folder, script):
        self.folder, self._script = folder, script
        self.tree, self.store = Tree(str(folder), ["out/ckpt"]), Store(str(folder / "store"))
        self.store.collect()
        self.watcher = Watcher(self.tree, {})
        self.look()

    def do(self, code):
        self._script.stdin.write(f"{code}\n")
        self._script.stdin.flush()
        self._script.stdout.readline()
        return self.look()

    def look(self):
        with self.watcher.changed:
            self.watcher._checked_at = 0.0
            self.watcher.look(at_once=True)
        return self.watcher.activity

    def capture(self, check=lambda: None):
        return capture(self.watcher, self.tree, self.store, {}, False, check).changes


@pytest.fixture(params=["inotify", "scanning"])
def node(request, tmp_path, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "no instance is left")

    if request.param == "scanning":
        monkeypatch.setattr(inotify, "Inotify", refuse)
    program = """import os, shutil, sys
def write(path, data, mode="wb"):
    os.makedirs(os.path.dirname(f"out/ckpt/{path}"), exist_ok=True)
    file = open(f"out/ckpt/{path}", mode, buffering=0)
    file.write(data)
    return file
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-IS", "-c", program], cwd=tmp_path, **pipes) as script:
        made = Node(tmp_path, script)
        yield made
        made.watcher.end(False, False)


def test_a_file_counts_once_it_is_closed(node):
    assert node.do("f = write('step-1/a.pt', b'\\0')")["unfinished"] == "out/ckpt/step-1/a.pt"
    activity = node.do("f.close()")
    assert (activity["unfinished"], activity["writes"]) == (None, {"out/ckpt//step-#/a.pt": 1})


@pytest.mark.parametrize("node", ["inotify"], indirect=True)
def test_a_writer_that_proc_does_not_show_is_waited_for_and_counted_once(node):
    node.do("write('a.pt', b'\\0' * 100).close()")
    with (node.folder / "out/ckpt/a.pt").open("wb", buffering=0) as file:  # by this process, which is not the job's
        assert [node.look()["unfinished"] for _ in range(2)] == ["out/ckpt/a.pt"] * 2
        file.write(b"\0" * 100)
    assert (node.look()["unfinished"], *node.look()["writes"].values()) == (None, 2)


@pytest.mark.parametrize("node", ["inotify"], indirect=True)
def test_a_change_that_no_close_follows_does_not_hold_saves_up_for_ever(node, monkeypatch):
    node.do("write('a.pt', b'\\0' * 100).close()")
    assert node.do("os.truncate('out/ckpt/a.pt', 200)")["unfinished"]
    monkeypatch.setattr(watcher, "_CLOSE_DUE", 0.0)
    assert node.look()["unfinished"] is None


@pytest.mark.parametrize("how", ["os.rename('out/ckpt/tmp', 'out/ckpt/step-1')", "os.rename('out/ckpt/tmp', 'step-1')"])
def test_a_file_whose_folder_is_renamed_before_it_was_looked_at_leaves_no_count(node, how):
    node.do("os.makedirs('out/ckpt/tmp')")
    writes = node.do(f"write('tmp/rank0.pt', b'\\0').close(); {how}")["writes"]
    assert writes == ({"out/ckpt//step-#/rank0.pt": 1} if "ckpt/step" in how else {})


def test_a_file_that_a_death_closes_is_not_finished(node):
    node.do("f = write('a.pt', b'\\0')")
    node.do("os._exit(1)")
    node.watcher.end(False, False)
    assert node.watcher.activity["unfinished"] == "out/ckpt/a.pt"


def test_logs_hold_up_nothing_and_are_captured_as_they_are(node):
    node.do("held = write('train.log', b'a\\n', 'w' + 'b'); unnamed = write('events', b'\\0', 'ab')")
    node.do("write('history', b'1\\n', 'ab').close()")
    node.do("write('history', b'2\\n', 'ab').close()")
    before = node.do("write('model.pt', b'1').close()")
    after = node.do("held.write(b'b\\n'); write('history', b'3\\n', 'ab').close()")
    assert (after["unfinished"], after["writes"]) == (None, {"out/ckpt//model.pt": 1})
    assert after["changes"] == before["changes"] and after["log_changes"] > before["log_changes"]
    sizes = {os.path.basename(path): (file.size, file.is_log) for path, file in node.capture().written.items()}
    assert sizes == {"train.log": (4, True), "events": (1, True), "history": (6, True), "model.pt": (1, False)}


def test_a_deleted_folder_is_reported_unless_it_was_empty(node):
    node.do("write('step-1/a.pt', b'1').close(); write('step-2/a.pt', b'2').close(); os.mkdir('out/ckpt/lock')")
    node.do("shutil.rmtree('out/ckpt/step-1'); os.rmdir('out/ckpt/lock')")
    assert node.capture().moved == [("out/ckpt/step-1", None)]


def test_only_links_that_stay_under_the_paths_are_captured(node):
    node.do("write('1/a.pt', b'1').close(); os.symlink(os.path.abspath('out/ckpt/1'), 'out/ckpt/last')")
    node.do("os.symlink('../../train.py', 'out/ckpt/code')")
    assert {path: file.data for path, file in node.capture().written.items() if file.kind == "l"} == {
        "out/ckpt/last": "1"
    }


def test_deleting_what_another_node_deleted_spares_rewritten_files_and_is_no_change(node):
    node.do("write('1/a.pt', b'1').close(); write('1/b.tmp', b'').close(); write('2/a.pt', b'2').close()")
    node.do("os.remove('out/ckpt/1/b.tmp')")
    old = node.capture().written
    before = node.do("write('2/a.pt', b'22').close()")
    with node.watcher.changed:
        node.watcher.delete(old)
    assert os.listdir(node.folder / "out/ckpt") == ["2"]
    assert node.look() == before and not node.watcher.moves


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_capture_survives_a_replacement_but_not_a_write_in_place(node, is_renamed):
    node.do(f"write('a.pt', b'1' * {CHUNK_SIZE}).close()")
    path = node.folder / "out/ckpt/a.pt"

    def save_again():
        if is_renamed:
            path.unlink()
        path.write_bytes(b"2")

    if is_renamed:
        assert node.store.read(node.capture(save_again).written["out/ckpt/a.pt"].data) == b"1" * CHUNK_SIZE
    else:
        with pytest.raises(AgentError, match="written again before it can be copied"):
            node.capture(save_again)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data", os.urandom(500))
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"w": {"data_offsets": [0, 500]}, "__metadata__": {}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(500)


@pytest.mark.parametrize("make", [zipped, safetensors])
def test_known_formats_show_where_they_are_cut_short(tmp_path, make):
    data, path = make(), tmp_path / "file"
    for length in (20, 300, len(data) - 30, len(data)):
        path.write_bytes(data[:length])
        assert formats.inspect(str(path))[0].is_whole == (length == len(data))


def test_a_chunk_that_a_power_cut_tore_is_not_trusted(tmp_path):
    (tmp_path / "data/chunks").mkdir(parents=True)
    (tmp_path / "data/chunks" / digest(b"whole")).write_bytes(b"wh")
    assert Store(str(tmp_path)).lacks(digest(b"whole"))


def regular(data, mtime=10**9):
    return File("f", len(data), digest(data), 0o4600, mtime, False)


def link(target):
    return File("l", len(target), target, 0o777, 0, False)


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": regular(b"x")},
        {"ckpt/../train.py": regular(b"x")},
        {"ckpt2/a": regular(b"x")},
        {"/ckpt/a": regular(b"x")},
        {"ckpt": link("..")},
        {"ckpt/a": link("../train.py")},
        {"ckpt/a": link("/etc/hosts")},
        {"ckpt/in/top": link(".."), "ckpt/a": link("in/top/../train.py")},
        {"ckpt/here": link("."), "ckpt/here/a": regular(b"x")},
    ],
)
def test_a_list_of_files_that_leaves_the_declared_paths_is_refused(tmp_path, files):
    def check(files):
        versions = {path: {0: file} for path, file in files.items()}
        Tree(str(tmp_path), ["ckpt"]).check(Generation((1, 1), "job", ["ckpt"], None, versions, []))

    check({"ckpt/1/a": regular(b"x"), "ckpt/2/a": link("../1/a")})
    with pytest.raises(AgentError):
        check(files)


def test_a_declared_path_may_lead_out_of_the_project_only_under_shared(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/ckpt").symlink_to(tmp_path)
    Tree(str(tmp_path / "project"), ["ckpt"], shared=["ckpt"]).refuse_links_out()
    with pytest.raises(AgentError, match="leads out of the project"):
        Tree(str(tmp_path / "project"), ["ckpt"]).refuse_links_out()


def test_installing_follows_no_link_and_destroys_nothing_new(tmp_path):
    top, outside = tmp_path / "ckpt", tmp_path / "outside"
    for folder in (top / "step-9", outside):
        folder.mkdir(parents=True)
    (top / "up").symlink_to(outside)
    for name in ("old.pt", "torn.pt", "train.log", "pushed"):
        (top / name).write_bytes(b"x")
    known = {"ckpt/old.pt": regular(b"x", (top / "old.pt").stat().st_mtime_ns)}
    wanted = {"ckpt/up/a.pt": regular(b"a"), "ckpt/torn.pt": regular(b"a"), "ckpt/last": link("torn.pt")}

    tree = Tree(str(tmp_path), ["ckpt"])
    installation = Installation(tree, str(tmp_path / "stage"), wanted, known, (), ["ckpt/pushed"], lambda: None)
    installation.staging.accept([b"a"])
    assert installation.apply(str(tmp_path / "aside"), known, was_interrupted=True) == ["ckpt/torn.pt", "ckpt/up"]

    assert not list(outside.iterdir())
    assert sorted(os.listdir(top)) == ["last", "pushed", "torn.pt", "train.log", "up"]
    assert (top / "last").read_bytes() == b"a" and (tmp_path / "aside/ckpt/torn.pt").read_bytes() == b"x"
    status = (top / "up/a.pt").stat()
    assert (status.st_mode & 0o7777, status.st_mtime, (top / "up").stat().st_mtime) == (0o600, 1, 1)
