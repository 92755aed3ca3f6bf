"""What stand-ins, parents and the pool send each other over wire.py.

A job's Python never imports this, since `typing` would slow its start.
"""

from __future__ import annotations

from typing import Any, Literal, Sequence, TypedDict


class Interpreter(TypedDict):
    """How a parent must be started, for its forks to pass for this Python."""

    executable: str
    options: list[str]
    path: list[str]  # without the project's folders
    variables: list[tuple[str, str]]  # those that Python reads at its start
    processors: list[int]
    stack: tuple[int, int]


class Process(TypedDict):
    """A Python that has just been started for a job."""

    job: str
    attempt: str
    pid: int
    is_launcher: bool
    interpreter: Interpreter
    confinement: dict[str, str]
    env: dict[str, str]  # without secrets
    secrets: list[str]  # their names
    workspace: str
    cwd: str
    kind: Literal["-m", "-c", "file"]
    target: str  # the module, code or file to run


class Offer(TypedDict):
    """The parent that the pool has chosen for a process."""

    parent: str  # its socket
    program: tuple[Any, ...]  # the pool's own description, which comes back with each report
    stated: list[str]  # the packages under `warm:`
    left_out: list[str]  # modules that the parent cannot hold


class Choice(TypedDict):
    """The pool's answer to a process."""

    offer: Offer | None
    is_ready: bool  # if not, the process runs cold, and the parent learns from it
    notes: list[str]  # for the job's log


class Refusal(TypedDict):
    """Why a parent does not take a process's work."""

    reason: str
    is_outdated: bool  # whether the parent is at fault, and must be replaced


class Work(TypedDict):
    """What a stand-in hands over to a parent: all that a fork needs to take its place."""

    process: Process
    offer: Offer
    command: bytes  # as in /proc/PID/cmdline
    name: bytes
    env: dict[str, str]
    argv: list[str]
    path: list[str]
    modules: list[str]
    umask: int
    limits: dict[int, tuple[int, int]]
    niceness: int
    ignored: list[int]  # signals
    blocked: list[int]
    leads_group: bool
    descriptors: list[int]
    forked: str  # the value of wire.FORKED, which the fork fills in


class Import(TypedDict):
    """One import for a parent to repeat. These are the arguments of `Step`."""

    name: str
    env: dict[str, str]
    secrets: list[str]
    changed: Sequence[str]
    late: Sequence[str]
