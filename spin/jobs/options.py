"""What a job is asked to be, checked before any node is contacted."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spin.config import check_env_name
from spin.errors import UsageError

_EMPTIED = r"(?<!\S)--(nnodes|node[-_]rank|nproc[-_]per[-_]node|master[-_](addr|port)|rdzv[-_]endpoint)=(:\d*)?(?!\S)"


@dataclass(frozen=True)
class RunOptions:
    command: Sequence[str]
    name: str | None
    env: Mapping[str, str]
    timeout: float | None
    grace: float
    keep_going: bool
    torch_env: bool
    literal: bool
    isolate: bool
    from_job: str | None
    restarts: int
    stall_timeout: float | None

    def __post_init__(self) -> None:
        check_command(self.command, self.env)
        if not self.literal and (emptied := re.search(_EMPTIED, " ".join(self.command))):
            raise UsageError(
                f"{emptied[0]} has no value: your own shell has replaced the variable",
                "Put it in single quotes, as in '--nnodes=$SPIN_NNODES', or leave it out: torchrun needs no flags.",
            )
        if self.name is not None and not (0 < len(self.name) <= 128 and self.name.isprintable()):
            raise UsageError(f"{self.name!r} cannot name a job", "Use up to 128 printable characters.")
        if self.restarts < 0 or self.grace < 0:
            raise UsageError("restarts and grace cannot be negative")
        if any(limit is not None and limit <= 0 for limit in (self.timeout, self.stall_timeout)):
            raise UsageError("a timeout must be longer than 0", "Leave it out for no limit.")


def check_command(command: Sequence[str], env: Mapping[str, str]) -> None:
    if isinstance(command, str):
        raise UsageError("a command is a list of arguments, not shell text", "For a shell, pass ['sh', '-c', text].")
    if not command or not command[0]:
        raise UsageError("there is no command", "Put it after `--`.")
    for name in env:
        check_env_name(name)
    if any(not isinstance(text, str) or "\0" in text for text in (*command, *env.values())):
        raise UsageError("arguments and environment values must be strings with no NUL in them")
