"""What configuration means once it is read and checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Warm = bool | tuple[str, ...]  # whether jobs start warm, or the packages to load ahead for them


class Project(NamedTuple):
    """The local folder that is pushed to the nodes."""

    root: Path
    name: str
    subdir: str = ""  # the current folder, relative to the root; commands run in the same folder on the nodes


@dataclass(frozen=True)
class Node:
    """One machine of a set, and how to log in to it."""

    name: str
    host: str
    user: str | None = None
    port: int | None = None
    address: str | None = None  # where peers reach it; found by test if None
    slots: int | None = None  # processes per node, from a hostfile


@dataclass(frozen=True)
class Setup:
    """A command that prepares a workspace. It runs again when one of the files in `when` changes."""

    run: str
    when: tuple[str, ...] = ()


@dataclass(frozen=True)
class Task:
    """A named command from spin.yaml."""

    run: str
    nodes: str | None = None  # None: those of the task that needs it, else the first
    needs: tuple[str, ...] = ()
    gpus: int = 0
    max_gpus: int = 0  # like `gpus`, but a node that has fewer gives what it has
    timeout: float | None = None
    restarts: int = 0
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    optional_secrets: tuple[str, ...] = ()
    checkpoints: tuple[str, ...] = ()
    warm: Warm | None = None  # None: as for the set


@dataclass(frozen=True)
class SetConfig:
    """A set of nodes, with the defaults from the top of spin.yaml filled in."""

    name: str
    nodes: tuple[Node, ...]
    spares: tuple[Node, ...] = ()
    transport: str | None = None  # None: openssh, or asyncssh where there is no ssh binary
    identity: str | None = None
    jump: str | None = None
    python: str = "python3"
    workdir: str = "~/spin/{project}"
    peer_ports: tuple[int, int] | None = None  # both ends included
    selector: str | None = None  # this and the next three: which pods, for `kubernetes`
    namespace: str | None = None
    context: str | None = None
    container: str | None = None
    job: str | None = None  # the allocation's id or name, for `slurm`
    resource_id: str | None = None  # the id of the StatefulSet or allocation that `create` obtained
    command: tuple[str, ...] = ()
    activate: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    setup: Setup | None = None
    secrets: tuple[str, ...] = ()
    tasks: Mapping[str, Task] = field(default_factory=dict)
    shared: tuple[str, ...] = ("data", ".venv")
    on_end: str | None = None
    lost_after: float = 12.0  # seconds of silence after which a spare that stands ready takes over
    log_limit: int = 1 << 30  # bytes of output kept per node and attempt
    source: Path | None = None  # the file that defines the set; None for the built-in `local`
    shared_folders: tuple[str, ...] = ()  # those of `shared` that were written with a final slash
    warnings: tuple[str, ...] = ()  # about what is valid, but may not be what was meant
    made: str | None = field(default=None, repr=False, compare=False)  # the old name of `resource_id`
    silence_limit: float = 300.0  # seconds of silence after which a node is lost with no spare ready
    rejoin_within: float = 3600.0  # seconds for which a job with restarts left waits for a lost node
    start_at_boot: bool = False
    checkpoints: tuple[str, ...] = ()
    worker_hook: bool = True
    warm: Warm = False
    metrics: tuple[str, ...] = ()  # patterns, each as NAME=REGEX

    def __post_init__(self) -> None:
        value = self.resource_id or self.made
        for name in ("resource_id", "made"):
            object.__setattr__(self, name, value)
