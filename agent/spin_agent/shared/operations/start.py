"""Starting a job: one `submit` to each of its members, whose agents then agree among themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence, TypedDict

from spin_agent.shared.jobs import Contact, NodeParams, Spec
from spin_agent.shared.operations import operation

if TYPE_CHECKING:
    from spin_agent.shared.operations.outages import Supplies
    from spin_agent.shared.operations.sync import SmallPush, SmallPushResult

# The codes of two errors that `submit` can end in.
OUTDATED = "outdated"  # something that the controller assumed does not hold; nothing has run on any node
CALLED_OFF = "called-off"  # the job could not start on another node


class Setup(TypedDict):
    run: str
    when: Sequence[str]


class Preflight(TypedDict):
    workspace: str
    snapshot: str | None
    defect: str | None  # why the files are not that snapshot
    needs_setup: bool
    in_use_by: list[str]  # the jobs that `setup` would disturb


class Assumed(TypedDict):
    """What a controller that skipped the preflight takes for granted, beside the snapshot in the spec."""

    contact: Contact | None  # this node's, as it was when routes were tested
    setup: Setup | None  # is not due


class Submission(TypedDict):
    spec: Spec
    params: NodeParams
    shared_folders: Sequence[str]
    contacts: dict[str, Contact]  # for the leader, all the others' agents; for those, the leader's
    assumed: Assumed | None
    push: SmallPush | None  # to apply first; its content is the payload


class Accepted(TypedDict):
    unseen: list[str]  # the workspace's outputs that an isolated job will not see
    warnings: list[str]  # about this node
    mismatch: str | None  # from the leader: why the command's launcher will not span the nodes
    pushed: SmallPushResult | None


class Notices(TypedDict):
    notices: dict[str, Any]  # what each holds is between the agents


class Load(TypedDict):
    jobs: int
    gpus: int
    gpus_wanted: int  # in use or waited for


class Port(TypedDict):
    port: int


@operation(retry=True)
def preflight(*, workdir: str, setup: Setup | None = None) -> Preflight:
    """Say what a workspace holds."""


@operation(retry=True)
def submit(*, submission: Submission, payload: bytes = b"") -> Accepted:
    """Return once the job has started on all its nodes, or is queued on all. The job's id makes it take effect once."""


@operation(retry=True)
def abandon(*, job: str, workdir: str) -> None:
    """Undo a `submit`, whether it is still to arrive, under way or done."""


@operation(retry=True)
def resupply(*, supplies: dict[str, Supplies]) -> None:
    """Give queued jobs and sweeps what they lost with their last agent."""


@operation(retry=True)
def await_notices(*, job: str, known: list[str]) -> Notices:
    """For nodes that cannot reach each other: wait a moment for what this one has to tell the others."""


@operation(retry=True)
def relay_notices(*, job: str, member: str, notices: dict[str, Any]) -> None:
    """For nodes that cannot reach each other: take what another member has to tell."""


@operation(retry=True)
def load(
    *, workdir: str, base_env: dict[str, str] | None, activate: str | None, env: dict[str, str], of_gpus: bool
) -> Load:
    """Say how busy the node is. The GPUs are those that a job with this environment would see."""


@operation(retry=True)
def master_port(*, ports: Sequence[int] | None) -> Port:
    """Choose a free port for a rank 0."""
