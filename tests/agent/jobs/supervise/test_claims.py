"""Which GPUs are handed out, and to whom. The queue runs in this process, with real locks."""

import errno
import fcntl
import os
import queue
import tempfile

import pytest

from spin_agent.jobs.submit import gpu_queue
from spin_agent.jobs.submit.gpu_queue import GpuQueue, QueueEntry
from spin_agent.jobs.supervise import claims
from spin_agent.shared.errors import AgentError
from spin_agent.shared.paths import runtime_dir
from spin_agent.system.gpus import sysfs
from tests import fake_gpus
from tests.cluster import wait_until

NEEDS_RESET = {"temperature.gpu": "[GPU requires reset]"}
SPLIT = {"utilization.gpu": "[N/A]", "mig.mode.current": "Enabled", "instances": ["MIG-a", "MIG-b", "MIG-c"]}
CUDA = "CUDA_VISIBLE_DEVICES"


class Node:
    def __init__(self, folder):
        self.folder, self.queue, self.claims, self.entries = folder, GpuQueue(), [], []

    def has(self, *gpus, **description):
        if not (self.folder / "nvidia-smi").exists():
            fake_gpus.install(self.folder)
        fake_gpus.describe(self.folder, {"all": {"gpus": gpus, **description}})

    def entry(self, count, visible=None):
        spec = {"id": f"j{len(self.entries)}", "owner": "me", "gpus": count, "gpus_optional": False}
        env = {"PATH": str(self.folder), **({CUDA: visible} if visible else {})}
        self.entries.append(QueueEntry(spec, env, None))
        return self.entries[-1]

    def claim(self, count, visible=None):
        self.claims.append(self.queue.claim_now(self.entry(count, visible)))
        return self.claims[-1]

    def refusal(self, count, visible=None):
        with pytest.raises(AgentError) as caught:
            self.claim(count, visible)
        return caught.value.cause

    def enqueue(self, entry):
        """Return where its claim or its refusal will arrive."""
        outcomes = queue.Queue()
        entry.granted = lambda claim: (self.claims.append(claim), outcomes.put(claim))
        entry.refused = outcomes.put
        self.queue.join(entry)
        return outcomes


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "ROOT", str(tmp_path))
    monkeypatch.setattr(gpu_queue, "queued_elsewhere", lambda node_paths: [])
    monkeypatch.setattr(gpu_queue, "_OTHERS_TICK", 0.05)
    with tempfile.TemporaryDirectory() as locks:  # tmp_path is too long for it
        monkeypatch.setenv("TMPDIR", locks)
        made = Node(tmp_path)
        yield made
        for entry in made.entries:
            made.queue.leave(entry)
        wait_until(lambda: not made.queue._serving, "the queue to rest")
        for claim in made.claims:
            claim.close()


def app(uuid, memory, name="python", **more):
    return {"gpu_uuid": uuid, "pid": 4242, "used_gpu_memory": memory, "process_name": name, **more}


def test_a_desktop_is_in_nobodys_way_but_a_new_context_is(node):
    desktop = [app("GPU-1", 25, "/usr/bin/kwin_wayland"), app("GPU-1", 1500, "/usr/bin/gnome-shell")]
    node.has({}, {"memory.used": "1900", "memory.total": "6144"}, apps=[app("GPU-0", 20), *desktop])
    assert node.claim(1).env == {CUDA: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert "GPU 0 is held by process 4242; GPU 1 is held by job j0 of me" in node.refusal(1)


def test_a_card_with_unified_memory_goes_by_its_processes(node):
    unified = {"memory.used": "[N/A]", "memory.total": "[N/A]"}
    node.has(unified, unified, apps=[app("GPU-0", "[N/A]"), app("GPU-1", "[N/A]", "/usr/bin/gnome-shell")])
    assert node.claim(1).devices == [1]


def test_processes_that_cannot_be_listed_are_not_taken_for_none(node):
    node.has({}, only={"--query-compute-apps": {"exit": 4, "says": "Insufficient Permissions"}})
    assert 'exited with 4: "Insufficient Permissions"' in node.refusal(1)


def test_processes_are_seen_even_if_the_driver_does_not_name_them(node):
    node.has({}, apps=[app("GPU-0", 500, None)])
    assert "held by process 4242" in node.refusal(1)


@pytest.mark.parametrize(
    ("broken", "words", "others"),
    [
        (NEEDS_RESET, "GPU 0: GPU requires reset", "GPU-1,GPU-2"),
        ({"lost": True}, "Unable to determine the device handle for GPU0", "GPU-1,GPU-2"),
        ({**SPLIT, "instances": []}, "GPU 0: MIG is enabled", "GPU-1,GPU-2"),
        ({"ecc.errors.uncorrected.volatile.total": "2"}, "GPU 0: 2 uncorrected", "1,2"),
    ],
)
def test_a_broken_gpu_is_never_handed_out(node, broken, words, others):
    """Where CUDA may number the others differently from nvidia-smi, they go by UUID."""
    node.has(broken, {}, {})
    assert words in node.refusal(3)
    assert node.claim(2).env[CUDA] == others
    assert words in node.refusal(1)


def test_claims_keep_to_the_visible_devices_and_their_order(node):
    node.has({}, {}, {}, {})
    assert node.claim(2, "3,GPU-1,0").env[CUDA] == "3,1"
    assert "it has 1 GPU that it can use (CUDA_VISIBLE_DEVICES=2)" in node.refusal(2, "2")


def test_mig_instances_are_claimed_one_by_one(node):
    node.has(SPLIT, apps=[app("GPU-0", 700, instance=1)])
    assert [node.claim(1).env[CUDA], node.claim(1, "MIG-c").env[CUDA]] == ["MIG-a", "MIG-c"]
    assert "MIG-a is held by job j0 of me; MIG-b is held by process 4242" in node.refusal(1)


def test_a_process_on_an_unknown_instance_holds_the_whole_card(node):
    node.has(SPLIT, apps=[app("GPU-0", 700)])
    assert "MIG-c is held by process 4242" in node.refusal(1)


def test_a_gpu_is_the_same_one_in_a_cgroup_that_renumbers_it(node):
    node.has({}, {})
    node.claim(1, "1")
    node.has({"uuid": "GPU-1"})
    assert "held by job j0" in node.refusal(1, "0")
    node.has({"uuid": "GPU-2"})
    assert node.claim(1, "0").env[CUDA] == "0"


@pytest.mark.parametrize("card", [{}, SPLIT], ids=["whole", "split"])
def test_claims_exclude_and_are_excluded_by_those_of_version_0_1(node, card):
    node.has(card)
    with open(f"{runtime_dir()}/gpu-0-GPU0", "wb", buffering=0) as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        theirs.write(b"job old")
        assert "held by job old" in node.refusal(1)
        fcntl.flock(theirs, fcntl.LOCK_UN)
        node.claim(1)
        with pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_amd_gpus_are_claimed_if_they_are_idle_and_sound(node, tmp_path):
    fake_gpus.amd_card(tmp_path, 1, **{"ras/umc_err_count": "ue: 2\nce: 0"})
    for number in (2, 3, 4):
        fake_gpus.amd_card(tmp_path, number, **{"ras/umc_err_count": "ue: 0\nce: 5"})
    process = "sys/class/kfd/kfd/proc/4242"
    fake_gpus.write_files(tmp_path, {f"{process}/vram_5002": 1 << 30, f"{process}/vram_5003": 0})
    assert node.claim(2).env == {"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "0,1", CUDA: "0,1"}
    assert all(fact in node.refusal(1) for fact in ("GPU 0: 2 uncorrected", "GPU 1 is held by process 4242"))


def test_a_waiting_job_is_in_the_way_only_on_its_own_gpus(node):
    node.has({}, {}, {}, apps=[app("GPU-0", 500)])
    first = node.enqueue(node.entry(2, "0,1"))
    assert "j0 of me waits for 2" in node.refusal(1, "1")
    assert node.enqueue(node.entry(1, "1,2")).get(timeout=60).devices == [2]
    node.has({}, {}, {})
    assert first.get(timeout=60).devices == [0, 1]


@pytest.mark.parametrize("failing", ["claimed", "take", "supply"])
def test_the_queue_outlives_an_error_and_logs_it(node, monkeypatch, capsys, failing):
    node.has({})
    entry, original = node.entry(1), getattr(claims, failing)

    def fail_once(*_):
        monkeypatch.setattr(claims, failing, original)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(claims, failing, fail_once)
    assert node.enqueue(entry).get(timeout=60).devices == [0]
    assert "Too many open files" in capsys.readouterr().err


def test_a_job_whose_gpu_breaks_for_good_is_refused_and_holds_up_no_other(node, monkeypatch):
    node.has({}, {})
    unlucky = node.entry(1, "1")
    node.has({}, NEEDS_RESET)
    outcome = node.enqueue(unlucky)
    assert node.enqueue(node.entry(1)).get(timeout=60).devices == [0]
    assert outcome.empty()
    monkeypatch.setattr(gpu_queue, "_TIMEOUT", 0)
    assert "GPU 1: GPU requires reset" in outcome.get(timeout=60).cause


def test_an_error_halfway_through_a_claim_leaves_nothing_locked(node):
    node.has({}, {})
    devices = claims.supply({"PATH": str(node.folder)}).devices
    os.mkdir(f"{runtime_dir()}/gpu-1-GPU1")
    with pytest.raises(IsADirectoryError):
        claims.take(devices, 2, "job", "nvidia")
    os.rmdir(f"{runtime_dir()}/gpu-1-GPU1")
    assert claims.claimed(devices) == {}
