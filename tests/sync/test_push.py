import os
import shutil
import subprocess
import sys

import pytest

from spin.errors import SpinError
from spin.sync.content import LocalContent
from tests.sync.files import MB, contents, everywhere, noise, put, size_on_disk
from tests.transport.terminal import Terminal

IGNORE = "/spin.yaml\n/.spinignore\n"


def test_contents_modes_links_and_deletions_arrive(world):
    files = {"run.sh": b"echo\n", "empty": b"", "pkg/deep/module.py": b"x = 1\n", "big": noise(MB + 1)}
    world.write(files)
    (world.project / "run.sh").chmod(0o755)
    links = {"relative": "pkg/deep", "dangling": "/no/such/place", "loop": "loop"}
    for name, target in links.items():
        (world.project / name).symlink_to(target)
    first = world.json("push")
    assert (first["files"], first["changed"], first["deleted"]) == (7, 7, 0)
    assert [node["name"] for node in first["nodes"]] == world.nodes
    assert everywhere(world) == files | links
    assert [os.access(world.workspace("node1") / name, os.X_OK) for name in ("run.sh", "big")] == [True, False]

    idle = world.json("push")
    assert (idle["snapshot"], idle["changed"]) == (first["snapshot"], 0)
    assert idle["bytes_sent"] < 2000 < MB < first["bytes_sent"]

    (world.project / "run.sh").chmod(0o644)
    shutil.rmtree(world.project / "pkg")
    (world.workspace("node1") / "big").unlink()
    last = world.json("push")
    assert [(node["changed"], node["deleted"]) for node in last["nodes"]] == [(1, 1), (2, 1)]
    assert everywhere(world).keys() == {"run.sh", "empty", "big", *links}
    assert not os.access(world.workspace("node1") / "run.sh", os.X_OK)
    assert not (world.workspace("node1") / "pkg").exists()


def test_odd_names_go_there_and_back(world):
    names = [
        "with space",
        "new\nline",
        "-rf",
        os.fsdecode(b"caf\xe9/\xff"),
        "Case",
        "case",
        "日本語",
        "$(x)*[a]",
        "n" * 255,
    ]
    files = {name: os.fsencode(name) for name in names}
    world.write(files)
    assert r"send      new\nline" in world.spin("push", "--dry-run").stdout
    world.spin("push")
    assert everywhere(world) == files
    assert r"caf\udce9/\udcff" in world.spin("ls", "-R").stdout
    world.spin("pull", "--", *names)
    assert contents(world.project / "spin-out/node1") == files


def test_a_conflict_on_one_node_changes_none_until_forced(world):
    world.write({"both": "1", "deleted": "1", "plain": "1"})
    world.spin("push")
    theirs = {"both": b"node", "deleted": b"node", "new": b"node", "folder/output": b"node"}
    put(world.workspace("node1"), theirs)
    world.write({"both": "2", "plain": "2", "new": "2", "folder": "2"})
    (world.project / "deleted").unlink()
    before = [contents(world.workspace(node)) for node in world.nodes]

    said = world.spin("push", code=1).stderr
    assert "node1: both: changed both here and on the node" in said
    assert "node1: deleted: deleted here but changed on the node" in said
    assert "node1: new, folder/output: a different file or link is in the way" in said
    assert "--force" in said
    assert [contents(world.workspace(node)) for node in world.nodes] == before

    said = world.spin("push", "--force").stderr
    (aside,) = (world.workspace("node1") / ".spin/aside").iterdir()
    assert f".spin/aside/{aside.name}" in said
    assert contents(aside) == theirs
    assert everywhere(world) == dict.fromkeys(["both", "plain", "new", "folder"], b"2")


def test_a_jobs_files_stay_while_files_and_folders_swap(local_world):
    world = local_world
    world.write({"old.py": "", "pkg/inner.py": "", "flat": "file"})
    world.spin("push")
    for node in world.nodes:
        put(world.workspace(node), {"ckpt/1.pt": b"weights", "pkg/__pycache__/inner.pyc": b""})
    shutil.rmtree(world.project / "pkg")
    (world.project / "old.py").unlink()
    (world.project / "flat").unlink()
    world.write({"pkg": "now a file", "flat/inner": "now in a folder"})
    world.spin("push")
    assert everywhere(world) == {"ckpt/1.pt": b"weights", "pkg": b"now a file", "flat/inner": b"now in a folder"}


def test_a_checkpoint_that_a_job_updated_is_kept_with_a_warning(local_world):
    world = local_world
    world.write({"model.pt": "old", "train.py": "1"})
    world.spin("push")
    put(world.workspace("node0"), {"model.pt": b"new"})
    world.write({"train.py": "2"})
    for flags in ([], ["--force"]):
        assert "node0: keeping the node's own version of model.pt" in world.spin("push", *flags).stderr
        assert contents(world.workspace("node0")) == {"model.pt": b"new", "train.py": b"2"}


def test_what_was_pushed_and_is_now_ignored_stays(local_world):
    world = local_world
    world.write({"data/a": "1", "data/b": "1", "train.py": "1"})
    world.spin("push")
    for node in world.nodes:
        put(world.workspace(node), {"data/b": b"changed"})
    world.write({".spinignore": IGNORE + "data/\n"})
    assert world.json("push")["deleted"] == 0
    shutil.rmtree(world.project / "data")
    world.write({".spinignore": IGNORE})
    world.spin("push")
    assert everywhere(world) == {"data/a": b"1", "data/b": b"changed", "train.py": b"1"}


def test_anothers_workspace_is_taken_only_by_force_which_keeps_their_files(local_world):
    world = local_world
    world.write({"train.py": "ada", "notes": "ada", "same": "same"})
    world.spin("push", env={"SPIN_USER": "ada"})
    world.write({"train.py": "bob"})
    (world.project / "notes").unlink()
    assert "belongs to ada, and you are bob" in world.spin("push", env={"SPIN_USER": "bob"}, code=1).stderr
    assert everywhere(world)["train.py"] == b"ada"
    result = world.json("push", "--force", env={"SPIN_USER": "bob"})
    assert everywhere(world) == {"train.py": b"bob", "same": b"same"}
    assert contents(result["nodes"][0]["aside"]) == {"train.py": b"ada", "notes": b"ada"}


def test_a_dry_run_shows_the_plan_and_the_rules_and_changes_nothing(local_world):
    world = local_world
    world.write(dict.fromkeys(["data/x", "a.json", "config.json", "src/pkg/data/m.py"], "1"))
    world.write({".spinignore": IGNORE + "data/*\n*.json\n!config.json\n"})
    lines = world.spin("push", "--dry-run").stdout.splitlines()
    assert lines[:2] == ["send      config.json", "send      src/pkg/data/m.py"]
    assert {"ignore    a.json  (.spinignore:4: *.json)", "ignore    data/x  (.spinignore:3: data/*)"} < set(lines)
    assert not world.workspace("node0").exists()

    world.spin("push")
    put(world.workspace("node1"), {"config.json": b"node"})
    world.write({"config.json": "2"})
    shutil.rmtree(world.project / "src")
    lines = world.spin("push", "--dry-run", code=1).stdout.splitlines()
    assert {"delete    src/pkg/data/m.py", "conflict  config.json: changed both here and on the node  (node1)"} < set(
        lines
    )
    assert contents(world.workspace("node0")) == {"config.json": b"1", "src/pkg/data/m.py": b"1"}


def test_with_no_ignore_file_junk_stays_and_large_folders_are_named(local_world):
    world = local_world
    (world.project / ".spinignore").unlink()
    world.write(dict.fromkeys([".git/HEAD", ".venv/x", "a/node_modules/x", ".env", "stray/huge", "train.py"], "1"))
    os.truncate(world.project / "stray/huge", 20_000_000_000)
    with world.start("push", "--dry-run") as push:
        assert "Largest: stray/ (20.0 GB)" in push.stderr.readline()
        push.kill()
    world.write({".gitignore": "stray/\n"})
    os.mkfifo(world.project / "pipe")
    assert "not a file, folder or link: pipe" in world.spin("push").stderr
    assert everywhere(world).keys() == {".gitignore", "spin.yaml", "train.py"}


def test_files_that_git_ignores_are_named_the_first_time(local_world):
    local_world.write({".gitignore": "*.key\n", "secret.key": "1"})
    assert "files that git ignores: secret.key" in local_world.spin("push").stderr
    assert "secret.key" not in local_world.spin("push").stderr


def test_quick_edits_of_the_same_size_arrive_and_outdate_the_bytecode(local_world, syncset):
    for value in range(5):
        local_world.write({"module.py": f"print({value})\n"})
        assert syncset.push().changed == 1
        imported = subprocess.check_output(
            [sys.executable, "-ESc", "import module"], cwd=local_world.workspace("node0")
        )
        assert int(imported) == value
    assert (local_world.workspace("node0") / "__pycache__").is_dir()


@pytest.mark.parametrize("rewrites", [1, 99])
def test_a_file_rewritten_while_it_is_sent_arrives_whole_or_is_named(local_world, syncset, monkeypatch, rewrites):
    seeds, pack = iter(range(1, rewrites + 1)), LocalContent.pack

    def rewrite_and_pack(content, digests):
        if seed := next(seeds, None):
            local_world.write({"model": noise(MB, seed)})
        return pack(content, digests)

    local_world.write({"model": noise(MB)})
    monkeypatch.setattr(LocalContent, "pack", rewrite_and_pack)
    if rewrites == 1:
        syncset.push()
        assert everywhere(local_world) == {"model": noise(MB, 1)}
    else:
        with pytest.raises(SpinError, match="model keeps changing"):
            syncset.push()
        assert everywhere(local_world) == {}


def test_two_pushes_at_once_leave_every_node_with_the_same_one(world):
    world.nodes = world.cluster.names
    world.configure({"project": world.project.name}, nodes=world.nodes)
    other = world.project.with_name(f"{world.project.name}-other")
    shutil.copytree(world.project, other)
    for turn in range(2):
        versions = [{"big": noise(MB, 2 * turn + side), f"only{side}": b""} for side in range(2)]
        put(world.project, versions[0])
        put(other, versions[1])
        for push in [world.start("push"), world.start("push", cwd=other)]:
            assert push.wait(200) == 0, push.stderr.read()
        assert everywhere(world) in versions


def test_an_edit_an_append_a_rename_and_a_copy_send_little(local_world):
    world = local_world
    data = bytearray(noise(8 * MB))
    world.write({"big": data})
    assert 8 * MB < world.json("push")["bytes_sent"] < 9 * MB

    data[3 * MB + 5] ^= 1
    world.write({"big": data})
    assert world.json("push")["bytes_sent"] < 1.1 * MB
    data += b"appended"
    world.write({"big": data})
    assert world.json("push")["bytes_sent"] < 10_000
    (world.project / "big").rename(world.project / "renamed")
    assert world.json("push")["bytes_sent"] < 10_000
    world.write({"copy": data})
    assert world.json("push")["bytes_sent"] < 10_000
    assert everywhere(world) == {"renamed": data, "copy": data}
    assert size_on_disk(world.workspace("node0") / ".spin") < 100_000


def test_mixed_snapshots_are_refused_by_run_and_mended_by_push(local_world):
    world = local_world
    world.write({"a": "1"})
    world.spin("push")
    world.write({"a": "2"})
    assert "has changed since" in world.spin("run", "--", "true").stderr
    world.spin("push", "--nodes", "1")
    assert contents(world.workspace("node0")) == {"a": b"1"}
    assert "push" in world.spin("run", "--all", "--", "true", code=125).stderr
    world.spin("push")
    assert everywhere(world) == {"a": b"2"}


def test_a_job_that_runs_in_the_workspace_is_named(local_world):
    local_world.spin("push")
    job = local_world.detach("--", "sleep", "600")
    said = local_world.spin("push").stderr
    local_world.spin("stop", job)
    assert f"node0: job {job} is running in this workspace" in said


def test_several_such_jobs_are_named_once_for_all_nodes(local_world):
    local_world.spin("push")
    jobs = sorted(local_world.detach("--all", "--", "sleep", "600") for _ in range(3))
    said = local_world.spin("push").stderr
    for job in jobs:
        local_world.spin("stop", job)
    assert f"node[0-1]: each of the jobs {', '.join(jobs)} is running" in said


def test_an_unreachable_node_stops_a_push_but_an_unreachable_spare_does_not(ssh_world):
    world = ssh_world
    closed_port = {"host": "node3:1", "name": "dead"}
    world.write({"a": "1"})
    world.configure(nodes=[*world.nodes, closed_port])
    assert "dead: the connection was refused" in world.spin("push", code=1).stderr
    assert everywhere(world) == {}
    world.configure(nodes=world.nodes, spares=["node2", closed_port])
    assert "the spare dead is left out" in world.spin("push").stderr
    assert everywhere(world) == contents(world.workspace("node2")) == {"a": b"1"}
    world.spin("push", "--nodes", "dead", code=1)


def test_progress_is_shown_on_a_terminal_and_only_there(local_world):
    local_world.write({"big": noise(4 * MB)})
    shown = Terminal(local_world, "push").finish()
    assert "sending" in shown and "8.4/8.4 MB" in shown
    assert "fetching" in Terminal(local_world, "pull", "big").finish()
    local_world.write({"big": noise(4 * MB, 1)})
    assert len(local_world.spin("push").stderr.splitlines()) == 1


def test_a_link_that_leads_out_of_the_project_is_named_the_first_time(local_world, tmp_path):
    (local_world.project / "data").symlink_to(tmp_path)
    (local_world.project / "inner").symlink_to("spin.yaml")
    assert "and not what they lead to: data. " in local_world.spin("push").stderr
    assert "warning" not in local_world.spin("push").stderr
