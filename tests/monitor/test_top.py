import contextlib
import dataclasses
import datetime
import os
import pty
import select
import sys
import termios
import time

import pytest
from rich.cells import cell_len

from spin.cli.dashboard import frame, sparkline
from spin.jobs.info import JobInfo, JobNode
from spin.monitor.metrics import JobMetrics, Point
from spin.monitor.overview import GpuLoad, NodeLoad, Overview
from tests.cluster import wait_until

TRAINING = "echo step=1 loss=9.5; while [ ! -e go ]; do sleep 0.1; done; echo step=2 loss=4.25; sleep 600"


def test_a_pipe_gets_one_frame_of_nodes_jobs_and_numbers(world):
    job = world.detach("--all", "--name", "baseline", "--", "sh", "-c", TRAINING)
    world.await_log(job, "loss=9.5", count=2)
    text, result = world.spin("top").stdout, world.json("top")
    world.spin("stop")
    assert "\x1b" not in text and "2/2 nodes up" in text and f"baseline ({job})  running" in text
    assert ["loss", "9.5"] in [line.split()[:2] for line in text.splitlines()]
    assert [(node["state"], node["jobs"]) for node in result["nodes"]] == [("up", [job])] * 2
    assert all(0 <= node["cpu"] <= 100 and 0 < node["memory_used"] < node["memory_total"] for node in result["nodes"])


def test_gpus_and_their_troubles_are_shown(local_world, stand_ins):
    made = stand_ins(local_world)
    busy = {"utilization.gpu": "100", "memory.used": "40960", "temperature.gpu": "88"}
    gpus = [busy, {"utilization.gpu": "[N/A]"}, {**busy, "clocks_throttle_reasons.active": "0x20"}]
    made.add_gpus(node0={"gpus": gpus}, node1={"exit": 15})
    text = local_world.spin("top", env=made.env).stdout
    assert all(part in text for part in ("100% █?!", "80/239", "88°C", "node0: GPU 2: slowed by heat", "no jobs"))
    assert "node1: nvidia-smi exited with 15 (a GPU has fallen off the bus)" in text


def test_a_queued_job_is_listed_but_on_no_nodes_row(local_world, stand_ins):
    made = stand_ins(local_world)
    made.add_gpus(all={"gpus": [{}, {}]})
    local_world.env.update(made.env)
    jobs = [local_world.detach("--push", "--gpus", "1", "--queue", "--", "sleep", "600") for _ in range(2)]
    try:
        wait_until(lambda: local_world.json("top")["nodes"][0]["jobs"] == jobs[:1], "the first to run alone", 60)
        assert f"1 queued: {jobs[1]}" in local_world.spin("top").stdout
    finally:
        for job in reversed(jobs):
            local_world.spin("stop", job)


def test_a_named_job_is_shown_with_its_cause_when_it_is_over(local_world):
    job = local_world.detach("--", "sh", "-c", "echo step=7 loss=nan; exit 3")
    local_world.spin("wait", code=3)
    local_world.spin("run", "--", "true")
    text = local_world.spin("top", job[:6]).stdout
    assert f"{job}  failed" in text and "step 7" in text and "code 3" in text and "nan !" in text
    assert "has no job nonesuch" in local_world.spin("top", "nonesuch", code=2).stderr
    assert "too short" in local_world.spin("top", "--interval", "0", code=2).stderr


@pytest.mark.slow
def test_the_live_view_follows_the_log_and_q_restores_the_terminal(local_world):
    local_world.detach("--", "sh", "-c", TRAINING)
    ours, theirs = pty.openpty()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ours)
        stack.callback(os.close, theirs)
        stack.callback(local_world.spin, "stop")
        before, screen = termios.tcgetattr(theirs), bytearray()
        top = local_world.start("top", "--interval", "0.2", stdin=theirs, stdout=theirs, env={"TERM": "xterm"})

        def shows(text):
            while select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 1 << 16))
            return text in screen

        wait_until(lambda: shows(b"step 1"), "the first step", timeout=120)
        (local_world.workspace("node0") / "go").touch()
        wait_until(lambda: shows(b"step 2") and shows(b"4.25"), "the second step", timeout=120)
        os.write(ours, b"q")
        wait_until(lambda: shows(b"\x1b[?1049l"), "the ordinary screen")
        assert (top.wait(60), termios.tcgetattr(theirs)) == (0, before)


@pytest.mark.slow
def test_a_node_is_seen_to_go_and_come_back_while_nvidia_smi_hangs(own_world, stand_ins):
    world = own_world(2)
    made = stand_ins(world)
    made.add_gpus(node0={"hang": True})
    (world.home("node0") / ".profile").write_text(f'PATH="{made.folder}:$PATH"\n')
    world.detach("--nodes", "1", "--", "sleep", "600")
    code = """
import spin
for overview in spin.SyncSet.load("myset").top(interval=0.2, timeout=0):
    print(*(one.state for one in (*overview.nodes, *overview.jobs)), overview.nodes[0].gpu_problem, flush=True)
"""
    watcher = world.start_program([sys.executable, "-c", code])

    def await_line(text):
        deadline = time.monotonic() + 120
        while not (line := watcher.stdout.readline()).startswith(text):
            assert line, watcher.stderr.read()
            assert time.monotonic() < deadline, f"it still says {line!r}"

    await_line("up up running None")
    world.cluster.crash("node1")
    await_line("up down unknown")
    world.cluster.boot("node1")
    await_line("up up failed nvidia-smi did not answer")


def cluster_of(count, jobs=1, name="gpu{}"):
    gpus = [GpuLoad(index, "H100", 97, 70000, 81559, 66, 600, None) for index in range(8)]
    nodes = [
        NodeLoad(name.format(at), "up", None, 35, 300 << 30, 2000 << 30, gpus, None, ["job0"]) for at in range(count)
    ]
    nodes[1] = NodeLoad(nodes[1].name, "down", "the connection timed out [bold]\x1b[2J")
    known = {
        "state": "running",
        "started": datetime.datetime.now(datetime.timezone.utc),
        "command": ["torchrun", "train.py", "--a-long-flag"] * 9,
        "nodes": [JobNode(node.name, rank, "running", None) for rank, node in enumerate(nodes)],
    }
    blank = dict.fromkeys(field.name for field in dataclasses.fields(JobInfo))
    infos = [JobInfo(**{**blank, **known, "id": f"job{at}"}) for at in range(jobs)]
    points = [Point(step, step, 10 / step) for step in range(1, 500)]
    series = dict.fromkeys(["loss", "tokens_per_s", *(f"key{at}" for at in range(30))], points)
    return Overview(nodes, infos, [JobMetrics(info.id, None, "gpu0", series) for info in infos[:8]])


@pytest.mark.parametrize("count", [2, 12, 128])
@pytest.mark.parametrize("jobs", [1, 40])
@pytest.mark.parametrize("name", ["gpu{}", "ip-10-0-0-{}.eu-west-1.compute.internal"])
def test_a_frame_fits_80_by_24_and_keeps_the_dead_node_and_the_loss_in_sight(count, jobs, name):
    text = frame("myset", cluster_of(count, jobs, name), 80, 24).plain
    assert len(text.splitlines()) <= 24 and max(map(cell_len, text.splitlines())) <= 80
    assert f"{count - 1}/{count} nodes up" in text and "loss" in text and "0.02004" in text
    assert f"{name.format(1)}: the connection timed out [bold]" in text and "\x1b" not in text


def test_each_of_128_nodes_has_a_cell_on_screen_and_a_row_in_a_pipe():
    overview = cluster_of(128)
    grid = [line for line in frame("myset", overview, 80, 24).plain.splitlines() if line.startswith("gpu[")]
    assert "".join(cell for line in grid for cell in line.split()[1:5]) == "█x" + "█" * 126
    assert sum("97% ████████" in line for line in frame("myset", overview, 80, None).plain.splitlines()) == 127


@pytest.mark.parametrize(
    ("values", "expected"),
    [([8, 6, 4, 0], "█▇▅▁"), ([0, 0, 1, 1] * 2, "▁█▁█"), ([3, 3], "▄▄"), ([1, None], "▄!"), ([-1e308, 1e308], "▁█")],
)
def test_a_sparkline_spans_its_values(values, expected):
    assert sparkline([Point(None, 0, value) for value in values], 4).plain == expected
