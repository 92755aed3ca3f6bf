"""What a job is asked to be, checked before any node is contacted."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from spin.config import SetConfig, Task, check_env_name
from spin.config.arguments import Duration, NodeChoice
from spin.config.scalars import check_module_name
from spin.errors import UsageError
from spin_agent.shared.jobs import Role, Spec

_EMPTIED = r"(?<!\S)--(nnodes|node[-_]rank|nproc[-_]per[-_]node|master[-_](addr|port)|rdzv[-_]endpoint)=(:\d*)?(?!\S)"


class RunSettings(TypedDict, total=False):
    """The options of `run` and `task`, named after their flags."""

    nodes: NodeChoice  # also "all" and "any[:N]"; by default the first node
    name: str | None
    push: bool
    env: Mapping[str, str] | None
    secrets: Sequence[str]
    timeout: Duration | None
    grace: Duration | None
    keep_going: bool
    torch_env: bool
    literal: bool
    isolate: bool
    from_job: str | None
    restarts: int | None
    stall_timeout: Duration | None
    hang_timeout: Duration | None
    checkpoints: Sequence[str]  # paths, from the current folder
    gpus: int | None
    queue: bool
    force: bool
    warm: bool | Sequence[str] | None  # a list names the packages to load ahead
    terminal: tuple[int, int] | None  # rows and columns


@dataclass(frozen=True, eq=False, repr=False)  # a repr would show the secrets
class RunOptions:
    command: Sequence[str]
    name: str | None = None
    role: Role = "job"
    task: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    grace: float = 30.0
    keep_going: bool = False
    torch_env: bool = True
    literal: bool = False
    isolate: bool = False
    folder: str | None = None  # the isolated copy to share; by default one of the job's own
    from_job: str | None = None
    snapshot: str | None = None  # the one that the nodes must hold; by default any that they agree on
    restarts: int = 0
    stall_timeout: float | None = None
    hang_timeout: float | None = None
    checkpoints: Sequence[str] = ()  # from the project's root
    checkpoints_optional: bool = False  # as in the spec
    carried: Sequence[str] = ()  # those that have been brought from other nodes
    warm: Sequence[str] | None = None  # as in the spec
    gpus: int = 0
    gpus_optional: bool = False
    per_node: int = 0  # as in the spec
    waits: bool = False  # for GPUs or its turn, rather than failing
    needs: Sequence[Spec] = ()
    force: bool = False  # run `setup` even under a running job
    terminal: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_command(self.command, self.env)
        if not self.literal and (emptied := re.search(_EMPTIED, " ".join(self.command))):
            raise UsageError(
                f"{emptied[0]} has no value: your own shell has replaced the variable",
                "Put it in single quotes, as in '--nnodes=$SPIN_NNODES', or leave it out: torchrun needs no flags.",
            )
        if self.name is not None and not (0 < len(self.name) <= 128 and self.name.isprintable()):
            raise UsageError(f"{self.name!r} cannot name a job", "Use up to 128 printable characters.")
        if min(self.restarts, self.grace, self.gpus) < 0:
            raise UsageError("restarts, grace and gpus cannot be negative")
        if self.gpus and not self.gpus_optional and "CUDA_VISIBLE_DEVICES" in self.env:
            raise UsageError("--gpus sets CUDA_VISIBLE_DEVICES itself", "Give one or the other.")
        if self.terminal and (self.waits or self.restarts):
            raise UsageError("a job with a terminal can neither queue nor restart", "Leave out -it.")
        if any(limit is not None and limit <= 0 for limit in (self.timeout, self.stall_timeout, self.hang_timeout)):
            raise UsageError("a timeout must be longer than 0", "Leave it out for no limit.")


def warm_packages(asked: bool | Sequence[str] | None, task: Task, config: SetConfig) -> Sequence[str] | None:
    """The spec's `warm`. The flag wins over the task and that over the set, but a plain yes keeps their names."""
    if isinstance(asked, str):
        raise UsageError("`warm` is true, false or a list of packages, not one text")
    choices = [choice for choice in (asked, task.warm, config.warm) if choice is not None]
    if choices[0] is False:
        return None
    if not config.worker_hook:
        raise UsageError("a warm start needs Spin's hook in the job's Python", "Remove `worker_hook: false`.")
    return next(([*map(check_module_name, choice)] for choice in choices if not isinstance(choice, bool)), [])


def check_command(command: Sequence[str], env: Mapping[str, str]) -> None:
    if isinstance(command, str):
        raise UsageError("a command is a list of arguments, not shell text", "For a shell, pass ['sh', '-c', text].")
    if not command or not command[0]:
        raise UsageError("there is no command", "Put it after `--`.")
    for name in env:
        check_env_name(name)
    if any(not isinstance(text, str) or "\0" in text for text in (*command, *env.values())):
        raise UsageError("arguments and environment values must be strings with no NUL in them")
