"""What Spin makes of a launcher's command line, and of the process groups that scripts form."""

import shlex

import pytest

from spin_agent.jobs.run import launchers
from spin_agent.system import nccl, network
from spin_agent.worker import launch_checks
from spin_agent.worker.launch_checks import Place, Rendezvous

MASTER = "192.0.2.1"
COPIES, WAITS, RANK, ITSELF = "a copy of its own", "will wait for", "node rank", "finds only itself"


def spec(command, nodes=2, **env):
    fixed = {"role": "job", "torch_env": True, "loopback": False, "grace": 30}
    fixed |= {"members": ["first"], "master_addresses": {"first": MASTER}}
    return {**fixed, "command": shlex.split(command), "size": nodes, "env": env}


@pytest.mark.parametrize(
    ("command", "nodes", "expected"),
    [
        ("torchrun --standalone t.py", 2, COPIES),
        ("torchrun --stand --nproc-per-node 2 t.py", 2, COPIES),
        ("torchrun --nnodes 1:1 t.py", 2, COPIES),
        ("torchrun --rdzv-backend c10d --rdzv-endpoint localhost:0 t.py", 2, COPIES),
        ("python3 -u -m torch.distributed.launch --use_env --nnodes=1 t.py", 2, COPIES),
        ("uv run --with deepspeed .venv/bin/torchrun -t 3 --standalone -m pkg.train", 2, COPIES),
        ("bash -ec 'cd src\nA=1 torchrun \\\n  --standalone t.py 2>&1 | tee log'", 2, COPIES),
        ("deepspeed t.py", 2, COPIES),
        ("deepspeed --num_gpus 8 t.py --no_ssh", 2, COPIES),
        ("accelerate launch --cpu --num_machines 2 t.py", 2, COPIES),
        ("accelerate launch --multi_gpu --num-machines=1 t.py", 2, COPIES),
        ("torchrun --nnodes=2 t.py", 1, f"{WAITS} 2 nodes, but this job has 1"),
        ("torchrun --nn 1:4 t.py", 2, f"{WAITS} 4 nodes"),
        ("torchrun --nnodes=3:4 --rdzv_backend=c10d t.py", 2, f"{WAITS} 3 nodes"),
        ("accelerate launch --num_machines 2 t.py", 1, f"{WAITS} 2 nodes"),
        ("torchrun --nnodes=2 t.py", 3, "takes 2 nodes, but this job has 3"),
        ("torchrun --nnodes=2 --node_rank=0 t.py", 2, RANK),
        ("torchrun --node 1 t.py", 2, RANK),
        ("accelerate launch --num_machines 2 --machine_rank 0 t.py", 2, RANK),
        ("deepspeed --no_ssh --hostfile h --node_rank 0 t.py", 2, RANK),
        ("torchrun --master_addr=localhost t.py", 2, ITSELF),
        ("torchrun --rdzv_backend=c10d --rdzv_endpoint=[::1]:29400 t.py", 2, ITSELF),
    ],
)
def test_a_command_that_cannot_span_the_nodes_is_warned_of(command, nodes, expected):
    assert expected in launchers.warning(spec(command, nodes))


@pytest.mark.parametrize(
    ("command", "nodes"),
    [
        ("torchrun t.py", 1),
        ("torchrun --standalone --master_addr=localhost t.py", 1),
        ("deepspeed t.py", 1),
        ("accelerate launch --cpu t.py", 1),
        ("torchrun t.py --standalone-eval", 2),
        ("torchrun --no-python t.sh --standalone --nnodes=1", 2),
        ("torchrun -m pkg.train --node_rank=0", 2),
        ("torchrun --master_addr=gpu0 t.py", 2),
        ("torchrun --nnodes=12 t.py", 12),
        ("torchrun --nnodes=1:4 --rdzv_backend=c10d --node_rank=0 t.py", 2),
        ("torchrun --nnodes=$SPIN_NNODES --node_rank=$SPIN_NODE_RANK --rdzv_endpoint=$SPIN_MASTER_ADDR:29500 t.py", 2),
        ("accelerate launch --config_file two_nodes.yaml t.py --cpu", 2),
        ("deepspeed --no_ssh --hostfile h --node_rank $SPIN_NODE_RANK t.py", 2),
        ("python t.py --standalone --launcher deepspeed x", 2),
        ("nohup python t.py --launcher deepspeed x", 2),
        ("uv pip install deepspeed numpy", 2),
        ("deepspeed --help", 2),
        ("accelerate config default --cpu x", 2),
        ("sh -c 'torchrun --standalone prepare.py && torchrun t.py'", 2),
        ("sh -c '[ $SPIN_NODE_RANK = 0 ] && torchrun --standalone eval.py'", 2),
        ('sh -c "echo \'torchrun --standalone t.py"', 2),
    ],
)
def test_a_healthy_command_is_not(command, nodes):
    assert launchers.warning(spec(command, nodes)) is None


@pytest.mark.parametrize(("host", "is_stale"), [("192.0.2.9", True), (MASTER, False), ("127.0.0.1", False)])
def test_the_first_node_tells_of_a_master_address_that_is_not_its_own(host, is_stale):
    wanted = Rendezvous(2, 2, 0, f"{host}:29500")
    text = launch_checks.mismatch(wanted, Place(2, 0, MASTER), launch_checks.is_this_machine)
    assert f"but that node is at {MASTER}" in text if is_stale else text is None


def test_variables_count_as_flags_and_flags_win():
    assert RANK in launchers.warning(spec("torchrun t.py", PET_NODE_RANK="0"))
    assert COPIES in launchers.warning(spec("torchrun t.py", PET_STANDALONE="1"))
    assert launchers.warning(spec("torchrun --nnodes=2 t.py", PET_NNODES="8", PET_STANDALONE="0")) is None


@pytest.mark.parametrize(
    ("command", "spans"),
    [("torchrun --standalone t.py", False), ("torchrun t.py --standalone", True), ("python t.py --nnodes=1", True)],
)
def test_only_a_single_node_launcher_is_not_told_of_the_others(command, spans):
    own = {"SPIN_MASTER_ADDR": "127.0.0.1", "SPIN_MASTER_PORT": "1", "SPIN_NODE_RANK": "1"}
    own |= {"SPIN_NNODES": "2", "SPIN_NPROC_PER_NODE": "1"}
    assert ("PET_NNODES" in launchers.torch_variables(spec(command), {"address": None}, own)) == spans


@pytest.mark.parametrize(
    ("url", "rank", "size", "env", "expected"),
    [
        ("env://", 0, 1, {}, "rank 0 of 1"),
        ("file:///tmp/store?rank=0&world_size=8", -1, -1, {}, "rank 0 of 8"),
        ("env://", -1, -1, {"RANK": "2", "WORLD_SIZE": "2"}, "rank 2 of 2"),
        ("tcp://127.0.0.1:1234", 1, 2, {}, "at 127.0.0.1"),
        ("env://", -1, -1, {"RANK": "1", "WORLD_SIZE": "2", "GROUP_RANK": "1", "MASTER_ADDR": "127.0.0.1"}, "at 127"),
        ("env://", -1, -1, {"RANK": "0", "WORLD_SIZE": "2", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, None),
        ("env://", 1, 2, {"MASTER_ADDR": MASTER}, None),
        ("env://", -1, -1, {}, None),
    ],
)
def test_the_second_node_tells_of_a_process_group_that_lacks_the_first(url, rank, size, env, expected):
    text = launch_checks.group_mismatch(url, rank, size, Place(2, 1, MASTER), env)
    assert expected in text if expected else text is None
    assert launch_checks.group_mismatch(url, rank, size, Place(2, 0, MASTER), env) is None


@pytest.mark.parametrize(
    ("names", "picked"),
    [("lo docker0 virbr0 eno1 eno2", "eno1"), ("lo eth0 ibp1s0", "ibp1s0"), ("lo br-1 eth0", "br-1"), ("lo", "lo")],
)
def test_the_interface_that_nccl_picks(monkeypatch, names, picked):
    monkeypatch.setattr(network, "interfaces", lambda: {f"at {name}": name for name in names.split()})
    assert nccl.default_address() == f"at {picked}"


@pytest.mark.parametrize("file", ["nccl.conf", ".nccl.conf"])
def test_a_choice_in_nccls_files_stands(monkeypatch, tmp_path, file):
    monkeypatch.setattr(network, "interfaces", lambda: {"10.0.0.1": "eth0", "10.1.0.1": "eth1"})
    monkeypatch.setattr(nccl, "_SITE_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.setattr(nccl, "_home", lambda env: str(tmp_path))
    (tmp_path / file).write_text("#NCCL_SOCKET_IFNAME=eth0\nNCCL_DEBUG=WARN\n")
    assert nccl.steer({}, "/", "10.1.0.1") == {"NCCL_SOCKET_IFNAME": "=eth1"}
    (tmp_path / file).write_text("NCCL_SOCKET_IFNAME=eth0\n")
    assert nccl.steer({}, "/", "10.1.0.1") == {}
