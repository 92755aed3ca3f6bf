"""The record of what a job is asked to be, which is the same on all its nodes."""

from __future__ import annotations

import os
import time

from spin.errors import UsageError
from spin.jobs.members import Members
from spin.jobs.options import RunOptions
from spin.jobs.preflight import Findings
from spin.sync.git import GitState
from spin.transport.connections import at_its_address
from spin.transport.context import Context
from spin_agent.shared.jobs import Need, Spec
from spin_agent.shared.operations import peers


def new_id() -> str:
    """48 bits: among 100,000 jobs, two have one id with a chance of 1 in 50,000."""
    return os.urandom(6).hex()


def build_spec(context: Context, members: Members, options: RunOptions, found: Findings, git: GitState | None) -> Spec:
    config, job = context.config, new_id()
    if options.hang_timeout and not config.worker_hook:
        raise UsageError("--hang-timeout needs Spin's hook in the job's Python", "Remove `worker_hook: false`.")
    snapshot, routes = found
    checkpoints = list(options.checkpoints)
    if checkpoints and options.checkpoints_optional and routes.problem:
        context.reporter.warn("this job's saves are not safe, since its nodes cannot reach each other")
        checkpoints = []
    return Spec(
        id=job,
        role=options.role,
        task=options.task,
        name=options.name,
        project=context.project.name,
        owner=context.owner,
        submitted=time.time(),
        snapshot=snapshot,
        git=git,
        command=list(options.command),
        env={**config.env, **options.env},
        secrets=list(options.secrets),
        members=[node.name for node in (*members.all, *members.absent)],
        size=len(members.ranks),
        workdir=context.workdir,
        subdir=context.project.subdir,
        activate=config.activate,
        on_end=config.on_end,
        grace=options.grace,
        timeout=options.timeout,
        stall_timeout=options.stall_timeout,
        hang_timeout=options.hang_timeout,
        lost_after=config.lost_after,
        silence_limit=config.silence_limit,
        rejoin_within=config.rejoin_within,
        restarts=options.restarts,
        keep_going=options.keep_going,
        torch_env=options.torch_env,
        literal=options.literal,
        isolate=options.isolate,
        folder=options.folder or job,
        gpus=options.gpus,
        gpus_optional=options.gpus_optional,
        per_node=options.per_node,
        waits=options.waits or bool(options.needs),
        needs=[_need(context, members, earlier) for earlier in options.needs],
        terminal=list(options.terminal) if options.terminal else None,
        shared=list(config.shared),
        frozen=None,
        from_job=options.from_job,
        log_limit=config.log_limit,
        linked=routes.problem is None,
        loopback=routes.loopback,
        peer_ports=list(config.peer_ports) if config.peer_ports else None,
        master_addresses=routes.master_addresses,
        master_port=0,  # the leader picks it
        steers_nccl=routes.steers_nccl,
        checkpoints=checkpoints,
        checkpoints_optional=options.checkpoints_optional,
        carried=list(options.carried),
        start_at_boot=config.start_at_boot,
        worker_hook=config.worker_hook,
        token=os.urandom(16).hex(),
        set_name=config.name,
        warm=None if options.warm is None else list(options.warm),
    )


def _need(context: Context, members: Members, earlier: Spec) -> Need:
    """A node that did not run the earlier job asks its first node how it ended."""
    ranks, connections = earlier["members"][: earlier["size"]], context.connections
    contact = None
    if not {node.name for node in members.ranks} <= set(ranks):
        first = next(node for node in context.members if node.name == ranks[0])
        loopback = connections.share_loopback([first, *members.all])
        listen = peers.listen(pem=connections.pem, ports=context.config.peer_ports, loopback=loopback)
        contact = at_its_address(first, connections.call(first, listen), loopback)
    return Need(id=earlier["id"], name=earlier["name"] or "", members=ranks, contact=contact)
