import time

import pytest

from spin_agent import gpus

ECC, THROTTLE = "ecc.errors.uncorrected.volatile.total", "clocks_throttle_reasons.active"


@pytest.fixture
def node(local_world, stand_ins):
    def make(**description):
        made = stand_ins(local_world)
        made.add_gpus(all=description)
        return made.env

    return make


@pytest.mark.parametrize("text", ["[N/A]", "N/A", "[Not Supported]", "[Insufficient Permissions]", "[Unknown Error]"])
def test_a_text_cell_is_an_unknown_value_and_no_fault(node, text):
    cells = dict.fromkeys(["utilization.gpu", "memory.used", "temperature.gpu", "power.draw", ECC, THROTTLE], text)
    env = node(gpus=[cells], apps=[{"gpu_uuid": "GPU-0", "pid": text, "used_gpu_memory": text}])
    [gpu], problem = gpus.query(env)
    assert (gpu["utilization"], gpu["memory_used"], gpu["memory_total"], problem) == (None, None, 81559, None)
    assert gpus.health(env) == [
        {"index": 0, "driver": "550.54.15", "temperature": None, "power": None, "fault": None, "throttled_by": []}
    ]
    assert gpus.compute_apps(env) == [{"gpu_uuid": "GPU-0", "pid": None, "memory": None}]


def test_a_garbled_row_is_no_gpu_and_a_negative_amount_is_unknown():
    [gpu] = gpus.parse("-1, GPU-a, T4, 0, 1, 2\n1_0, GPU-b, T4, 0, 1, 2\n3, GPU-c, T4, -5, 1, 2\n")
    assert (gpu["index"], gpu["utilization"]) == (3, None)


def test_faults_and_harmful_throttling_are_told_from_idling_and_power_caps(node):
    cells = [{}, {THROTTLE: "0x04"}, {THROTTLE: "0x68"}, {ECC: "3"}, {"temperature.gpu": "[GPU requires reset]"}]
    assert [(gpu["fault"], gpu["throttled_by"]) for gpu in gpus.health(node(gpus=cells))] == [
        (None, []),
        (None, []),
        (None, ["hardware slowdown", "heat"]),
        ("3 uncorrected memory errors", []),
        ("GPU requires reset", []),
    ]


def test_a_health_field_that_the_driver_lacks_hides_no_gpu(node):
    env = node(gpus=[{THROTTLE: None}])
    assert (len(gpus.query(env)[0]), gpus.health(env)) == (1, [])


@pytest.mark.parametrize(("code", "problem"), [(9, "driver is not loaded"), (15, "off the bus"), (255, "255")])
def test_a_failure_is_named_and_is_not_taken_for_idle_gpus(node, code, problem):
    env = node(exit=code)
    assert problem in gpus.query(env)[1]
    assert gpus.compute_apps(env) is None


def test_a_hang_is_cut_short_and_leaves_no_process(node, local_world, monkeypatch):
    monkeypatch.setattr(gpus, "_TIMEOUT", 0.5)
    started = time.monotonic()
    found, problem = gpus.query(local_world.env | node(hang=True))
    assert (found, "did not answer" in problem, time.monotonic() - started < 60) == ([], True, True)
    assert not [process for process in local_world.cluster.processes() if "nvidia_smi" in " ".join(process.cmdline)]


def test_without_nvidia_smi_there_are_no_gpus_and_no_problem(tmp_path):
    env = {"PATH": str(tmp_path)}
    assert (gpus.query(env), gpus.health(env), gpus.compute_apps(env)) == (([], None), [], [])
