"""Queued jobs: placed when their turn comes, with no thread each, and outlasting their agent."""

import psutil
import pytest

from spin_agent.jobs.folder import JobFolder
from tests.cluster import LocalCluster, wait_until
from tests.jobs.support import Gate, kill, sh


def agent_of(world, node, job):
    """The process that holds a queued job."""
    [folder] = world.cluster.root.glob(f"*/home/.local/state/spin/**/nodes/{node}/jobs/{job}")
    return psutil.Process(JobFolder(str(folder)).state()["supervisor"][1])


def test_a_job_for_any_node_goes_to_the_one_that_comes_free(syncset, local_world):
    first, second = (syncset.run(["sleep", "600"], nodes=node) for node in (0, 1))
    queued = [syncset.run(["printenv", "SPIN_NODE_NAME"], nodes="any", queue=True) for _ in range(3)]
    assert [(job.state, job.nodes) for job in syncset.jobs().jobs[:3]] == [("queued", [])] * 3
    assert local_world.json("stop", queued[1].id)["state"] == "stopped"
    second.stop()
    assert local_world.spin("logs", queued[2].id, "--follow").stdout == "[node1] node1\n"
    ended = [job.wait() for job in queued]
    assert [info.state for info in ended] == ["succeeded", "stopped", "succeeded"]
    assert ended[0].ended <= ended[2].ended
    first.stop()
    assert len(syncset.clean(older_than=0).removed) == 5 and syncset.jobs().jobs == []


def test_where_the_nodes_differ_a_job_for_any_node_is_placed_at_once(local_world):
    local_world.write({"a": "1"})
    local_world.spin("push", "--nodes", "0")
    done = local_world.spin("run", "--nodes", "any", "--queue", "--", "cat", "a")
    assert done.stdout == "[node0] 1\n" and "chosen now" in done.stderr


def test_queued_jobs_hold_no_thread_and_outlast_their_agent(own_world):
    world = own_world(1, kind=LocalCluster, installed=False)
    gate, log = Gate(world), world.project.with_suffix(".log")
    world.write({".env": "TOKEN=hunter2hunter2\n"})
    world.detach("--push", *sh(gate.wait))
    script = f'echo "$0 $TOKEN" >> {log}'

    def enqueue(name, *options):
        return world.detach("--queue", "--secret", "TOKEN", *options, *sh(script), name)

    agent = agent_of(world, "node0", enqueue("a"))
    enqueue("b"), enqueue("c"), enqueue("d"), enqueue("e"), enqueue("f", "--nodes", "any")
    wait_until(lambda: agent.num_threads() <= 9, "the sessions' threads to end")
    kill([agent])
    gate.open()
    wait_until(lambda: log.exists() and log.read_text().count("\n") == 6, "all to run, with no controller")
    assert log.read_text() == "".join(f"{name} hunter2hunter2\n" for name in "abcdef")
    assert not [
        path
        for path in world.cluster.root.rglob("*")
        if path.is_file() and path.parent not in (log.parent, world.project) and b"hunter2" in path.read_bytes()
    ]


@pytest.mark.parametrize("named", [[], ["train"], ["prepare"]], ids=["none", "the last", "the first"])
def test_one_stop_ends_a_chain_of_tasks(local_world, named):
    tasks = {"prepare": "sleep 600", "fetch": "sleep 600", "train": {"run": "true", "needs": ["prepare", "fetch"]}}
    local_world.configure({"tasks": tasks})
    local_world.spin("task", "train", "-d", "--push")
    local_world.spin("stop", *named)
    assert [job["state"] for job in local_world.json("jobs")["jobs"]] == ["stopped"] * 3


def test_looking_a_job_up_does_not_fetch_the_others(syncset, monkeypatch):
    from spin.jobs import catalog

    # No id can begin with these names, so only one job matches each.
    jobs = [syncset.run(["true"], name=name, nodes=node) for name, node in (("x", 0), ("y", 1), ("z", 0))]
    described = []
    monkeypatch.setattr(catalog, "describe", lambda *a, real=catalog.describe: described.append(a[0]["id"]) or real(*a))
    found = [syncset.job(reference).id for reference in ("x", jobs[1].id[:8], jobs[1].id, None)]
    assert found == described == [jobs[0].id, jobs[1].id, jobs[1].id, jobs[2].id] and len(jobs[0].id) == 12
