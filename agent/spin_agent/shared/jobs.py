"""The records of a job, as they are stored and sent. A job's *members* are its nodes and then its spares."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast

from spin_agent.shared.saves import Saves

if TYPE_CHECKING:
    from spin_agent.shared.ranks.evidence import RankEvidence

Role = Literal["job", "task", "setup"]
HaltReason = Literal["failure", "stall", "hang", "timeout", "stopped"]  # why Spin ends a job's processes
FaultKind = Literal["exit", "signal", "oom", "node-lost", "stall", "hang", "timeout", "setup"]
Lack = Literal["supervisor", "secrets", "files", "gpus"]  # what a member that has come back still needs to serve
FinalState = Literal["succeeded", "failed", "stopped"]
FinalNodeState = Literal["succeeded", "failed", "stopped", "lost"]


class _Listening(TypedDict):
    name: str
    addresses: list[str]
    port: int


class Contact(_Listening, total=False):
    """How to reach one listener."""

    nccl_address: str | None  # where NCCL would listen on that node
    extra: str  # an address for `probe` to try besides, though the others may be all that count


class Login(TypedDict):
    """What the user has after logging in to a node."""

    env: dict[str, str]
    limits: dict[str, list[int]]
    umask: int | None
    definitions: str  # bash's aliases and functions, such as `conda` and `module`
    warnings: list[str]


class Rules(TypedDict):
    """What the supervisors decide by."""

    members: list[str]
    grace: float
    timeout: float | None
    stall_timeout: float | None
    hang_timeout: float | None
    lost_after: float  # seconds of silence after which a spare that stands ready takes a rank over
    silence_limit: float  # seconds of silence after which a member is lost in any case
    rejoin_within: float  # seconds for which a job with restarts left waits for a lost rank
    restarts: int
    keep_going: bool
    on_end: str | None


class Need(TypedDict):
    """A job that must succeed first."""

    id: str
    name: str
    members: list[str]  # its ranks
    contact: Contact | None  # of its first node, for those that did not run it


class Spec(Rules):
    """What was asked for. The same on every member, and never changed."""

    id: str
    name: str | None
    role: Role  # a task's command is shell text; a setup's is the script and its `when` files
    task: str | None
    project: str
    owner: str
    submitted: float
    snapshot: str | None
    git: dict[str, object] | None
    command: list[str]
    env: dict[str, str]
    secrets: list[str]  # their names
    size: int  # how many members hold a rank
    workdir: str
    subdir: str
    activate: str | None
    torch_env: bool
    literal: bool
    isolate: bool
    folder: str  # names the isolated copy, which the tasks of one command share
    shared: list[str]
    frozen: str | None  # the holder of the code that it runs, such as its sweep; None for the workspace's
    from_job: str | None  # that job's `folder`, or its id if it was not isolated
    gpus: int
    gpus_optional: bool  # a node that has fewer gives what it has
    per_node: int  # how many such jobs a node runs at a time; 0 for no limit
    waits: bool  # for its needs, for GPUs or for its turn, held by the agents
    needs: list[Need]
    terminal: list[int] | None  # rows and columns, if the first node has one
    log_limit: int
    linked: bool  # whether the members can reach each other; if not, each supervisor stands alone
    loopback: bool  # whether they all share one
    peer_ports: list[int] | None
    master_addresses: dict[str, str]  # the tested address of each member that may come to hold rank 0
    master_port: int
    steers_nccl: bool  # some node is not reached at the address that NCCL would pick
    checkpoints: list[str]  # paths, from the project's root, that are kept as if on a shared disk
    checkpoints_optional: bool  # they are only the set's default, so it runs without them if another job keeps them
    carried: list[str]  # checkpoint paths that the controller has filled from other nodes; no earlier save counts there
    start_at_boot: bool
    worker_hook: bool
    token: str  # shows a peer that the caller is a member of this job
    set_name: str  # for commands that a node suggests
    warm: list[str] | None  # None: cold. Otherwise the packages to load ahead; with none named, they are learned


class NodeParams(TypedDict):
    """What one member is told besides the spec. Its secrets and environment are held in memory only."""

    name: str
    pem: str | None
    base_env: dict[str, str] | None  # None: the login shell's
    address: str | None
    slots: int | None
    secrets: dict[str, str]
    devices: list[int] | None  # the GPUs claimed for it
    gpu_env: dict[str, str]  # the variables that confine the job to its claimed GPUs
    login: Login | None  # filled in by the agent
    # For a member that comes back without what it had:
    has_given_env: bool  # whether `base_env` is the controller's
    setup: list[str] | None  # the workspace's `setup`: the script, and then its `when` files
    shared_folders: list[str]


class Stack(TypedDict):
    node: str
    rank: int | None
    pid: int
    frames: list[str]  # innermost first; empty if the process did not answer


class _Outcome(TypedDict):
    exit_code: int | None  # None: it never ran, or was not seen to end
    halted_by: HaltReason | None
    fault: Fault | None
    stacks: list[Stack]


class Outcome(_Outcome, total=False):
    """How one member's part of an attempt ended."""

    ranks: list[RankEvidence]  # if any of them stood still then


class _Fault(TypedDict):
    kind: FaultKind
    detail: str  # finer than the kind: exception, cuda-oom, oom-kill, ...
    message: str
    worker: int | None  # a rank under torchrun
    worker_exit_code: int | None
    lines: list[str]
    collateral: bool  # it reads like the effect of a failure elsewhere


class Fault(_Fault, total=False):
    file: str  # of the user's innermost frame, relative to the project if it is inside
    line: int
    next_step: str
    timed_out: bool  # it is collateral, and gave up waiting for another rank
    unaffected: list[int]  # then, the node's ranks that had shown no error


class Cause(Fault):
    node: str


class _Verdict(TypedDict):
    state: FinalState
    exit_code: int
    cause: Cause | None
    nodes: dict[str, tuple[FinalNodeState, int | None]]  # each rank's (state, exit code), in rank order
    attempt: int
    witnesses: int  # how many members were in touch when it was reached
    decider: str


class Verdict(_Verdict, total=False):
    not_restarted: str | None  # why a failed job with --restarts was not started again


class AttemptPlan(TypedDict):
    """One attempt. Its ranks and then its spares are the order in which members take over as coordinator."""

    attempt: int
    ranks: list[str]
    spares: list[str]
    port: int
    delay: float
    after: Cause | None  # why the attempt before it ended


class WaitingFor(TypedDict):
    """Why a job that is running does no work just now."""

    what: Literal["nodes", "secrets", "gpus", "takeover", "back-off"]
    nodes: list[str]
    until: float | None  # by the clock of the member that says so


class State(TypedDict):
    """What one member knows. Written by its supervisor alone, or on its behalf once it is dead."""

    node: str
    plan: AttemptPlan
    queued: bool  # then `supervisor` and `socket` are those of the agent that holds it
    waited: float  # seconds in the queue, before `started`
    over: bool  # no process is left here, and this record is final
    outcome: Outcome | None
    outcome_time: float | None
    verdict: Verdict | None
    lost: list[str]  # in an unlinked job, the members that the controller lost
    vote: str | None  # whose plan for the next attempt this member has voted for
    started: float
    ended: float | None
    log_sizes: dict[str, int]  # of each attempt that has ended here
    workspace: str
    marker: str
    supervisor: tuple[str, int, str | None]  # boot, pid, birth
    socket: str
    troubles: list[str]  # what went wrong in Spin itself, for the user to be told
    waiting_for: WaitingFor | None
    saves: Saves | None
    memory: Any  # what the consensus must know after a reboot; None until it has stored anything
    incarnation: int  # 0 for the job's first supervisor here, and higher for each that follows
    lacks: Lack | None


class Report(TypedDict):
    """What a member tells the controller of its state.

    Only a *full* report has the lists that name every rank, or the bytes would grow with the square of the nodes.
    """

    attempt: int
    ranks: list[str] | None  # None unless the report is full
    verdict: Verdict | None  # its `nodes` are empty unless the report is full
    queued: bool
    waited: float
    over: bool
    outcome: Outcome | None
    outcome_time: float | None
    lost: list[str]
    started: float
    ended: float | None
    troubles: list[str]
    waiting_for: WaitingFor | None
    saves: Saves | None
    lacks: Lack | None


def upgraded_spec(stored: Spec) -> Spec:
    """Fill in the keys that earlier releases did not store, with the values that describe what they did."""
    added: dict[str, object] = {
        "steers_nccl": False,
        "hang_timeout": None,
        "silence_limit": stored["lost_after"],
        "rejoin_within": 0.0,
        "checkpoints": [],
        "checkpoints_optional": False,
        "carried": [],
        "start_at_boot": False,
        "worker_hook": True,
        "set_name": "SET",
        "warm": None,
        "frozen": None,
        "per_node": 0,
        "token": "",
    }
    return cast(Spec, {**added, **stored})


def upgraded_state(stored: State) -> State:
    added = {"waiting_for": None, "saves": None, "memory": None, "incarnation": 0, "lacks": None}
    return cast(State, {"troubles": [], **added, **stored})


def report(state: State, full: bool) -> Report:
    verdict = state["verdict"]
    return Report(
        attempt=state["plan"]["attempt"],
        ranks=state["plan"]["ranks"] if full else None,
        verdict=verdict if full or verdict is None else {**verdict, "nodes": {}},
        queued=state["queued"],
        waited=state["waited"],
        over=state["over"],
        outcome=state["outcome"],
        outcome_time=state["outcome_time"],
        lost=state["lost"],
        started=state["started"],
        ended=state["ended"],
        troubles=state["troubles"],
        waiting_for=state["waiting_for"],
        saves=state["saves"],
        lacks=state["lacks"],
    )


def may_rejoin(spec: Spec) -> bool:
    """Whether a member that lost its supervisor gets another, since the job may still need it."""
    return bool(spec["restarts"] or spec["on_end"])


def own_folder(spec: Spec) -> str | None:
    """The name of the job's isolated copy, or None if it runs in the workspace."""
    return spec["folder"] if spec["isolate"] else None


def trial_id(sweep: str, index: int, run: int) -> str:
    """The id of a trial's job. Other ids are hexadecimal, so a listing tells them apart without reading a record."""
    return f"{sweep}t{index}r{run}" if run else f"{sweep}t{index}"


def sweep_of(job: str) -> str | None:
    """The sweep that a job is a trial of."""
    match = re.fullmatch(r"([0-9a-f]+)t\d+(r\d+)?", job) if "t" in job else None
    return match[1] if match else None


def fault(kind: FaultKind, detail: str, message: str) -> Fault:
    return Fault(
        kind=kind, detail=detail, message=message, worker=None, worker_exit_code=None, lines=[], collateral=False
    )


def outcome(exit_code: int | None = None, halted_by: HaltReason | None = None, fault: Fault | None = None) -> Outcome:
    return Outcome(exit_code=exit_code, halted_by=halted_by, fault=fault, stacks=[])
