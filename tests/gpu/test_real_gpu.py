"""What the other tests check against stand-ins, with the real nvidia-smi, CUDA and NCCL."""

import sys

import pytest

from tests.cluster import wait_until
from tests.gpu.card import ask, holders
from tests.jobs.support import await_text, blamed, lines_of, sh, states

pytestmark = pytest.mark.gpu

HOLD = "import time, torch; held = torch.ones(2**30, device='cuda'); print('up', flush=True); time.sleep(600)"
HELD_MIB = 4096


def findings(checkup):
    return {one["check"]: (one["level"], one["detail"]) for one in checkup["findings"]}


def test_status_and_doctor_describe_the_card_and_time_nccl(world):
    [name], [memory], [driver] = (ask(f"--query-gpu={field}") for field in ("name", "memory.total", "driver_version"))
    card = world.json("status")["nodes"][0]["gpus"][0]
    assert (card["name"], card["memory_total"]) == (name, float(memory))

    checkup = world.json("doctor")
    found = findings(checkup)
    assert (found["driver"], found["gpu users"]) == (("ok", driver), ("ok", "none"))
    assert found["gpus"][0] == found["cuda"][0] == "ok"
    assert (checkup["all_reduce"]["backend"], checkup["all_reduce"]["ranks"]) == ("nccl", 2)


def test_a_claimed_gpu_is_seen_refused_and_handed_on_once_no_process_holds_it(world):
    stubborn = f"trap '' TERM; setsid python -c \"{HOLD}\" & wait"
    holder = world.detach("--gpus", "1", "--grace", "1", *sh(stubborn))
    world.await_log(holder, "up")

    card = world.json("top")["nodes"][0]["gpus"][0]
    assert card["memory_used"] > HELD_MIB and card["temperature"] > 0 and card["trouble"] is None
    assert findings(world.json("doctor", "--nodes", "0"))["gpu users"] == ("warning", f"job {holder}")
    assert f"held by job {holder}" in world.spin("run", "--gpus", "1", "--", "true", code=125).stderr

    list_holders = ["nvidia-smi", "--id=0", "--query-compute-apps=pid", "--format=csv"]
    queued = world.detach("--gpus", "1", "--queue", "--", *list_holders)
    world.spin("stop", holder)
    assert holders() == []
    assert lines_of("node0", world.spin("logs", queued, "--follow").stdout) == ["pid"]


def test_a_gpu_that_a_stranger_holds_is_waited_for(world):
    stranger = world.start_program([sys.executable, "-c", HOLD], env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    await_text(stranger, "up")
    assert f"held by process {holders()[0]}" in world.spin("run", "--gpus", "1", "--", "true", code=125).stderr

    queued = world.detach("--gpus", "1", "--queue", "--", "true")
    assert world.json("jobs", queued)["state"] == "queued"
    stranger.kill()
    world.spin("wait", queued)


def test_torchrun_spans_the_nodes(world):
    output = world.spin("run", "--all", "--gpus", "1", "--", "torchrun", "worker.py", "finish").stdout
    assert [lines_of(node, output) for node in world.nodes] == [["up 3"], ["up 3"]]


@pytest.mark.parametrize(
    ("behaviour", "kind", "message"),
    [
        ("out-of-memory", "oom", "CUDA out of memory"),
        ("bad-index", "exit", "device-side assert triggered"),
        ("die", "signal", "killed by SIGKILL"),
    ],
)
def test_the_rank_that_failed_is_named_and_its_peer_leaves_the_collective(world, behaviour, kind, message):
    info = world.json("wait", world.detach("--all", "--", "torchrun", "worker.py", behaviour), code=1)
    assert (blamed(info), info["cause"]["worker"]) == (("node1", kind), 1), world.spin("logs").stdout
    assert message in info["cause"]["message"]
    assert states(info)["node0"] == "stopped" and holders() == []


def test_a_stall_points_at_the_rank_that_the_others_wait_for(world):
    world.configure(nodes=world.cluster.names)
    # The imports print as they go, so that a slow start is no stall.
    command = ["-e", "PYTHONPROFILEIMPORTTIME=1", "--", "torchrun", "worker.py", "hang"]
    info = world.json("wait", world.detach("--all", "--stall-timeout", "8", *command), code=124)
    assert blamed(info) == ("node2", "stall"), info["cause"]
    assert info["cause"]["lines"][1].endswith("in dawdle")
    assert holders() == []


def test_ranks_reads_nccls_recorder(world):
    job = world.detach("--all", "--grace", "1", "--", "torchrun", "worker.py", "hang")
    try:
        finding = wait_until(lambda: world.json("ranks", job)["finding"], "a finding", 90)
        found = world.json("ranks", job)
    finally:
        world.spin("stop", job)
    assert (finding["kind"], finding["ranks"], found["notes"]) == ("hang", [1], []), found
    assert "has not entered all_reduce #2" in finding["message"] and finding["message"].endswith("dawdle")
    assert [(rank["gpu"], rank["is_waiting"]) for rank in found["ranks"]] == [(0, True), (0, False)]
