"""Spares only ever help, on real SSH hosts."""

import time

import pytest

from spin_agent.jobs.supervise.quorum import PATIENT, READY
from tests.cluster import wait_until
from tests.jobs.lasting import QUICK, Job
from tests.jobs.support import Gate, kill, sh

pytestmark = pytest.mark.slow


def with_spares(own_world, nodes, spares):
    world = own_world(nodes + spares)
    world.nodes, spares = world.nodes[:nodes], world.nodes[nodes:]
    world.configure(nodes=world.nodes, spares=spares)
    return world


def test_the_controller_is_the_third_voice_for_one_node_and_one_spare(own_world):
    world = with_spares(own_world, 1, 1)
    job = Job(world, *QUICK, on_end=None)
    waiting = world.start("wait", job.id)
    world.cluster.cut("node0")
    wait_until(lambda: job.notes("attempt"), "the spare to take over", timeout=120)
    assert (waiting.wait(120), job.notes("attempt")) == (0, ["1 node1 0 0"])
    world.cluster.heal("node0")
    wait_until(lambda: not world.json("jobs")["unreachable"] and not world.supervisors(), "node0 to hear", timeout=120)
    assert job.info()["state"] == "succeeded"


def test_a_job_starts_on_a_spare_if_a_node_is_down_and_that_node_becomes_its_spare(own_world):
    world = with_spares(own_world, 2, 1)
    gate = Gate(world)
    world.cluster.crash("node0")
    job = Job(world, *QUICK, on_end=None, then=gate.wait)
    assert [node["name"] for node in job.info()["nodes"]] == ["node2", "node1"]
    world.cluster.boot("node0")
    wait_until(lambda: job.info() and world.supervisors("node0"), "node0 to be given the job", timeout=120)
    wait_until(lambda: list(world.workspace("node0").glob(".spin/jobs/*/job.sh")), "its code", timeout=120)
    world.cluster.crash("node1")
    wait_until(lambda: len(job.notes("attempt")) == 2, "the takeover", timeout=120)
    gate.open()
    assert job.notes("attempt") == ["1 node0 1 0", "1 node2 0 0"]


def test_absent_spares_neither_hold_up_a_start_nor_a_restart(own_world):
    world = with_spares(own_world, 1, 2)
    world.cluster.cut("node1")
    world.cluster.crash("node2")
    result = world.spin("run", "--push", *QUICK, *sh("exit $((2 - SPIN_ATTEMPT))"))
    assert all(f"the spare {spare} is left out for now" in result.stderr for spare in ("node1", "node2"))
    assert "backing off before the next attempt" in result.stderr


@pytest.mark.parametrize("victim", ["node0", "node1"])
def test_by_default_a_takeover_is_due_within_35_seconds(own_world, victim):
    world = with_spares(own_world, 2, 1)
    job = Job(world, "--restarts", "1", "--grace", "2", lost_after=None, on_end=None)
    world.cluster.cut(victim)
    cut = time.time()
    wait_until(lambda: (job.record("node2")["waiting_for"] or {}).get("what") == "takeover", "its start", timeout=120)
    assert job.record("node2")["waiting_for"]["until"] - cut < 35
    wait_until(lambda: len(job.notes("attempt")) == 2, "the takeover", timeout=120)
    assert f"1 node2 {victim[-1]} 0" in job.notes("attempt") and not world.job_processes(victim)
    world.cluster.heal(victim)
    world.spin("wait", job.id)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_outlives_its_spares_and_restarts_without_them(own_world, ranks):
    world = with_spares(own_world, ranks, 2)
    job = Job(world, *QUICK, lost_after="2s")
    before = world.job_processes()
    for spare in world.cluster.names[ranks:]:
        world.cluster.cut(spare)
    time.sleep(16)  # longer than any limit
    assert world.job_processes() == before
    kill(world.job_processes("node0"))
    wait_until(lambda: job.notes("on_end"), "the job to end", timeout=120)
    for spare in world.cluster.names[ranks:]:
        world.cluster.heal(spare)
    job.await_end_unattended()
    assert (len(job.notes("attempt")), job.notes("on_end")) == (ranks, ["succeeded 0"])


def test_a_spare_that_returns_counts_again_and_a_replaced_node_becomes_one(own_world):
    def await_ranks(attempt, *ranks):
        expected = {f"{attempt} {node} {rank} 0" for rank, node in enumerate(ranks)}
        wait_until(lambda: expected <= set(job.notes("attempt")), f"attempt {attempt} on {ranks}", timeout=120)

    def await_spare(wanted):
        def readiness():
            memory = job.record("node0")["memory"]
            return memory and memory["roll"]["readiness"]

        wait_until(lambda: readiness() == wanted, "the ranks to count the spares", timeout=120)

    world = with_spares(own_world, 2, 1)
    gate = Gate(world)
    job = Job(world, *QUICK, then=gate.wait, on_end=None)
    world.cluster.cut("node2")
    await_spare(PATIENT)
    world.cluster.heal("node2")
    await_spare(READY)
    world.cluster.cut("node1")
    await_ranks(1, "node0", "node2")
    await_spare(PATIENT)
    world.cluster.heal("node1")
    await_spare(READY)
    world.cluster.cut("node2")
    await_ranks(2, "node0", "node1")
    world.cluster.heal("node2")
    gate.open()
    assert world.json("wait", job.id)["attempt"] == 2
