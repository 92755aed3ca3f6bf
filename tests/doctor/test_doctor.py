import getpass
import os
import signal
import venv

import pytest

from spin.doctor import all_reduce, hardware, reach
from spin.doctor.findings import CHECKS, AllReduce
from spin_agent.doctor import host
from tests.cluster import wait_until

GPU_NODE = {"torch": "2.9.0+cu128", "cuda": "12.8", "devices": 2, "gpus": [{}, {}]}


def rows(result, check):
    return [(one["level"], one["nodes"], one["detail"]) for one in result["findings"] if one["check"] == check]


def examine(world, *arguments, code):
    result = world.json("doctor", *arguments, code=code)
    assert result["ok"] == (code == 0)
    assert all(one["remedy"] for one in result["findings"] if one["level"] in ("warning", "failure"))
    return result


def test_stock_hosts_pass_a_real_all_reduce_before_any_push_and_nothing_is_left(ssh_world):
    result = examine(ssh_world, code=0)
    assert {one["check"] for one in result["findings"]} == set(CHECKS) - {"driver", "gpu users"}
    assert rows(result, "network") == [("ok", ["node0", "node1"], "reaches every other node")]
    measured = result["all_reduce"]
    assert (measured["backend"], measured["ranks"]) == ("gloo", 2)
    assert measured["bus_bandwidth"] == pytest.approx(measured["size"] / measured["seconds"])
    assert "one all-reduce of a 124M model's gradients takes" in rows(result, "all-reduce")[0][2]
    assert not ssh_world.job_processes()
    assert ssh_world.json("jobs")["jobs"] == []
    assert [list(ssh_world.workspace(node).iterdir()) for node in ssh_world.nodes] == [[], []]


@pytest.mark.parametrize(
    ("backend", "ranks", "bus_bandwidth", "takes", "level", "advises"),
    [
        ("gloo", 2, 12.5e6, "39.8s", "ok", True),
        ("nccl", 16, 12.5e6, "1m15s", "warning", True),  # a ring sends 2(n - 1) / n times the bytes
        ("nccl", 2, 25e9, "20 ms", "ok", False),
    ],
)
def test_the_bandwidth_becomes_the_time_for_a_real_model(backend, ranks, bus_bandwidth, takes, level, advises):
    seconds = 2**24 / bus_bandwidth * 2 * (ranks - 1) / ranks
    finding = all_reduce.describe(AllReduce(backend, ranks, 2**24, seconds, bus_bandwidth), gpus_busy=False)
    assert finding.detail.endswith(f"takes {takes}") and finding.level == level
    assert ("--sync_every" in (finding.remedy or "")) == advises


def test_the_table_folds_equal_nodes_and_gives_a_remedy(world, stand_ins):
    stand_ins(world).describe(node1={"on_import": "raise OSError('[red]libcudnn.so.9\\x1b[2J: no such file')"})
    done = world.spin("doctor", code=1)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "login ok node[0-1] the agent answers" in lines
    failure = lines.index(r"torch FAIL node1 it does not load: OSError: [red]libcudnn.so.9\x1b[2J: no such file")
    assert lines[failure + 1].startswith("> Reinstall it for /")
    assert "a job would not run on myset: see torch" in done.stderr


def test_a_python_without_torch_is_named(local_world, tmp_path):
    venv.create(tmp_path, symlinks=True)
    local_world.configure(activate=f". {tmp_path}/bin/activate")
    result = examine(local_world, code=1)
    assert rows(result, "torch") == [("failure", ["node0", "node1"], f"not installed for {tmp_path}/bin/python")]
    assert [rows(result, check)[0][0] for check in ("python", "clock", "all-reduce")] == ["ok", "ok", "skipped"]


def test_a_failing_activate_does_not_hide_the_other_checks(local_world):
    local_world.configure(activate=". .venv/bin/activate")
    result = examine(local_world, code=1)
    [(level, _, detail)] = rows(result, "python")
    assert level == "failure" and ".venv/bin/activate" in detail
    assert rows(result, "network")[0][0] == "ok"


def test_the_node_whose_versions_differ_is_named(local_world, stand_ins):
    local_world.configure(nodes="node[0-2]")
    odd = {**GPU_NODE, "torch": "2.8.1+cu126", "cuda": "12.6", "devices": 1, "gpus": [{"driver_version": "535.1"}]}
    stand_ins(local_world).add_gpus(node0=odd, node1=GPU_NODE, node2=GPU_NODE)
    result = examine(local_world, code=1)
    assert ("failure", ["node0"], "2.8, but 2.9 on node[1-2]") in rows(result, "torch")
    assert ("warning", ["node0"], "12.6, but 12.8 on node[1-2]") in rows(result, "cuda")
    assert ("warning", ["node0"], "1 GPU, but 2 GPUs on node[1-2]") in rows(result, "cuda")
    assert ("warning", ["node0"], "535.1, but 550.54.15 on node[1-2]") in rows(result, "driver")
    assert ("ok", ["node1", "node2"], "2 x NVIDIA H100 80GB HBM3, healthy") in rows(result, "gpus")


def test_broken_gpus_and_a_torch_that_cannot_use_them_fail(local_world, stand_ins):
    local_world.configure(nodes="node[0-3]")
    made = stand_ins(local_world)
    local_world.configure(env={"PYTHONPATH": str(made.folder), "CUDA_VISIBLE_DEVICES": "0,1"})
    sick = [{"clocks_throttle_reasons.active": "0x40"}, {"power.draw": "[GPU requires reset]"}]
    no_driver = {"exit": 9, "says": "It has failed."}
    too_old = {"cuda": "12.8", "gpus": [{}], "cuda_warning": "The NVIDIA driver on your system is too old"}
    made.add_gpus(node0={**GPU_NODE, "gpus": sick}, node1=no_driver, node2={"gpus": [{}]}, node3=too_old)
    result = examine(local_world, code=1)
    assert rows(result, "gpus")[:3] == [
        ("warning", ["node0"], "GPU 0 is slowed by heat"),
        ("failure", ["node0"], "GPU 1: GPU requires reset"),
        ("failure", ["node1"], 'nvidia-smi exited with 9 (the NVIDIA driver is not loaded): "It has failed."'),
    ]
    assert [row[1:] for row in rows(result, "cuda") if row[0] == "failure"] == [
        (["node2"], "this torch was built without CUDA"),
        (["node3"], "torch for CUDA 12.8 can use no GPU: The NVIDIA driver on your system is too old"),
        (["node0"], "GPUs, but the CPU on node[1-3]"),
    ]
    beyond = "CUDA_VISIBLE_DEVICES=0,1 ends at '1', which names no GPU here"
    assert ("warning", ["node2", "node3"], beyond) in rows(result, "cuda")


def test_stray_gpu_processes_are_told_from_jobs(local_world, stand_ins):
    made = stand_ins(local_world)
    job = local_world.detach("--", "sleep", "600")
    [ours] = wait_until(local_world.job_processes, "the job")
    stray = local_world.start_program(["sleep", "600"])
    pids = {"GPU-0": ours.pid, "GPU-1": stray.pid}
    apps = [{"gpu_uuid": uuid, "pid": pid, "used_gpu_memory": 500} for uuid, pid in pids.items()]
    hidden = [{"gpu_uuid": "GPU-0", "pid": 2**22 + 1, "used_gpu_memory": "[N/A]"}]
    made.add_gpus(node0={**GPU_NODE, "apps": apps}, node1={**GPU_NODE, "apps": hidden})
    result = examine(local_world, "--quick", code=0)
    local_world.spin("stop", job)
    assert rows(result, "gpu users") == [
        ("warning", ["node0"], f"job {job}"),
        ("warning", ["node0"], f"{getpass.getuser()}'s sleep (pid {stray.pid}) on GPU 1"),
        ("warning", ["node1"], "pid 4194305 (outside this container, or gone) on GPU 0"),
    ]
    assert stray.poll() is None


@pytest.mark.parametrize(("apps", "backend", "ranks"), [([], "nccl", "4"), ([7], "gloo", "2")])
def test_the_all_reduce_has_a_rank_for_each_gpu_but_keeps_off_busy_ones(local_world, stand_ins, apps, backend, ranks):
    """The stand-in cannot all-reduce: on node1 it says what it was asked for, and on node0 it waits as a peer would."""
    tell = "if 'RANK' in os.environ: raise OSError(os.environ['WORLD_SIZE'])"
    wait = "if 'RANK' in os.environ: __import__('time').sleep(600)"
    node = {**GPU_NODE, "apps": [{"gpu_uuid": "GPU-0", "pid": pid, "used_gpu_memory": 9} for pid in apps]}
    stand_ins(local_world).add_gpus(node0={**node, "on_import": wait}, node1={**node, "on_import": tell})
    result = examine(local_world, "--timeout", "1h", code=1)
    assert rows(result, "all-reduce") == [("failure", ["node1"], f"{backend}: OSError: {ranks}")]
    assert not local_world.job_processes()


def test_a_probe_that_hangs_or_crashes_is_reported_and_ended(local_world, stand_ins):
    stand_ins(local_world).describe(
        node0={"on_import": "__import__('time').sleep(600)"}, node1={"on_import": "os.kill(os.getpid(), 9)"}
    )
    details = [row[2] for row in rows(examine(local_world, "--timeout", "5s", code=1), "torch")]
    assert details[0] == "it does not load: it did not finish in 5 s"
    assert details[1].startswith("it does not load: it was killed by signal 9")
    assert not local_world.job_processes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_probes_end_with_the_command(local_world, stand_ins, number):
    stand_ins(local_world).describe(node0={"on_import": "__import__('time').sleep(600)"})
    doctor = local_world.start("doctor")
    wait_until(lambda: local_world.job_processes("node0"), "a probe", timeout=120)
    doctor.send_signal(number)
    wait_until(lambda: not local_world.job_processes(), "the probe to end")


def test_unreachable_nodes_partitions_and_a_small_dev_shm_are_found_and_a_spare_is_excused(own_world, stand_ins):
    world = own_world(4)
    stand_ins(world)
    world.configure(nodes="node[0-2]", spares=["node3"])
    world.cluster.crash("node3")
    world.cluster.run_on("node1", "mount -t tmpfs -o size=64m tmpfs /dev/shm")
    result = examine(world, "--quick", code=0)
    assert [row[:2] for row in rows(result, "login")] == [("warning", ["node3"]), ("ok", ["node0", "node1", "node2"])]
    assert ("warning", ["node1"], "67.1 MB free of 67.1 MB") in rows(result, "/dev/shm")

    world.cluster.partition([["node2"]])
    assert rows(examine(world, "--nodes", "0-2", code=1), "network") == [
        ("failure", ["node0", "node1"], "cannot reach node2"),
        ("failure", ["node2"], "cannot reach node[0-1]"),
    ]
    assert rows(examine(world, "--nodes", "node3", code=1), "login")[0][:2] == ("failure", ["node3"])


def test_the_file_limit_is_that_which_activate_leaves(local_world, stand_ins):
    made = stand_ins(local_world)
    local_world.configure(activate=f'PATH="{made.folder}:$PATH"; ulimit -Sn 512')
    [(level, _, detail)] = rows(examine(local_world, "--quick", code=0), "open files")
    assert (level, detail.partition(",")[0]) == ("warning", "up to 512")


def test_a_workspace_that_cannot_be_made_fails(local_world):
    local_world.configure(workdir="/dev/null/spin")
    assert rows(examine(local_world, code=1), "disk") == [
        ("failure", ["node0", "node1"], "Not a directory: /dev/null/spin")
    ]


@pytest.mark.parametrize(
    ("uid", "manager", "linger", "kills", "removes"),
    [
        (54321, "KillUserProcesses=no RemoveIPC=yes", "no", False, True),
        (54321, "KillUserProcesses=no RemoveIPC=yes", "yes", False, False),
        (54321, "KillUserProcesses=yes RemoveIPC=no", "yes", True, False),
        (54321, "KillUserProcesses=yes KillExcludeUsers=54321", "yes", False, False),
        (54321, "KillUserProcesses=no KillOnlyUsers=54321", "yes", True, False),
        (0, "KillUserProcesses=yes RemoveIPC=yes", "no", False, False),
    ],
)
def test_logind_is_read_by_its_own_rules(local_world, stand_ins, monkeypatch, uid, manager, linger, kills, removes):
    made = stand_ins(local_world)
    made.program("loginctl", f'[ "$1" = show-session ] && printf "%s\\n" {manager} || echo Linger={linger}')
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: uid)
        logout = host.at_logout(made.env)
    assert logout == {"kills_processes": kills, "removes_shared_memory": removes}
    assert any("enable-linger" in (one.remedy or "") for one in hardware.logout(logout)) == removes


@pytest.mark.parametrize(
    ("offset", "uncertainty", "detail"),
    [(1.5, 0, "within 2 s"), (4, 3, "within 2 s"), (90, 1, "90 s ahead of"), (-90, 1, "90 s behind")],
)
def test_a_slow_link_is_not_taken_for_clock_skew(offset, uncertainty, detail):
    assert hardware.clock(offset, uncertainty).detail.startswith(detail)


@pytest.mark.parametrize(("free", "level"), [(5 * 10**7, "failure"), (10**9, "warning"), (10**11, "ok")])
def test_a_full_disk_fails_and_a_low_one_warns(free, level):
    assert hardware.disk({"path": "/data", "free": free, "total": 10**12}).level == level


def test_small_sets_try_every_pair_and_large_ones_a_number_that_grows_linearly():
    assert all(reach.partners(at, 16) == [other for other in range(16) if other != at] for at in range(16))
    assert reach.partners(0, 128) == list(range(1, 128))
    assert all(0 in reach.partners(at, 128) and len(reach.partners(at, 128)) <= 16 for at in range(1, 128))
