"""Rare turns in a job's start, played on an agent's own classes in this process."""

import gc
import os
import weakref
from types import SimpleNamespace

import pytest

from spin.jobs.preflight import Remembered
from spin_agent.jobs.folder import JobFolder, first_state
from spin_agent.jobs.submit import pending_job
from spin_agent.jobs.submit.barrier import Barrier
from spin_agent.jobs.submit.pending_jobs import PendingJobs
from spin_agent.jobs.submit.service import StartService
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Channel, in_background, listen_privately, serve_in_order
from tests.cluster import wait_until
from tests.sync.files import put


@pytest.fixture
def submission(syncset):
    """Of a job on node0 alone."""
    spec = {**syncset.run(["true"])._spec, "id": "job", "folder": "job"}
    params = {"name": "node0", "pem": None, "base_env": {}, "secrets": {}, "has_given_env": False}
    return {"spec": spec, "params": params, "shared_folders": [], "contacts": {}, "assumed": None, "push": None}


def paths_of(node, folder):
    return NodePaths(node, str(folder), str(folder / "state"))


def test_a_job_that_waits_for_a_need_closes_no_circle_between_two_queues(tmp_path, submission, monkeypatch):
    """`wide` has reached node1 before the need, and reaches node0 after the job that waits for the need.

    If it stayed ahead of the need and behind that job, each of the three would wait for the next.
    """

    def entry(job):
        return SimpleNamespace(place=(0, job), is_settled=False, count=1)

    near, far = (PendingJobs(paths_of(node, tmp_path)) for node in ("node0", "node1"))
    near.queue._serving = far.queue._serving = True  # no GPU is handed out here
    monkeypatch.setattr(pending_job, "QueueEntry", lambda spec, *_: entry(spec["id"]))
    monkeypatch.setattr(Barrier, "ask", lambda barrier, member, contact, op, **args: far.for_peers()[op](**args))
    far.queue.advance_to(40)  # it has seen more jobs
    wide_near, wide_far, need = entry("wide"), entry("wide"), entry("need")
    proposal = far.queue.join(wide_far)
    far.queue.settle(need, far.queue.join(need))
    spec = submission["spec"]
    record = JobFolder.of(paths_of("node1", tmp_path), "need")
    record.create({**spec, "id": "need"})
    record.save(first_state(spec, "node1", str(tmp_path), "marker", "socket"))

    spec.update(gpus=1, waits=True, needs=[{"id": "need", "name": "", "members": ["node1"], "contact": None}])
    near.submit(submission, None, b"")
    try:
        place = max(proposal, near.queue.join(wide_near))
        near.queue.settle(wide_near, place)
        far.queue.settle(wide_far, place)
        assert [one.place[1] for one in near.queue._entries] == ["job", "wide"]
        assert [one.place[1] for one in far.queue._entries] == ["need", "wide"]
    finally:
        near.abandon("job", spec["workdir"])
        wait_until(near.is_empty, "the job to be given up")


def test_a_remembered_master_address_that_no_longer_works_is_not_used(syncset, monkeypatch):
    def master_addresses():
        job = syncset.run(["printenv", "MASTER_ADDR"], nodes="all", push=True)
        return [line.text for line in job.logs(follow=True)]

    def moved(*arguments, read=Remembered.read):
        found = read(*arguments)
        found.routes.master_addresses["node0"] = "127.0.0.2"  # the agent is still reached at its other address
        return found

    working = master_addresses()
    monkeypatch.setattr(Remembered, "read", moved)
    assert master_addresses() == working == ["127.0.0.1"] * 2


def test_abandoning_a_job_ends_the_supervisor_that_an_earlier_agent_prepared(tmp_path):
    node_paths, asked = paths_of("node0", tmp_path), []
    with listen_privately(node_paths.socket("job")) as supervisor:
        handlers = {"abandon": lambda: asked.append("abandon")}
        in_background(lambda: serve_in_order(Channel(supervisor.accept()[0]), handlers))
        PendingJobs(node_paths).abandon("job", "work")
    os.unlink(node_paths.socket("job"))
    assert asked == ["abandon"]


def test_a_spare_that_refuses_a_job_tells_the_others_and_leaves_their_copy_on_a_shared_disk(tmp_path):
    def login(base_env):
        raise AgentError("its login shell hangs")

    node_paths = paths_of("spare", tmp_path)
    put(tmp_path, {"work/.spin/jobs/job/train.py": b"1"})
    jobs = PendingJobs(node_paths)
    submit = StartService(node_paths, SimpleNamespace(login=login), jobs, None).handlers()["submit"]
    with pytest.raises(AgentError, match="hangs"):
        submit(submission={"spec": {"id": "job", "workdir": "work"}, "params": {"base_env": None}})
    assert jobs.for_peers()["notice"](job="job", key="accepted")["verdict"]["decider"] == "spare"
    assert (tmp_path / "work/.spin/jobs/job/train.py").exists()


def test_a_refusal_that_is_kept_for_a_repeated_request_holds_no_secret(tmp_path, submission):
    class Secrets(dict):
        """Unlike a dict, it can be watched."""

    jobs, watched = PendingJobs(paths_of("node0", tmp_path)), weakref.WeakValueDictionary()
    submission["assumed"] = {"contact": "another", "setup": None}
    for attempt in range(2):
        watched[attempt] = secrets = Secrets(TOKEN="hunter2")
        with pytest.raises(AgentError, match="addresses have changed"):
            jobs.submit({**submission, "params": {**submission["params"], "secrets": secrets}}, None, b"")
        del secrets
    gc.collect()
    assert not watched
