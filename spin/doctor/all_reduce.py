"""A real all-reduce between the nodes, at the address and on the interfaces that a job would use."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping

from spin.config import Node
from spin.core.parallel import each
from spin.doctor.findings import AllReduce, Finding
from spin.doctor.probes import Probes
from spin.errors import SpinError
from spin.jobs.routes import find_routes
from spin.reporter import human_size, human_time
from spin.transport.context import Context
from spin_agent.shared.operations import start
from spin_agent.shared.operations.doctor import Facts, Timing

_CANCEL_DELAY = 2.0  # seconds for the other ranks to report errors, since the first to fail may not be the cause
_SLOW_FOR_GPUS = 1e9
_MODEL_BYTES = 4 * 124_439_808  # GPT-2's gradients, in float32
_SEND_LESS = "send less: accumulate gradients, or see --compress and --sync_every in docs/examples.md."
_REMEDIES = {
    "gloo": "torch connects on any port: let all traffic pass between nodes. GLOO_SOCKET_IFNAME picks the interface.",
    "nccl": "Put `NCCL_DEBUG: INFO` under `env:` and run a job to see more. NCCL_SOCKET_IFNAME picks the interface.",
}


def measure(context: Context, probes: Probes, ranks: Mapping[Node, Facts]) -> tuple[list[Finding], AllReduce | None]:
    nodes, names = list(ranks), [node.name for node in ranks]
    has_gpus = all(facts["versions"]["devices"] for facts in ranks.values())
    # A context on a GPU takes memory that a running job may need.
    busy = has_gpus and any(facts["gpu_processes"] != [] for facts in ranks.values())  # None: it is not known
    backend = "nccl" if has_gpus and not busy else "gloo"
    counts = [facts["versions"]["devices"] if backend == "nccl" else 1 for facts in ranks.values()]
    if sum(counts) == 1:
        return [Finding("all-reduce", "skipped", "there would be one rank").on(*names)], None

    context.reporter.note(f"timing an all-reduce between {sum(counts)} ranks")
    try:
        reports = _run(context, probes, dict(zip(nodes, counts, strict=True)), backend)
    except SpinError as error:
        remedy = error.next_step or _REMEDIES[backend]
        return [Finding("all-reduce", "failure", error.cause, remedy).on(*error.nodes or names)], None
    failures = [
        Finding("all-reduce", "failure", f"{backend}: {report['error']}", _REMEDIES[backend]).on(node.name)
        for node, report in reports.items()
        if report["error"]
    ]
    if failures:
        return failures, None

    size, seconds = reports[nodes[0]]["size"], reports[nodes[0]]["seconds"]
    world = sum(counts)
    result = AllReduce(backend, world, size, seconds, size / seconds * 2 * (world - 1) / world)
    return [describe(result, gpus_busy=busy).on(*names)], result


def describe(result: AllReduce, *, gpus_busy: bool) -> Finding:
    seconds = result.seconds * _MODEL_BYTES / result.size
    detail = (
        f"{human_size(result.bus_bandwidth)}/s bus bandwidth ({result.backend}, {result.ranks} ranks,"
        f" {result.size >> 20} MiB), so one all-reduce of a 124M model's gradients takes"
        f" {human_time(seconds) if seconds >= 1 else f'{1000 * seconds:.0f} ms'}"
    )
    if gpus_busy:
        return Finding("all-reduce", "warning", detail, "GPUs may be in use, so NCCL was not tried: ask again later.")
    if result.bus_bandwidth >= _SLOW_FOR_GPUS:
        return Finding("all-reduce", "ok", detail)
    if result.backend == "nccl":
        remedy = "GPUs will wait for this link. If there is a faster one, set NCCL_SOCKET_IFNAME under `env:`."
        return Finding("all-reduce", "warning", detail, f"{remedy} If not, {_SEND_LESS}")
    return Finding("all-reduce", "ok", detail, f"If that is long beside a step, {_SEND_LESS}")


def _run(context: Context, probes: Probes, counts: Mapping[Node, int], backend: str) -> dict[Node, Timing]:
    connections, nodes = context.connections, list(counts)
    routes = find_routes(connections, nodes, nodes[:1])
    if routes.problem:
        raise routes.problem
    master, loopback = routes.master_addresses[nodes[0].name], connections.share_loopback(nodes)
    port = connections.call(nodes[0], start.master_port(ports=context.config.peer_ports))["port"]
    first_ranks = dict(zip(nodes, itertools.accumulate(counts.values(), initial=0), strict=False))
    shared = {
        "MASTER_ADDR": master,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(sum(counts.values())),
        "SPIN_PROBE_BACKEND": backend,
    }
    giving_up = threading.Event()

    def give_up() -> None:
        if not giving_up.is_set():
            giving_up.set()
            threading.Timer(_CANCEL_DELAY, probes.cancel, [nodes]).start()

    def take_part(node: Node) -> Timing:
        rank_envs = [
            {**shared, "RANK": str(first_ranks[node] + local), "LOCAL_RANK": str(local)}
            for local in range(counts[node])
        ]
        address = None if loopback else node.address
        try:
            report = probes.all_reduce(node, rank_envs, master, address, routes.steers_nccl)
        except SpinError as error:
            report = {"error": error.cause}
        if report["error"]:
            give_up()
        return report

    return each(nodes, take_part).all()
