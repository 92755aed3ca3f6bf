"""Requests about jobs that exist: listing, following, stopping and removing them."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from spin_agent.shared.jobs import HaltReason, Report, Spec, Stack
from spin_agent.shared.operations import operation

if TYPE_CHECKING:
    from spin_agent.shared.sweeps import Summary


class RunningJob(TypedDict):
    id: str
    name: str | None
    isolated: bool
    queued: bool


class Running(TypedDict):
    jobs: list[RunningJob]


@operation(retry=True)
def running() -> Running:
    """The jobs of any project that are running or queued on the node."""


class Listing(TypedDict):
    reports: dict[str, Report]  # by job
    specs: dict[str, Spec]  # of the jobs whose report is full
    sweeps: dict[str, tuple[Spec, Summary]]
    unreadable: list[str]  # why some records could not be read


class Search(TypedDict):
    reference: str | None  # as a user names a job; None for the owner's latest
    owner: str


@operation(retry=True)
def list_jobs(*, project: str, only: list[str] | None, full: bool, search: Search | None = None) -> Listing:
    """The project's jobs and sweeps, or `only` some, or those that a search may mean. Trials come only by their ids.

    Unless `full`, only a job's first rank gives a full report.
    """


@operation(retry=True)
def await_job(*, job: str, wait: float, full: bool) -> Report:
    """Answer once the job is over on the node or waits for something else, or after `wait` seconds."""


class Cursor(TypedDict):
    """A place in a node's output. Only the agent looks inside."""

    attempt: int
    offsets: dict[str, int]  # by stream; one that is not listed is at its start


SHARED = -1  # the stream of all that is not a rank's own, such as the launcher's output. The others are named by rank


@operation(retry=True)
def seek_log(*, job: str, tail: int | None, since: float | None, ranks: list[list[int]] | None = None) -> Cursor:
    """Where the last `tail` lines begin, or those written `since` a time on the node's clock; whichever is later.

    `ranks` are [first, last] ranges. If they are given, `tail` counts for each rank.
    """


class Output(TypedDict):
    attempt: int
    payload: bytes
    # The payload's parts, in order: (stream, when it was written or 0, size). A negative size is of dropped output.
    spans: list[tuple[int, float, int]]
    ranks: list[int]  # those that have a stream of their own
    shared_rank: int | None  # the rank that the shared stream belongs to, as with a lone script
    next: Cursor
    more: bool  # more output is waiting
    final: Report | None  # once the job is over on the node, and this is the last of its output


@operation(retry=True)
def read_log(
    *,
    job: str,
    cursor: Cursor,
    ranks: list[list[int]] | None = None,
    wait: float = 0.0,
    linger: float = 0.0,
    typing: bool = False,
) -> Output:
    """The output from a cursor on, or only that of some `ranks`. If there is none, wait up to `wait` seconds for some.

    First wait up to `linger` seconds for the job to end, so that one reply tells all about a short job. Such a
    request may be sent together with the job's `submit`.
    `typing` says that someone at a keyboard is waiting for the echo.
    """


@operation(retry=True)
def stop(*, job: str, reason: HaltReason, grace: float | None, lost: list[str]) -> None:
    """Ask the job to end, without waiting for it. `lost` are the members of an unlinked job that do not answer."""


@operation(retry=True)
def witness(*, job: str) -> None:
    """The controller saw this half of an even split and not the other, which breaks their tie."""


class Stacks(TypedDict):
    stacks: list[Stack]


@operation(retry=True)
def stacks(*, job: str) -> Stacks: ...
