"""What a node knows of each of its ranks. One rank's evidence does not grow with the job."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

# A rank is "starting" until it has a process group, and "silent" while it holds the GIL or is stopped. One that has
# "raised" an exception is on its way out, where it may hang.
Condition = Literal["starting", "running", "silent", "paused", "raised", "exited"]
# What a rank has been doing since its last collective. "busy" is visible progress: it runs a model, or moves data.
# A "long-task" is a function in which ranks often spend a long time alone, such as saving or compiling.
Activity = Literal["busy", "long-task"]
Kind = Literal["hang", "mismatch", "slow"]

STANDSTILL = 0.4  # seconds without a collective after which a rank counts as standing still


class Collective(TypedDict):
    op: str
    group: str | None  # None if it is not known who else takes part: a recv, or a call seen only in a stack
    number: int | None  # counted within its group
    members: list[tuple[int, int, int]]  # the group's ranks, as the arguments of `range`
    elements: int | None  # the tensor's size, if all members must agree on it
    is_new: bool  # the rank has not made such a call lately
    has_started: bool  # on the GPU; only NCCL with timing switched on says so


class Place(TypedDict):
    """A line of the user's code."""

    file: str
    line: int
    function: str


class Timeline(TypedDict):
    """When a rank entered its collectives in the last few steps."""

    groups: list[tuple[str, int, int]]  # each group, with the first and the last number that is covered
    steps: list[list[tuple[int, int, float]]]  # (index in `groups`, number, time by the node's clock)
    # The times are instead the negated durations on the GPU, since the rank that comes last has the shortest.
    is_timed: bool


class Profile(TypedDict):
    """How a rank spent a second or so, in shares of that time."""

    places: dict[str, float]  # by file:line
    pending: float  # with a collective unfinished
    blocked: float  # inside a call of torch.distributed


class RankEvidence(TypedDict):
    rank: int
    node: str
    pid: int
    gpu: int | None
    world: int | None
    condition: Condition
    still: float  # seconds since it last entered or finished a collective
    usual_pause: float  # the longest such pause that it has come through twice
    is_recorded: bool | None  # whether torch's Flight Recorder can be read; None until it has a process group
    entered: dict[str, int]  # the number of its last collective in each group
    last: Collective | None
    waiting: Collective | None  # the oldest that is unfinished
    step: float | None  # seconds; None until its collectives repeat
    place: Place | None
    is_in_call: bool  # its Python is inside torch.distributed, so `place` is where the collective was called
    frames: list[str]  # innermost first
    activity: Activity | None
    timeline: Timeline | None
    profile: Profile | None


class Clock(NamedTuple):
    """How far a node's clock is ahead of a common one, and by how much that may be wrong."""

    offset: float = 0.0
    error: float = 0.0


class Finding(NamedTuple):
    kind: Kind
    ranks: list[int]  # empty if all wait, and none is to blame
    message: str


def unrecorded(op: str) -> Collective:
    return Collective(op=op, group=None, number=None, members=[], elements=None, is_new=False, has_started=False)
