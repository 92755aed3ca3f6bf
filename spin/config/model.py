"""What configuration means once it is read and checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    subdir: str = ""  # the current folder, relative to the root; commands run in its twin on the nodes


@dataclass(frozen=True)
class Node:
    name: str
    host: str
    user: str | None = None
    port: int | None = None
    address: str | None = None  # where peers reach it; found by test if None
    slots: int | None = None  # processes per node, from a hostfile


@dataclass(frozen=True)
class SetConfig:
    name: str
    nodes: tuple[Node, ...]
    spares: tuple[Node, ...] = ()
    transport: str | None = None  # None: openssh, or asyncssh where there is no ssh binary
    identity: str | None = None
    jump: str | None = None
    python: str = "python3"
    workdir: str = "~/spin/{project}"
    peer_ports: tuple[int, int] | None = None  # both ends included
    activate: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    shared: tuple[str, ...] = ("data", ".venv")
    on_end: str | None = None
    lost_after: float = 12.0  # seconds of silence after which a node is lost
    log_limit: int = 1 << 30  # bytes of output kept per node and attempt
    source: Path | None = None  # the file that defines the set; None for the built-in `local`
