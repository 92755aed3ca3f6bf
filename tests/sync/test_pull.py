import contextlib
import os
from concurrent.futures import Future

import pytest

from spin.errors import SpinError
from spin.transport.link import Link
from spin_agent.shared import chunks, manifest
from spin_agent.shared.manifest import FILE, LINK, Entry
from spin_agent.sync import offer
from tests.sync.files import MB, contents, noise, put


def pulled(world):
    return contents(world.project / "spin-out")


def received(result):
    return sum(node["bytes_received"] for node in result["nodes"])


def test_each_nodes_outputs_come_apart_and_only_once(world):
    world.write({"train.sh": "mkdir out data; echo $SPIN_NODE_RANK | tee data/set > out/metrics.json; exit 3\n"})
    world.spin("run", "--push", "--all", "--keep-going", "--", "sh", "train.sh", code=3)
    assert world.spin("pull", "--dry-run").stdout.split()[1::2] == ["node0/out/metrics.json", "node1/out/metrics.json"]
    assert not (world.project / "spin-out").exists()
    world.spin("pull", "--outputs")
    assert pulled(world) == {"node0/out/metrics.json": b"0\n", "node1/out/metrics.json": b"1\n"}
    again = world.json("pull", "--outputs")
    assert received(again) == 0
    assert [(node["fetched"], node["unchanged"]) for node in again["nodes"]] == [([], 1), ([], 1)]


def test_a_bare_pull_names_the_isolated_jobs_of_the_chosen_nodes_alone(local_world):
    jobs = [local_world.detach("--push", "--isolate", "--nodes", node, "--", "true") for node in local_world.nodes]
    warning = local_world.spin("pull", "--nodes", "node0").stderr
    assert [job in warning for job in jobs] == [True, False]


def test_only_the_changed_part_of_a_file_comes_again(local_world):
    world, data = local_world, noise(3 * MB)
    put(world.workspace("node1"), {"ckpt/last.pt": data})
    assert received(world.json("pull", "ckpt")) > 3 * MB
    put(world.workspace("node1"), {"ckpt/last.pt": data + b"more"})
    assert 0 < received(world.json("pull", "ckpt/*.pt")) < 1000
    assert pulled(world) == {"node1/ckpt/last.pt": data + b"more"}
    assert "no node has nothing" in world.spin("pull", "ckpt", "nothing", code=1).stderr
    assert "outside the project" in world.spin("pull", "../x", code=2).stderr


def test_a_named_link_brings_its_file_and_others_stay_links(local_world, tmp_path):
    world, there = local_world, local_world.workspace("node0")
    put(there, {"ckpt/100.pt": b"weights"})
    (there / "ckpt/latest.pt").symlink_to("100.pt")
    os.mkfifo(there / "ckpt/pipe")
    world.spin("pull", "ckpt/latest.pt", "--to", tmp_path)
    assert contents(tmp_path) == {"node0/ckpt/latest.pt": b"weights"}
    world.spin("pull", "ckpt")
    assert pulled(world) == {"node0/ckpt/100.pt": b"weights", "node0/ckpt/latest.pt": "100.pt"}


def test_a_linked_folder_replaces_its_pulled_link_and_mixes_no_checkpoints_in_silence(local_world):
    world, there = local_world, local_world.workspace("node0")
    put(there, {"ck/1/model": b"1", "ck/1/shard": b"1", "ck/2/model": b"2"})
    (there / "ck/latest").symlink_to("1")
    world.spin("pull")
    assert "no longer has" not in world.spin("pull", "ck/latest").stderr
    (there / "ck/latest").unlink()
    (there / "ck/latest").symlink_to("2")
    assert "node0 no longer has ck/latest/shard," in world.spin("pull", "ck/latest").stderr
    assert contents(world.project / "spin-out/node0/ck/latest") == {"model": b"2", "shard": b"1"}
    assert contents(world.project / "spin-out/node0/ck/1") == {"model": b"1", "shard": b"1"}


def test_a_named_link_that_leads_nowhere_is_warned_of(local_world):
    put(local_world.workspace("node0"), {"other": b""})
    (local_world.workspace("node0") / "last.pt").symlink_to("gone.pt")
    assert "leads nowhere" in local_world.spin("pull", "last.pt").stderr


def test_a_named_link_is_followed_even_if_its_folder_is_named_too(local_world):
    there = local_world.workspace("node0")
    put(there, {"ck/1/model": b"1"})
    (there / "ck/last.pt").symlink_to("1/model")
    (there / "ck/latest").symlink_to("1")
    assert "nowhere" not in local_world.spin("pull", "ck/last.pt", "ck/latest", "ck").stderr
    assert pulled(local_world) == {f"node0/ck/{name}": b"1" for name in ("1/model", "last.pt", "latest/model")}


def test_what_came_through_a_link_is_not_replaced_by_the_link(local_world):
    world, there = local_world, local_world.workspace("node0")
    put(there, {"data/9/model.pt": b"weights"})
    (there / "latest.pt").symlink_to("data/9/model.pt")
    (there / "latest").symlink_to("data/9")
    world.spin("pull", "latest.pt", "latest")
    assert world.spin("pull").stderr.count("stays as it was fetched") == 2
    assert pulled(world) == {"node0/latest.pt": b"weights", "node0/latest/model.pt": b"weights"}


def test_a_bare_pull_names_what_it_leaves_out(local_world):
    local_world.configure(shared=["data", "out"])
    job = local_world.detach("--push", "--restarts", "1", "--", "touch", "model.pt")
    local_world.spin("wait")
    said = local_world.spin("pull").stderr
    assert f"{job}. `pull --job JOB`" in said and "if they are named: out\n" in said


def test_pulls_into_one_folder_take_turns(local_world):
    files = {f"out/{number}": noise(50_000, number) for number in range(300)}
    put(local_world.workspace("node0"), files)
    assert [child.wait(120) for child in [local_world.start("pull") for _ in range(3)]] == [0, 0, 0]
    assert contents(local_world.project / "spin-out/node0") == files


def test_a_different_local_file_is_never_overwritten(local_world):
    world = local_world
    put(world.workspace("node0"), {"edited": b"1", "other": b"1"})
    world.spin("pull")
    world.write({"spin-out/node0/edited": "mine", "spin-out/node0/new": "mine too"})
    put(world.workspace("node0"), {"edited": b"2", "other": b"2", "new": b"2"})
    assert "a different local file is in the way. --force" in world.spin("pull", code=1).stderr
    assert pulled(world) == {"node0/edited": b"mine", "node0/new": b"mine too", "node0/other": b"2"}
    assert "moved your edited aside" in world.spin("pull", "--force").stderr
    assert sorted(pulled(world).values()) == [b"2", b"2", b"2", b"mine", b"mine too"]


def test_a_file_that_is_being_written_waits_but_a_log_comes(local_world):
    world, there = local_world, local_world.workspace("node0")
    there.mkdir(parents=True)
    with open(there / "model.pt", "wb", buffering=0) as model, open(there / "log", "ab", buffering=0) as log:
        model.write(b"first half")
        log.write(b"step 1\n")
        assert "model.pt was not fetched: it is being written" in world.spin("pull", code=1).stderr
        assert pulled(world) == {"node0/log": b"step 1\n"}
        world.spin("pull", "--live")
        assert pulled(world)["node0/model.pt"] == b"first half"
        model.write(b", second half")
    world.spin("pull")
    assert pulled(world)["node0/model.pt"] == b"first half, second half"


@pytest.mark.parametrize("finishes", [False, True])
def test_a_writer_that_starts_while_earlier_files_are_read_is_noticed(tmp_path, monkeypatch, finishes):
    put(tmp_path, {"first": b"1", "model": b"the old version"})
    hash_prefix, writer = manifest.hash_prefix, []

    def write_meanwhile(descriptor, status):
        if not writer:
            writer.append(held.enter_context(open(tmp_path / "model", "wb", buffering=0)))  # noqa: SIM115
            writer[0].write(b"half")
        elif finishes and not writer[0].closed:
            writer[0].write(b" and the rest")
            writer[0].close()
        return hash_prefix(descriptor, status)

    monkeypatch.setattr(manifest, "hash_prefix", write_meanwhile)
    with contextlib.ExitStack() as held:
        files = offer.Files(str(tmp_path), held, live=False)
        files.add(["first", "model"], [])
    assert (list(files.wanted), files.skipped) == (["first"], {"model": offer.BEING_WRITTEN})


def before_requests(monkeypatch, action):
    """Call `action(op)` before each request. A reply that it returns stands in for the node's."""
    send = Link.send

    def intercepted(link, request):
        if (reply := action(request.name)) is None:
            return send(link, request)
        pending = Future()
        pending.set_result(reply)
        return pending

    monkeypatch.setattr(Link, "send", intercepted)


@pytest.mark.parametrize("how", ["renamed over", "rewritten"])
def test_a_checkpoint_that_changes_on_its_way_arrives_whole(local_world, syncset, monkeypatch, how):
    there, requests = local_world.workspace("node0"), []
    put(there, {"model": noise(3 * MB)})

    def save(op):
        requests.append(op)
        if op == "chunks" and requests.count(op) == 2:
            name = "model" if how == "rewritten" else "new"
            put(there, {name: noise(3 * MB, 1)})
            os.replace(there / name, there / "model")

    before_requests(monkeypatch, save)
    assert syncset.pull("model").complete
    assert pulled(local_world) == {"node0/model": noise(3 * MB, 1 if how == "rewritten" else 0)}


def test_an_interrupted_pull_shows_nothing_and_resumes(local_world, syncset, monkeypatch):
    put(local_world.workspace("node0"), {"model": noise(12 * MB)})
    requests = []

    def break_off(op):
        requests.append(op)
        if op == "chunks" and requests.count(op) == 11:
            raise SpinError("the test says stop")

    with monkeypatch.context() as patch:
        before_requests(patch, break_off)
        assert not syncset.pull("model").complete
    assert pulled(local_world) == {}
    assert received(local_world.json("pull", "model")) < 7 * MB
    assert pulled(local_world) == {"node0/model": noise(12 * MB)}
    assert not (local_world.project / "spin-out/.spin").exists()


def lie(monkeypatch, files, data):
    signature = [4, 0, 0, 0]
    replies = {
        "list_files": {"files": [[path, "file", signature] for path in files], "matched": ["out"], "lacks_code": False},
        "offer": {"signatures": dict.fromkeys(files, signature), "skipped": {}, "payload": manifest.compress(files)},
        "chunks": {"absent": [], "payload": chunks.pack([data])},
    }
    before_requests(monkeypatch, replies.get)


@pytest.mark.parametrize("force", [False, True])
def test_a_lying_node_writes_nothing_outside_its_folder(syncset, monkeypatch, tmp_path, force):
    put(tmp_path, {"outside/mine": b"mine"})
    evil = Entry(FILE, 4, manifest.digest(b"evil"))
    names = ["../../outside/mine", "../node1/x", f"{tmp_path}/outside/mine", "link/mine", "link/new", "", "a\0b"]
    lie(monkeypatch, {"link": Entry(LINK, 0, f"{tmp_path}/outside"), **dict.fromkeys([*names, "fine"], evil)}, b"evil")
    for _ in range(2):
        assert not syncset.pull("out", nodes=0, to=tmp_path / "to", force=force).complete
    found = contents(tmp_path)
    assert found["to/node0/fine"] == b"evil"
    assert {path: data for path, data in found.items() if not path.startswith("to/node0/")} == {"outside/mine": b"mine"}


def test_content_that_is_not_what_was_offered_is_dropped(local_world, syncset, monkeypatch):
    lie(monkeypatch, {"out": Entry(FILE, 4, manifest.digest(b"good"))}, b"evil")
    assert not syncset.pull("out", nodes=0).complete
    assert pulled(local_world) == {}


def test_a_lying_source_cannot_make_a_copy_write_other_paths(local_world, syncset, monkeypatch):
    lie(monkeypatch, {"train.py": Entry(FILE, 4, manifest.digest(b"evil"))}, b"evil")
    with pytest.raises(SpinError, match=r"not asked for: train\.py"):
        syncset.copy("out", source="node0")
    assert contents(local_world.workspace("node1")) == {}
