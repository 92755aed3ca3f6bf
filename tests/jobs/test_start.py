"""Every job starts the same way: one request to each node, on all of them or on none."""

import collections
import json
import random
import types

import pytest

from spin import StartError, SyncSet
from spin.errors import Refused
from spin.jobs import first_output
from spin.transport.link import Link
from spin_agent.jobs.submit.barrier import Barrier, Board, CalledOff, unstarted
from spin_agent.jobs.submit.gpu_queue import GpuQueue
from tests.cluster import wait_until
from tests.jobs.support import Gate, agents, kill, lines_of, sh


@pytest.fixture
def requests(monkeypatch):
    """The names of the requests that each node is sent."""
    sent, send = collections.defaultdict(list), Link.send

    def recording(link, request):
        if request.name != "gpu_shares":  # the `local` set's own
            sent[link.node].append(request.name)
        return send(link, request)

    monkeypatch.setattr(Link, "send", recording)
    return sent


def output_of(job):
    return sorted(line.text for line in job.logs(follow=True))


def test_a_warm_run_with_a_small_push_is_one_round_trip_to_each_node(local_world, syncset, requests):
    local_world.write({"code": "1\n"})
    assert output_of(syncset.run(["cat", "code"], nodes="all", push=True)) == ["1", "1"]
    for push, isolate, expected in ((False, False, "1"), (True, False, "2"), (True, True, "3")):
        local_world.write({"code": f"{expected}\n"})
        requests.clear()
        with SyncSet.load("myset", local_world.project) as fresh:
            job = fresh.run(["cat", "code"], nodes="all", push=push, isolate=isolate)
            assert requests == {node: ["read_log", "submit"] for node in ("node0", "node1")}
            assert output_of(job) == [expected, expected]


def test_the_output_that_is_asked_for_with_a_job_is_not_asked_for_again(syncset, requests, monkeypatch):
    monkeypatch.setattr(first_output, "SHORT_JOB", 60.0)  # so that it is short on a busy machine too
    syncset.run(["true"], nodes="all", push=True).wait()
    requests.clear()
    assert output_of(syncset.run(["echo", "hi"], nodes="all")) == ["hi", "hi"]
    assert requests == {node: ["read_log", "submit"] for node in ("node0", "node1")}


def test_a_start_that_outlasts_the_first_request_for_its_output_loses_none(local_world):
    local_world.configure(activate="[ ! -e slow ] || sleep 2.5")
    local_world.spin("run", "--push", "--", "touch", "slow")
    assert lines_of("node0", local_world.spin("run", "--", "echo", "hi").stdout) == ["hi"]


@pytest.mark.slow
def test_a_node_that_was_cut_off_since_the_last_run_is_the_only_one_named(own_world):
    world = own_world(2)
    world.spin("run", "--all", "--push", "--", "true")
    world.cluster.cut("node1")
    errors = [
        line for line in world.spin("run", "--all", "--", "true", code=125).stderr.splitlines() if "error" in line
    ]
    assert [line.split(": ")[1] for line in errors] == ["node1"]
    world.cluster.heal("node1")


def test_a_job_runs_once_when_what_was_remembered_is_outdated(own_world):
    world = own_world(2)
    world.write({"code": "1\n"})
    command = ["--all", *sh("cat code; echo >> ~/runs")]

    def check(expected, *flags):
        result = world.spin("run", *flags, *command)
        assert [lines_of(node, result.stdout) for node in world.nodes] == [[expected], [expected]]
        for node in world.nodes:
            assert (world.home(node) / "runs").read_text() == "\n"
            (world.home(node) / "runs").unlink()
        return result.stderr

    check("1", "--push")
    for node in world.nodes:  # each new agent listens on another port
        kill(agents(world, node))
        assert "warning" not in check("1")

    world.write({"code": "2\n"})
    world.spin("push", env={"XDG_CACHE_HOME": str(world.project.with_suffix(".elsewhere"))})
    assert "warning" not in check("2")

    world.configure(setup={"run": "echo set up"})
    world.write({"code": "3\n"})
    assert "set up" in check("3", "--push")
    assert [job["state"] for job in world.json("jobs")["jobs"]] == ["succeeded"] * 5


def test_a_small_push_that_one_node_cannot_take_reaches_none(local_world):
    local_world.write({"code": "1"})
    local_world.spin("run", "--all", "--push", "--", "true")
    (local_world.workspace("node1") / "code").write_text("theirs")
    local_world.write({"code": "2"})
    assert (
        "changed both here and on the node" in local_world.spin("run", "--all", "--push", "--", "true", code=125).stderr
    )
    assert (local_world.workspace("node0") / "code").read_text() == "1"


def test_a_small_push_is_applied_once_on_a_shared_disk(own_world):
    world = own_world(3, shared_home=True)
    for version in "123":
        world.write({"code": f"{version}\n"})
        result = world.spin("run", "--all", "--push", "--isolate", "--", "cat", "code")
        assert [lines_of(node, result.stdout) for node in world.nodes] == [[version]] * 3


@pytest.mark.parametrize("failing", ["node0", "node1"])
def test_only_the_node_that_failed_is_named_and_nothing_is_left(local_world, syncset, failing):
    syncset.run(["true"], nodes="all", push=True).wait()
    (local_world.workspace("node1" if failing == "node0" else "node0") / "tool").symlink_to("/bin/true")
    with pytest.raises(StartError) as caught:
        syncset.run(["./tool"], nodes="all")
    assert caught.value.nodes == (failing,) and caught.value.exit_code == 127
    assert len(syncset.jobs().jobs) == 1


def test_a_submitted_job_starts_without_its_controller(local_world):
    gate = Gate(local_world)
    local_world.configure(activate=f"touch activating; {gate.wait}")
    controller = local_world.start("run", "--all", "--push", "--", "echo", "ran")
    for node in local_world.nodes:
        wait_until((local_world.workspace(node) / "activating").exists, "activate to begin")
    controller.kill()
    gate.open()
    wait_until(lambda: local_world.json("jobs")["jobs"], "the job to start")
    assert local_world.spin("logs", "--follow").stdout.count("ran") == 2


def test_ctrl_c_during_the_start_leaves_nothing(local_world):
    gate = Gate(local_world)
    local_world.configure(activate=f"touch {gate.path}.$SPIN_NODE_RANK; {gate.wait}")
    controller = local_world.start("run", "--all", "--push", "--isolate", "--", "touch", f"{gate.path}.ran")
    wait_until(lambda: len(list(gate.path.parent.glob(f"{gate.path.name}.*"))) == 2, "activate to begin")
    controller.send_signal(2)
    assert controller.wait() == 130
    gate.open()
    for node in local_world.nodes:
        copies = local_world.workspace(node) / ".spin/jobs"
        wait_until(lambda copies=copies: not list(copies.iterdir()), "the copy to be removed")
    assert local_world.json("jobs")["jobs"] == [] and not list(gate.path.parent.glob(f"{gate.path.name}.ran"))


@pytest.mark.parametrize("seed", range(50))
def test_a_job_whose_place_is_settled_is_never_overtaken(seed):
    """Joining and settling happen in any order on any node. Overtaking could leave two jobs waiting for each other."""
    chance, queues = random.Random(seed), [GpuQueue() for _ in range(3)]
    for queue in queues:
        queue._serving = True  # no GPU is handed out here
    ahead_when_settled = {}

    def steps(job):
        entries = {queue: types.SimpleNamespace(place=(0, job), is_settled=False) for queue in chance.sample(queues, 2)}
        proposals = []
        for queue, entry in entries.items():
            yield proposals.append(queue.join(entry))
        for queue, entry in entries.items():
            queue.settle(entry, max(proposals))
            ahead_when_settled[queue, job] = (entry, {other.place[1] for other in queue._ahead_of(entry)})
            yield

    turns = [job for job in map(steps, "abcdef") for _ in range(4)]
    chance.shuffle(turns)
    for job in turns:
        next(job)
    for (queue, _), (entry, ahead) in ahead_when_settled.items():
        assert {other.place[1] for other in queue._ahead_of(entry)} <= ahead
    assert len({entry.place for queue in queues for entry in queue._entries}) == 6  # one place each, on all its nodes


def test_a_member_that_gave_up_after_its_report_keeps_the_job_from_starting():
    spec = {"id": "job", "members": ["a", "b"], "size": 2, "lost_after": 12, "linked": False}
    board = Board()
    board.relay("b", {"prepared": None, "verdict": json.loads(json.dumps(unstarted(spec, "b", 125, None)))})
    with pytest.raises(CalledOff):
        Barrier(board, spec, "a", None, {}).read_all("prepared", ["b"])


def test_a_job_that_started_somewhere_is_not_submitted_again(syncset, monkeypatch):
    syncset.run(["true"], nodes="all", push=True).wait()
    call = Link.call

    def restarted_meanwhile(link, request):
        reply = call(link, request)
        if request.name == "submit" and link.node == "node1":
            raise Refused("its addresses have changed", "", "outdated", nodes=["node1"])
        return reply

    monkeypatch.setattr(Link, "call", restarted_meanwhile)
    with pytest.raises(StartError):
        syncset.run(["true"], nodes="all")
    assert len(syncset.jobs().jobs) == 2
