"""Bringing an earlier job's checkpoints to the nodes of a new one, before it is submitted.

The nodes that may hold something are surveyed, and then offer their parts. Each new rank goes through `begin_resume`,
`fetch_resume` or `put_resume` until nothing is missing, and `finish_resume`. That state belongs to one connection.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence, TypedDict

from spin_agent.shared.operations import operation

if TYPE_CHECKING:
    from spin_agent.shared.jobs import Contact, Spec
    from spin_agent.shared.operations.sync import Applied, Missing, Offered, Progress


class Origin(TypedDict):
    """Where the checkpoints are, on any node."""

    workdir: str
    folder: str | None  # an isolated job's; None for the workspace
    spec: Spec | None  # the job that kept saves there, if any
    paths: list[str]


class StoredSave(TypedDict):
    order: list[Any]  # the highest is the newest; empty if the node holds only chunks
    merged: bool  # its job ended in order, so the files on disk count


class Survey(TypedDict):
    stored: StoredSave | None
    files: dict[str, int]  # what jobs wrote under the paths, and when (nanoseconds)


class StoredFiles(TypedDict):
    payload: bytes  # the compressed manifest
    times: dict[str, int]


@operation(retry=True)
def survey_checkpoints(*, origin: Origin) -> Survey: ...


@operation(retry=True)
def stored_files(*, origin: Origin, rank: int) -> StoredFiles:
    """What that rank should have, by the last whole save that this node knows."""


@operation(retry=False)
def offer_checkpoints(*, origin: Origin, files: list[str], token: str) -> Offered:
    """Describe these files, and serve their chunks and those of the stored save under `token`."""


@operation(retry=False)
def begin_resume(*, origin: Origin, paths: Sequence[str], folder: str | None, payload: bytes) -> Progress:
    """Stage the manifest in `payload` from what is at hand: for the workspace, or for the isolated `folder` to come."""


@operation(retry=False)
def fetch_resume(*, pem: str, sources: list[Contact], token: str) -> Progress: ...


@operation(retry=False)
def missing_resume() -> Missing: ...


@operation(retry=False)
def resume_progress() -> Progress: ...


@operation(retry=False)
def put_resume(*, payload: bytes) -> None: ...


@operation(retry=False)
def finish_resume(*, times: dict[str, int]) -> Applied:
    """Make the paths hold exactly the manifest. Whatever else jobs wrote there is moved aside."""


@operation(retry=True)
def end_resume(*, workdir: str, unused: str | None) -> None:
    """End the offer and any transfer. Remove what was brought for the folder `unused` and is still staged."""
