"""`clean`: on full and read-only disks, for many jobs, and for what broken starts and old releases left."""

import contextlib
import os
import shutil
import subprocess
import sys

from spin_agent.jobs import installs
from spin_agent.shared import records
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import listen_privately
from spin_agent.system import processes
from tests.jobs.support import agents, kill, sh
from tests.sync.files import put


def names(world):
    return [job["name"] for job in world.json("jobs")["jobs"]]


def test_it_works_on_a_full_disk_even_if_the_agent_must_be_installed_first(own_world):
    world = own_world(2)
    cluster = world.cluster
    cluster.run_on("node1", "mount -t tmpfs -o size=6m tmpfs /srv")
    world.write({"train.py": "pass\n"})
    world.spin("run", "--push", "--all", "--isolate", "--name", "small", *sh("echo 1 > out"))
    world.spin("run", "--all", "--name", "loud", *sh("yes | head -c 5000000"), stdout=subprocess.DEVNULL)
    fill = "cat /dev/zero >> /srv/filler || true"

    cluster.run_on("node1", fill)
    assert "node1 is full, so the job's code is left out" in world.spin("pull", "train.py", "--job", "small").stderr
    assert world.json("clean", "--job", "loud")["bytes_freed"] > 6_000_000

    stage = f"/srv/spin/{world.project.name}/.spin/stage/push"
    cluster.run_on("node1", f"rm -r /srv/.local/state/spin/agents/*; mkdir -p {stage}; echo 1 > {stage}/part; {fill}")
    kill(agents(world, "node1"))
    world.spin("clean")
    assert cluster.run_on("node1", f"ls {stage} 2> /dev/null || true") == ""
    assert names(world) == ["small"]

    cluster.run_on("node1", "cd /srv/.local/state/spin/nodes/node1; mount --bind -o ro jobs jobs")
    refused = world.spin("clean", "--job", "small", code=1).stderr
    assert "node1" in refused and "read-only" in refused and "kept on every node" in refused
    assert world.json("jobs", "small")["state"] == "succeeded"
    assert list(world.workspace("node0").glob(".spin/jobs/*/out"))


def test_it_takes_many_jobs_and_none_if_one_is_unknown(syncset, local_world):
    for name in "abc":
        syncset.run(["sh", "-c", "mkdir ro; touch ro/out; chmod 500 ro"], name=name, isolate=True).wait()
    local_world.spin("clean", "--job", "a", "--job", "typo", code=2)
    assert syncset.clean(job=[], older_than=0).removed == []
    assert len(local_world.json("clean", "--job", "a", "--job", "c", "--job", "a")["removed"]) == 2
    assert names(local_world) == ["b"]
    assert len(list(local_world.workspace("node0").glob(".spin/jobs/*"))) == 2


def test_it_removes_half_made_folders_but_no_outputs(syncset, local_world):
    syncset.push()
    jobs = [syncset.run(["sh", "-c", script], isolate=True) for script in ("true", "touch out")]
    node = local_world.home("node0").parents[1] / "nodes/node0"
    for job in jobs:
        job.wait()
        (node / "jobs" / job.id / "state.json").unlink()
    copies = local_world.workspace("node0") / ".spin/jobs"
    put(copies, {"0badf00d.tmp/last.pt": b"half"})
    (node / "agent.log").write_text("an old crash\n")
    shown = local_world.spin("clean", "--older-than", "0").stderr
    assert sorted(os.listdir(copies)) == [jobs[1].id, f"{jobs[1].id}.json"] and str(copies / jobs[1].id) in shown
    assert not any((node / "jobs" / job.id).exists() for job in jobs)
    assert (node / "agent.log").read_text() == ""


def test_an_old_agent_stays_only_while_something_may_run_it(tmp_path):
    node_paths = NodePaths("node0", str(tmp_path), str(tmp_path))
    unused, listening, supervising, reported = (digit * 16 for digit in "0123")
    everything = {unused, listening, supervising, reported, f"{unused}.01234567", "notes"}
    put(tmp_path, {"nodes/node0/agent.log": b"", **{f"agents/{name}/a.py": b"1" for name in everything}})
    for name in everything:
        os.utime(tmp_path / "agents" / name, (1, 1))
    elsewhere = tmp_path / "nodes/node1/jobs/1"
    elsewhere.mkdir(parents=True)
    records.write_record(
        f"{elsewhere}/state.json", {"over": False, "supervisor": [f"not {processes.boot_id()}", 1, ""]}
    )

    with contextlib.ExitStack() as stack:
        path = node_paths.socket(f"{tmp_path}/agents/{listening}")
        stack.enter_context(listen_privately(path))
        stack.callback(os.unlink, path)
        argv = [sys.executable, "-c", "print(flush=True); open(0).read()", f"{tmp_path}/agents/{supervising}"]
        stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)).stdout.readline()
        assert installs.remove_unused(node_paths, {"node0": []}) == 0
        shutil.rmtree(elsewhere)
        installs.remove_unused(node_paths, {"node0": [], "node1": [reported], "in another home": [unused]})
    assert set(os.listdir(tmp_path / "agents")) == {listening, supervising, reported, "notes"}


def test_a_recent_log_keeps_its_end(tmp_path):
    put(tmp_path, {"nodes/node0/agent.log": b"x" * 200_000 + b"the last crash"})
    assert installs.trim_log(NodePaths("node0", str(tmp_path), str(tmp_path)), older_than=3600) > 100_000
    assert (tmp_path / "nodes/node0/agent.log").read_bytes().endswith(b"xthe last crash")
