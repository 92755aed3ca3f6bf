"""The steps of `clean`, in order. What several nodes share is cleaned by one of them."""

from __future__ import annotations

from typing import TypedDict

from spin_agent.shared.operations import operation


class OutputCount(TypedDict):
    files: int


@operation(retry=True)
def count_outputs(*, job: str) -> OutputCount:
    """How many files an isolated job had written in its own folder when it ended."""


class Step(TypedDict):
    sizes: dict[str, int]  # by job: the bytes freed, or from `inspect_jobs` the number of output files
    problems: dict[str, tuple[str, str]]  # by job: the cause and the next step


class Inspection(Step):
    agents: list[str]  # the versions of the agent that the node runs
    home: str  # equal for nodes that share their home
    workspace: str  # equal for nodes that share the workspace


@operation(retry=True)
def inspect_jobs(*, jobs: list[str], workdir: str, count_outputs: bool) -> Inspection:
    """Check that the jobs can be removed."""


@operation(retry=True)
def empty_jobs(*, jobs: list[str], needed: list[str]) -> Step:
    """Remove the jobs' logs and isolated folders, except the folders that are `needed` by other jobs."""


@operation(retry=True)
def remove_jobs(*, jobs: list[str]) -> Step:
    """Remove the jobs' records."""


class Freed(TypedDict):
    freed: int  # bytes


@operation(retry=True)
def remove_leftovers(*, workdir: str, older_than: float) -> Freed:
    """Remove what is this node's own: its agent's log, the records of jobs that never started, and staged files."""


@operation(retry=True)
def remove_agents(*, in_use: dict[str, list[str]]) -> Freed:
    """Remove old versions of the agent. `in_use` has the nodes of this home that answered, with what each runs."""


class CopyUsers(TypedDict):
    nodes: list[str]


@operation(retry=True)
def copy_users(*, workdir: str) -> CopyUsers:
    """Name the members of the isolated folders that belong to no job in this home."""


class RemovedCopies(Freed):
    strays: list[str]  # folders that belong to no job, kept because they hold outputs


@operation(retry=True)
def remove_copies(*, workdir: str, older_than: float, needed: list[str], asked: list[str]) -> RemovedCopies:
    """Remove the isolated folders that belong to no job. `asked` are those of their users that answered."""
