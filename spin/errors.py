"""Every error says where (nodes), what (cause) and what to do (next step), and owns its exit code."""

from __future__ import annotations

from collections.abc import Iterable


class SpinError(Exception):
    exit_code = 1

    def __init__(self, cause: str, next_step: str = "", *, nodes: Iterable[str] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.nodes = tuple(nodes)

    def __str__(self) -> str:
        where = f"{', '.join(self.nodes)}: " if self.nodes else ""
        return f"{where}{self.cause.rstrip('.')}. {self.next_step}" if self.next_step else where + self.cause


class UsageError(SpinError):
    """Bad arguments or configuration."""

    exit_code = 2
