"""`--checkpoints` on SSH hosts whose disks and links are small, shared or lost."""

import json
import os
import shutil
import signal

import pytest

from tests.agent.jobs.checkpoints.saving import (
    await_safe,
    command,
    files,
    finish,
    go_on,
    saves,
    starts,
    steps_in,
    with_saver,
)
from tests.cluster import CONTROLLER, wait_until

pytestmark = pytest.mark.slow
MB = 1_000_000


def sized(length, *options):
    return ["--env", f"LENGTH={length}", *options]


def slow_down(world, node, kilobits):
    world.cluster.run_on(node, f"tc qdisc replace dev eth0 root tbf rate {kilobits}kbit burst 32k latency 50ms")


def sent_by(world, node):
    return json.loads(world.cluster.run_on(node, "ip -s -j link show eth0"))[0]["stats64"]["tx"]["bytes"]


def await_problem(world, job, text):
    wait_until(lambda: text in (saves(world, job).get("problem") or ""), f"the job to say {text!r}")


def test_a_spare_that_becomes_rank_0_gets_the_save_though_its_first_restore_is_cut_short(own_world):
    world = with_saver(own_world(3))
    world.configure(nodes=["node0", "node1"], spares=["node2"])
    options = sized(8 * MB, "--restarts", "3", "--grace", "1")
    job = world.detach(*command("overwritten", 4, "0:2:0:pause", "0:3:0:hang", options=options))
    await_safe(world, job, 2)
    go_on(world, job, 2)
    world.await_log(job, "half written")
    world.spin("disconnect")
    world.cluster.cut(CONTROLLER)
    slow_down(world, "node1", 8000)
    world.cluster.crash("node0")
    shutil.rmtree(world.home("node0"))

    wait_until(lambda: list(world.home("node2").glob("spin/**/data/stage/*")), "the spare to fetch", 120)
    for supervisor in world.supervisors("node2"):
        os.kill(supervisor.pid, signal.SIGKILL)
    slow_down(world, "node1", 1_000_000)
    world.cluster.heal(CONTROLLER)
    world.configure(nodes=["node1"], spares=["node2"])  # so that no command waits for node0
    log = finish(world, job)
    assert (starts(log, 1), starts(log, 2)) == ([], [2, 2])
    assert steps_in(files(world, "node2", job)) == {"shard0.pt": 4, "shard1.pt": 4}


def test_a_full_disk_does_not_stop_training_and_saves_are_safe_again_once_it_has_room(own_world):
    world = with_saver(own_world(2))
    world.cluster.run_on("node1", "mkdir /srv/spin; mount -t tmpfs -o size=4m tmpfs /srv/spin")
    job = world.detach(*command("single", 4, "0:3:0:pause", options=sized(6 * MB)))
    world.await_log(job, "paused after step 3")
    await_problem(world, job, "node1: its disk has")
    assert "saves are not safe: node1" in world.spin("jobs", job).stdout

    world.cluster.run_on("node1", "mount -o remount,size=64m /srv/spin")
    await_safe(world, job, 3)
    (world.workspace("node0") / "go-3").touch()
    assert "saves are safe again" in finish(world, job)


def test_a_slow_link_does_not_hold_up_training_and_the_job_says_that_it_lags(own_world):
    world = with_saver(own_world(2))
    job = world.detach(*command("single", 9, "0:1:0:pause", "0:2:0:pause", "0:8:0:pause", options=sized(8 * MB)))
    await_safe(world, job, 1)
    slow_down(world, "node0", 2000)
    before = sent_by(world, "node0")
    go_on(world, job, 1)
    wait_until(lambda: sent_by(world, "node0") > before + 200_000, "the second save to be on its way")
    go_on(world, job, 2)
    await_problem(world, job, "the network is still carrying an earlier one")
    world.await_log(job, "paused after step 8")

    slow_down(world, "node0", 1_000_000)
    await_safe(world, job, 8)
    go_on(world, job, 8)
    finish(world, job)


def test_nodes_pass_a_restored_save_on_to_each_other(own_world):
    world = with_saver(own_world(8))
    world.spin("run", *command("single", 1, options=sized(10 * MB), nodes=["--nodes", "node0"]))
    before = sent_by(world, "node0")
    assert starts(world.spin("run", *command("single", 1, options=sized(10 * MB))).stdout, 0) == [1] * 8
    assert sent_by(world, "node0") - before < 60 * MB  # not one copy for each of the seven


def test_only_changed_chunks_travel(own_world):
    world = own_world(2)
    script = """[ $SPIN_NODE_RANK = 1 ] && exec sleep 600
    mkdir ckpt; head -c 20000000 /dev/urandom > ckpt/1.pt; until [ -e go ]; do sleep 0.1; done
    (cat ckpt/1.pt; echo more) > ckpt/2.pt; sleep 600"""
    job = world.detach("--all", "--push", "--checkpoints", "ckpt", "--", "sh", "-c", script)
    wait_until(lambda: saves(world, job).get("files") == 1, "the first save")
    before = sent_by(world, "node0")
    (world.workspace("node0") / "go").touch()
    wait_until(lambda: saves(world, job)["files"] == 2, "the second save")
    assert before > 20 * MB and sent_by(world, "node0") - before < 2 * MB
    world.spin("stop", job)


def test_nothing_is_copied_on_a_shared_home(own_world):
    world = with_saver(own_world(2, shared_home=True))
    job = world.detach(*command("folders", 4, "0:2:0:crash", options=sized(8 * MB, "--restarts", "1")))
    assert starts(finish(world, job), 1) == [2, 2]
    assert world.json("jobs", job)["saves"]["shared"]
    assert max(sent_by(world, node) for node in world.nodes) < 2 * MB


def test_saves_on_another_disk_need_no_room_on_the_workspaces(own_world):
    world = with_saver(own_world(2))
    world.configure({"shared": ["ckpt"]})
    for node in world.nodes:
        world.cluster.run_on(node, "mkdir /srv/spin /srv/big /srv/big/saves; mount -t tmpfs -o size=4m tmpfs /srv/spin")
    world.spin("push")
    world.spin("exec", "--", "ln", "-s", "/srv/big/saves", "ckpt")
    job = world.detach(*command("single", 3, "0:2:0:pause", "0:3:0:tear", options=sized(12 * MB, "--restarts", "1")))
    wait_until(lambda: saves(world, job).get("copies") == 2, "a safe save")
    world.spin("exec", "--nodes", "0", "--", "touch", f".spin/jobs/{job}/go-2")
    log = finish(world, job)
    assert "not safe" not in log and starts(log, 1) in ([1, 1], [2, 2])
    assert (world.home("node1") / "big/saves/model.pt").read_bytes()[:4] == b"   3"
    assert list(world.home("node0").glob("big/.spin-*/aside/*/ckpt/model.pt"))
