"""Requests about sweeps, and about jobs that are queued for any nodes. A controller makes each of all the members."""

from __future__ import annotations

from typing import Sequence, TypedDict

from spin_agent.shared.jobs import Contact, NodeParams, Spec
from spin_agent.shared.operations import operation
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.sweeps import Code, Definition, Factor, Halving, Order, TrialRecord


class Prepared(TypedDict):
    devices: list[str]  # the GPUs, or else the turns, that trials can have on the node
    shortage: tuple[str, str] | None  # why they are too few for a trial, and the next step
    unseen: list[str]  # the workspace's outputs that trials will not see
    warnings: list[str]


@operation(retry=True)
def prepare_sweep(*, example: Spec, params: NodeParams) -> Prepared:
    """Freeze the code, and check that a trial such as this one could start. Its id is the sweep's."""


@operation(retry=True)
def open_sweep(*, definition: Definition, params: NodeParams, devices: list[str], contacts: dict[str, Contact]) -> None:
    """Store the sweep, and start to take its trials."""


@operation(retry=True)
def abandon_sweep(*, sweep: str, workdir: str) -> None:
    """Undo `prepare_sweep`, or stop a sweep that could not be given to all its nodes."""


class Resumed(TypedDict):
    contact: Contact | None


@operation(retry=True)
def resume_sweep(*, sweep: str, contacts: dict[str, Contact], supplies: Supplies | None) -> Resumed:
    """Have the node listen to the other members again, and tell it what it may have lost."""


@operation(retry=True)
def freeze_for_sweep(*, sweep: str, code: Code) -> None:
    """Freeze newer code, for a retry."""


@operation(retry=True)
def order_sweep(*, sweep: str, order: Order) -> None:
    """Stop the sweep or retry its failed trials, without waiting for it."""


@operation(retry=True)
def await_sweep(*, sweep: str, wait: float) -> None:
    """Answer once it is at rest, or after `wait` seconds."""


class Trials(TypedDict):
    factors: Sequence[Factor]
    halving: Halving | None
    trials: list[TrialRecord]  # those that run or have a result


@operation(retry=True)
def read_trials(*, sweep: str, only: int | None = None) -> Trials:
    """With `only`, the record of one trial, and no parameters."""


class Removal(TypedDict):
    freed: int
    has_outputs: bool


@operation(retry=True)
def empty_sweep(*, sweep: str, workdir: str, only_look: bool) -> Removal:
    """Remove the trials' jobs and folders, and the frozen code. With `only_look`, say whether they hold outputs."""


@operation(retry=True)
def remove_sweep(*, sweep: str) -> Removal:
    """Remove the record of a sweep that has been emptied on all its nodes."""
