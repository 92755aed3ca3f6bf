"""Deciding whether a Python process is one of the job's ranks, and which.

Children inherit RANK, so it cannot tell a rank from its data loaders and helpers. A process that registers therefore
leaves a `Claim` in its environment. A descendant is a rank only if it is given other rank variables, or makes a
process group, while the claimant has no group of its own.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Mapping, Sequence

CLAIM = "SPIN_WORKER"
_RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
)
_LAUNCHERS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds", "fabric", "torchx")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.", "deepspeed.launcher.")


class Identity:
    def __init__(
        self, source: str, rank: int, local_rank: int | None, world_size: int | None, is_launcher: bool = False
    ) -> None:
        self.source = source  # how the rank is known: "launcher", "group" or "alone"
        self.rank = rank
        self.local_rank = local_rank
        self.world_size = world_size
        self.is_launcher = is_launcher


class Claim:
    def __init__(self, pid: int, has_group: bool, variables: str) -> None:
        self.pid = pid
        self.has_group = has_group
        self.variables = variables  # the claimant's, as `rank_variables` writes them

    @classmethod
    def inherited(cls, env: Mapping[str, str], own_pid: int) -> Claim | None:
        """The nearest registered ancestor's claim. A process that has called exec finds its own, which is none."""
        if CLAIM not in env:
            return None
        pid, has_group, variables = env[CLAIM].split(":", 2)
        return None if int(pid) == own_pid else cls(int(pid), has_group == "1", variables)

    def __str__(self) -> str:
        return f"{self.pid}:{self.has_group:d}:{self.variables}"


def rank_variables(env: Mapping[str, str]) -> str:
    return ",".join(env.get(name, "") for names in _RANK_VARIABLES for name in names[:2])


def at_start(env: Mapping[str, str], arguments: Sequence[str], above: Claim | None) -> Identity | None:
    """Who a Python is that has just started with these arguments, or None if it is neither rank nor launcher."""
    if any(word.startswith("from multiprocessing.") for word in arguments):
        return None
    if _is_launcher(arguments):
        return Identity("alone", int(env["SPIN_NODE_RANK"]), None, None, is_launcher=True)
    if above is None:
        return _from_launcher(env) or Identity("alone", int(env["SPIN_NODE_RANK"]), None, None)
    return None if above.has_group or above.variables == rank_variables(env) else _from_launcher(env)


def in_group(
    env: Mapping[str, str], known: Identity | None, above: Claim | None, rank: int, size: int
) -> Identity | None:
    """Who a process is that joins a default process group as `rank` of `size`."""
    if known is None and above and above.has_group:  # a rank's helper, such as one that saves checkpoints
        return None
    if known and known.source == "launcher" and known.world_size not in (None, size):  # a group of only some ranks
        return known
    if known and known.source == "launcher":
        return Identity("launcher", rank, known.local_rank, size)
    local_rank = _spawn_index()
    return Identity("group", rank, _number(env, "LOCAL_RANK") if local_rank is None else local_rank, size)


def own_arguments() -> list[str]:
    """This Python's arguments, with the module after -m and the code after -c, which sys.argv leaves out."""
    if hasattr(sys, "orig_argv"):
        return list(sys.orig_argv[1:])
    try:
        with open("/proc/self/cmdline", "rb") as file:
            return os.fsdecode(file.read()).split("\0")[1:-1]
    except OSError:
        return list(sys.argv)


def _is_launcher(arguments: Sequence[str]) -> bool:
    words = zip(["", *arguments], arguments)
    program = next((word for before, word in words if not word.startswith("-") and before not in ("-X", "-W")), "")
    return os.path.basename(program) in _LAUNCHERS or program.startswith(_LAUNCHER_MODULES)


def _from_launcher(env: Mapping[str, str]) -> Identity | None:
    for names in _RANK_VARIABLES:
        rank, local_rank, size = (_number(env, name) for name in names)
        if rank is not None:
            return Identity("launcher", rank, local_rank, size)
    # Lightning sets no RANK. Its first process is local rank 0, and starts the node's others.
    local_rank, node, size = (_number(env, name) for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"))
    if local_rank and size:
        return Identity("launcher", (node or 0) * (size // int(env["SPIN_NNODES"])) + local_rank, local_rank, size)
    return None


def _spawn_index() -> int | None:
    """The number that torch.multiprocessing.spawn gave this process."""
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code.co_name == "_wrap" and frame.f_globals.get("__name__") == "torch.multiprocessing.spawn":
            return frame.f_locals.get("i")
        frame = frame.f_back
    return None


def _number(env: Mapping[str, str], name: str) -> int | None:
    return int(env[name]) if env.get(name, "").isdecimal() else None
