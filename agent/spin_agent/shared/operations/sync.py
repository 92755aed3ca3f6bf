"""Push, copy, pull and ls.

A push or a copy is `stage` on every node, then `put` or `fetch` until nothing is missing, then `apply` on every node.
Its state belongs to one connection, so none of its requests is repeated: the controller begins the transfer again.
`token` is random, and names one transfer or one offer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Mapping, Sequence, TypedDict

from spin_agent.shared.operations import operation

if TYPE_CHECKING:
    from spin_agent.shared.jobs import Contact
    from spin_agent.shared.manifest import Signature

FileKind = Literal["file", "folder", "link", "other"]
BEING_WRITTEN = "it is being written"  # why `offer` skips a file that is worth asking for again
KEPT_OPEN = 256  # files of one offer. An open file stays whole when a newer checkpoint is renamed over it


class Delta(TypedDict):
    """How a manifest differs from the snapshot `base`."""

    base: str
    changed: Mapping[str, Sequence[object]]
    removed: list[str]


class Planned(TypedDict):
    """What a node would do to its workspace."""

    workspace: str
    changed: int
    write: list[str]  # only in a dry run
    delete: list[str]
    kept: list[str]  # changed only on the node, and left so
    conflicts: dict[str, str]  # each path, and why
    dropped: list[str]  # no longer in the manifest, and not released
    other_owner: str | None
    missing_bytes: int
    idle: bool  # `apply` would change nothing


class Reserved(TypedDict):
    shared_with: str | None  # the node that has the same disk, and does the work


class Staged(Reserved):
    plan: Planned | None  # None if the disk is shared, or if the node needs the whole manifest
    running_jobs: list[str]  # those that see what is pushed


class Applied(TypedDict):
    moved: list[str]
    aside: str | None  # the folder that they were moved to


class SmallPush(TypedDict):
    """A whole push that travels inside another request, with its chunks as that request's payload."""

    token: str
    owner: str
    snapshot: str
    delta: Delta | None  # None if nothing has changed since the last push
    released: list[str]


class SmallPushResult(Staged, Applied):
    pass


class Fetched(TypedDict):
    fetched: bool


class Missing(TypedDict):
    chunks: Sequence[tuple[str, int]]  # digest and size


class Progress(TypedDict):
    missing_bytes: int


class FileList(TypedDict):
    folder: str
    files: list[tuple[str, FileKind, Signature]]
    matched: list[str]  # those of the requested paths that exist
    lacks_code: bool  # they name an ended job's source files, and the disk is too full to put those back


class Fingerprints(TypedDict):
    fingerprints: dict[str, str]


class Offered(TypedDict):
    payload: bytes  # the compressed manifest
    signatures: dict[str, Signature]
    skipped: dict[str, str]  # each path, and why


class Chunks(TypedDict):
    payload: bytes  # a pack
    absent: list[str]
    more: bool  # some absent ones may yet arrive


@operation(retry=False)
def prescan(*, workdir: str, token: str) -> None:
    """Start to check the workspace, while the controller still reads the project."""


@operation(retry=False)
def reserve(*, workdir: str, token: str, owner: str, wait: float) -> Reserved:
    """Take the workspace's transfer lock, waiting up to `wait` seconds."""


@operation(retry=False)
def give_manifest(*, payload: bytes) -> None: ...


@operation(retry=False)
def fetch_manifest(*, pem: str, sources: list[Contact], token: str) -> Fetched: ...


@operation(retry=False)
def stage(
    *,
    workdir: str,
    token: str,
    owner: str,
    snapshot: str,
    delta: Delta | None,
    released: list[str],
    copy: bool,
    force: bool,
    dry_run: bool,
    payload: bytes = b"",
) -> Staged:
    """Lock, plan, and stage the content that is at hand. `released` paths have left the manifest, but are to stay."""


@operation(retry=False)
def missing() -> Missing: ...


@operation(retry=False)
def put(*, payload: bytes) -> None: ...


@operation(retry=False)
def fetch(*, pem: str, sources: list[Contact], token: str) -> Progress:
    """Get missing chunks from other nodes, trying them in order."""


@operation(retry=False)
def expect() -> None:
    """Say that more content is on its way, so that nodes which fetch from this one wait for it."""


@operation(retry=False)
def progress() -> Progress: ...


@operation(retry=False)
def apply() -> Applied: ...


@operation(retry=False)
def release(*, token: str) -> None: ...


@operation(retry=True)
def list_files(*, workdir: str, job: str | None, paths: Sequence[str], recursive: bool) -> FileList: ...


@operation(retry=True)
def fingerprints(*, workdir: str, job: str | None, paths: Sequence[str]) -> Fingerprints:
    """Summarise files and folders cheaply. Where two nodes' fingerprints differ, so does their content."""


@operation(retry=True)
def outputs(*, workdir: str, job: str | None, shared: Sequence[str]) -> FileList:
    """List what jobs have written."""


@operation(retry=False)
def offer(*, workdir: str, job: str | None, paths: list[str], links: list[str], token: str, live: bool) -> Offered:
    """Describe one whole version of each file, and serve its chunks under `token` until the next offer."""


@operation(retry=False)
def chunks(*, token: str, digests: Sequence[str], deflate: bool) -> Chunks: ...


@operation(retry=False)
def withdraw() -> None:
    """End the offer."""
