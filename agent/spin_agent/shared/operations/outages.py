"""What a controller can do for a job in an outage. None of these is sent while all is well."""

from __future__ import annotations

from typing import TypedDict

from spin_agent.shared.jobs import Contact, NodeParams, Report, Spec, Verdict
from spin_agent.shared.operations import operation


class Whereabouts(TypedDict):
    """Where a member is, if that is not where the job first knew it."""

    contact: Contact
    master_address: str


class Supplies(TypedDict):
    """What a member keeps only in memory."""

    secrets: dict[str, str]
    base_env: dict[str, str] | None


class Advice(TypedDict):
    attempt: int  # the latest that any member knows
    unreachable: list[str]  # the members that do not answer the controller, or no longer have the job
    following: bool  # whether the controller will keep saying so, until `unfollow`
    verdict: Verdict | None  # of a member that has finished
    moved: dict[str, Whereabouts]
    supplies: Supplies | None


class Advised(TypedDict):
    report: Report
    moved: Whereabouts | None


@operation(retry=True)
def advise(*, job: str, advice: Advice, full: bool) -> Advised:
    """Tell a member what the controller knows. If that should change its report, wait a moment for the change."""


@operation(retry=True)
def unfollow(*, job: str) -> None:
    """The controller leaves by choice, so its silence is no sign of an outage."""


class Invitation(TypedDict):
    pem: str  # the job's own, since the set's may have been renewed
    contacts: dict[str, Contact]
    master_addresses: dict[str, str]
    waited: float
    elapsed: float  # seconds since the job started


@operation(retry=True)
def invite(*, job: str) -> Invitation:
    """Ask a member for what another needs to join the job."""


class Admitted(TypedDict):
    warnings: list[str]


@operation(retry=True)
def admit(*, spec: Spec, params: NodeParams, invitation: Invitation) -> Admitted:
    """Give a running job to a member that lost its disk, or was away at the start. It fetches the code from a peer."""


class BootEntry(TypedDict):
    removed: bool


@operation(retry=True)
def remove_boot_entry(*, base_env: dict[str, str] | None) -> BootEntry:
    """Undo `start_at_boot`."""
