"""What a job's command gets: its arguments and its environment."""

from __future__ import annotations

import math
import os
import re
from typing import Mapping, NamedTuple

from .. import gpus, network, processes, shell
from ..places import agent_command
from . import stacks
from .model import Plan, Seat, Spec, is_single_node

_IN_ARGUMENTS = "SPIN_NNODES|SPIN_NODE_RANK|SPIN_MASTER_ADDR|SPIN_MASTER_PORT|SPIN_NPROC_PER_NODE"


class Command(NamedTuple):
    program: str
    argv: list[str]
    shell: shell.Shell


def build(spec: Spec, seat: Seat, plan: Plan, folder: str, marker: str, stacks_file: str) -> Command:
    """`folder` is the workspace, or an isolated job's copy of it. A spare gets what rank 0 would, as a rehearsal."""
    # Secrets join after `activate`, whose environment passes through a file.
    base = {name: value for name, value in (seat["base_env"] or {}).items() if name not in seat["secrets"]}
    master = spec["master_addresses"][plan["ranks"][0]]
    own = {
        "SPIN_NNODES": str(len(plan["ranks"])),
        "SPIN_NODE_RANK": str(plan["ranks"].index(seat["name"]) if seat["name"] in plan["ranks"] else 0),
        "SPIN_MASTER_ADDR": master,
        "SPIN_MASTER_PORT": str(plan["port"]),
        "SPIN_NPROC_PER_NODE": str(_process_count(spec, seat, base)),
        "SPIN_NODE_NAME": seat["name"],
        "SPIN_JOB_ID": spec["id"],
        "SPIN_ATTEMPT": str(plan["attempt"]),
        "SPIN_WORKSPACE": folder,
        "PYTHONUNBUFFERED": "1",
        processes.MARKER: marker,
    }
    if seat["devices"]:
        # nvidia-smi numbers GPUs by their place on the bus, and CUDA by speed unless it is told otherwise.
        own.update(CUDA_VISIBLE_DEVICES=",".join(map(str, seat["devices"])), CUDA_DEVICE_ORDER="PCI_BUS_ID")
    if spec["torch_env"]:
        own.update(_for_torch(spec, seat, own))
    if "GLOO_SOCKET_IFNAME" in base:  # the site's choice stands
        own.pop("GLOO_SOCKET_IFNAME", None)

    cwd = os.path.normpath(os.path.join(folder, spec["subdir"]))
    os.makedirs(cwd, exist_ok=True)
    activated = shell.activate(spec["activate"], {**base, **own}, folder, cwd)
    env = {**activated.env, "PWD": activated.cwd, **spec["env"], **seat["secrets"]}
    env.update({processes.MARKER: marker, stacks.VARIABLE: stacks_file})
    search_path = [
        stacks.HOOK_FOLDER,
        folder if spec["isolate"] else "",
        env.get("PYTHONPATH", ""),
    ]  # the hook steps aside
    env["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    argv = (
        spec["command"] if spec["literal"] else [substitute(argument, {**own, **env}) for argument in spec["command"]]
    )
    if spec["role"] == "task":
        argv = [shell.bash_or_sh(env), *argv[1:]]
    elif spec["role"] == "setup":
        argv = agent_command("jobs.setup", *argv)
    return Command(shell.locate(argv[0], env, activated.cwd), argv, activated._replace(env=env))


def substitute(argument: str, values: Mapping[str, str]) -> str:
    pattern = rf"\$(?:({_IN_ARGUMENTS})(?![A-Za-z0-9_])|\{{({_IN_ARGUMENTS})\}})"
    return re.sub(pattern, lambda match: values[match[1] or match[2]], argument) if "$" in argument else argument


def _process_count(spec: Spec, seat: Seat, base: Mapping[str, str]) -> int:
    return len(seat["devices"] or ()) or seat["slots"] or len(gpus.visible({**base, **spec["env"]})) or 1


def _for_torch(spec: Spec, seat: Seat, own: Mapping[str, str]) -> dict[str, str]:
    """Defaults for torchrun's flags (PET_*), which its real flags override, and what Lightning reads.

    Never RANK, LOCAL_RANK or WORLD_SIZE, which mislead Lightning and Accelerate, nor NCCL_SOCKET_IFNAME, which would
    override the site's nccl.conf.
    """
    master, port, rank = own["SPIN_MASTER_ADDR"], own["SPIN_MASTER_PORT"], own["SPIN_NODE_RANK"]
    env = {
        "PET_NPROC_PER_NODE": own["SPIN_NPROC_PER_NODE"],
        "PET_MASTER_PORT": port,
        "PET_SHUTDOWN_TIMEOUT": str(max(math.ceil(spec["grace"]), 1)),
    }
    # A stock host's name resolves to 127.0.1.1, which gloo and c10d would announce to the other nodes.
    interfaces = network.interfaces()
    local = network.own_address(None if spec["loopback"] else seat["address"], master)
    if local in interfaces:
        env["GLOO_SOCKET_IFNAME"] = interfaces[local]
    if is_single_node(spec["command"]):  # it would wait for nodes that never come
        return env
    env.update(
        PET_NNODES=own["SPIN_NNODES"],
        PET_NODE_RANK=rank,
        PET_MASTER_ADDR=f"[{master}]" if ":" in master else master,
        PET_LOCAL_ADDR=master if rank == "0" else local or master,
        PET_RDZV_CONF=f"is_host={int(rank == '0')}",
        MASTER_ADDR=master,
        MASTER_PORT=port,
        NODE_RANK=rank,
    )
    text = " ".join(spec["command"])
    # Only for c10d, which ignores the master address. Elsewhere this would override the user's --master_addr.
    if re.search(r"--rdzv.backend[= ]c10d", text) and not re.search(r"--rdzv.endpoint", text):
        env["PET_RDZV_ENDPOINT"] = f"{env['PET_MASTER_ADDR']}:{port}"
    return env
