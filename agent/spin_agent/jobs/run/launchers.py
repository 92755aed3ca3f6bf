"""Making torchrun and similar launchers span a job's nodes, and warning when they will not.

A launcher in the job's command is checked before the job starts. One that a script starts is checked in its own process
by worker/launch_checks.py, or by launcher_watch.py if it does not load Spin's sitecustomize.py.
"""

from __future__ import annotations

import math
from typing import Callable, Mapping

from spin_agent.jobs.run import command_lines
from spin_agent.jobs.run.command_lines import ACCELERATE, DEEPSPEED, TORCHRUN, Launcher
from spin_agent.shared.jobs import AttemptPlan, NodeParams, Spec
from spin_agent.system import nccl, network
from spin_agent.worker import launch_checks
from spin_agent.worker.launch_checks import Place, Rendezvous

_READ_FROM_ENV = ("standalone", "nnodes", "node_rank", "master_addr", "master_port", "rdzv_backend", "rdzv_endpoint")


def torch_variables(spec: Spec, params: NodeParams, own: Mapping[str, str]) -> dict[str, str]:
    """Defaults for torchrun's flags (PET_*), which its real flags override, and what Lightning reads.

    Never RANK, LOCAL_RANK or WORLD_SIZE, which mislead Lightning and Accelerate.
    """
    master, port, rank = own["SPIN_MASTER_ADDR"], own["SPIN_MASTER_PORT"], own["SPIN_NODE_RANK"]
    env = {
        "PET_NPROC_PER_NODE": own["SPIN_NPROC_PER_NODE"],
        "PET_MASTER_PORT": port,
        "PET_SHUTDOWN_TIMEOUT": str(max(math.ceil(spec["grace"]), 1)),
        launch_checks.VARIABLE: "quiet" if warning(spec) else "warn",
    }
    # A stock host's name resolves to 127.0.1.1, which gloo and c10d would announce to the other nodes.
    interfaces = network.interfaces()
    local = _own_address(spec, params, master)
    if local in interfaces:
        env["GLOO_SOCKET_IFNAME"] = interfaces[local]
    launcher = _launcher(spec)
    wanted = launcher and rendezvous(launcher, spec["env"], Place.of(own))
    if wanted and wanted.is_single_node and spec["size"] > 1:  # it would wait for nodes that never come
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
    # Only for c10d, which ignores the master address. Elsewhere this would override the user's --master_addr.
    if launcher and _options(launcher, spec["env"]).get("rdzv_backend") == "c10d":
        env["PET_RDZV_ENDPOINT"] = f"{env['PET_MASTER_ADDR']}:{port}"
    return env


def late_defaults(spec: Spec, params: NodeParams, plan: AttemptPlan, env: Mapping[str, str]) -> dict[str, str]:
    """Variables to add last, when `env` holds every setting that the user and the site have made."""
    if not (spec["torch_env"] and spec["steers_nccl"]):
        return {}
    address = _own_address(spec, params, spec["master_addresses"][plan["ranks"][0]])
    return nccl.steer(env, env.get("PWD", ""), address)


def warning(spec: Spec) -> str | None:
    """Return a warning about the job's launcher, if its command line shows a mistake before it runs."""
    launcher = _launcher(spec) if spec["torch_env"] else None
    if launcher is None:
        return None
    master = spec["master_addresses"][spec["members"][0]]
    places = (Place(spec["size"], rank, master) for rank in range(min(spec["size"], 2)))
    return next(filter(None, (mismatch(launcher, spec["env"], place, _is_loopback) for place in places)), None)


def mismatch(
    launcher: Launcher, env: Mapping[str, str], place: Place, is_this_machine: Callable[[str], bool | None]
) -> str | None:
    """Return the warning, if any, that the node at `place` gives about its launcher's command line."""
    options, wanted = launcher.options, rendezvous(launcher, env, place)
    if launcher.name == DEEPSPEED and "no_ssh" not in options:
        return launch_checks.DEEPSPEED_ALONE if place.rank == 1 else None
    is_lone_cpu = "cpu" in options and "mpirun_hostfile" not in options
    if launcher.name == ACCELERATE and (is_lone_cpu or (wanted and wanted.is_single_node)):
        return launch_checks.ACCELERATE_ALONE if place.rank == 1 else None
    return wanted and launch_checks.mismatch(wanted, place, is_this_machine)


def rendezvous(launcher: Launcher, env: Mapping[str, str], place: Place) -> Rendezvous | None:
    """How the launcher will meet the other nodes; unset options are assumed right. None if it will reject them."""
    options = _options(launcher, env)
    nodes = options.get("nnodes") or options.get("num_machines") or str(place.nodes)
    rank = options.get("node_rank") or options.get("machine_rank") or str(place.rank)
    host = options.get("master_addr") or options.get("main_process_ip") or ""
    endpoint = "localhost:0" if options.get("standalone", "0") != "0" else options.get("rdzv_endpoint", host)
    is_static = options.get("rdzv_backend", "static") == "static"
    try:
        limits = [int(limit) for limit in nodes.split(":")]
        return Rendezvous(limits[0], limits[-1], int(rank) if is_static else None, endpoint)
    except ValueError:
        return None


def _options(launcher: Launcher, env: Mapping[str, str]) -> dict[str, str]:
    """The launcher's options and PET_* defaults, except those whose values a shell has yet to expand."""
    names = _READ_FROM_ENV if launcher.name == TORCHRUN else ()
    defaults = {name: env.get(f"PET_{name.upper()}", "") for name in names}
    merged = {**defaults, **launcher.options}
    return {name: value for name, value in merged.items() if value and "$" not in value and "`" not in value}


def _launcher(spec: Spec) -> Launcher | None:
    return None if spec["role"] == "setup" else command_lines.in_command(spec["command"])


def _own_address(spec: Spec, params: NodeParams, master: str) -> str | None:
    return network.own_address(None if spec["loopback"] else params["address"], master)


def _is_loopback(host: str) -> bool | None:
    """True for a loopback address, otherwise None: only the node itself knows its other addresses."""
    return host in ("localhost", "0.0.0.0", "::1") or host.startswith("127.") or None
