"""Every error says where (nodes), what (cause) and what to do (next step), and owns its exit code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_LONGEST_COMPLAINT = 700


class SpinError(Exception):
    exit_code = 1

    def __init__(self, cause: str, next_step: str = "", *, nodes: Iterable[str] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.nodes = tuple(nodes)

    @property
    def explanation(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.next_step}" if self.next_step else self.cause

    def __str__(self) -> str:
        return f"{', '.join(self.nodes)}: {self.explanation}" if self.nodes else self.explanation


class UsageError(SpinError):
    """Bad arguments or configuration."""

    exit_code = 2

    def __init__(self, cause: str, next_step: str = "", *, nodes: Iterable[str] = ()) -> None:
        if len(cause) > _LONGEST_COMPLAINT:  # it quotes the input, which may be a whole file given by mistake
            cause = f"{cause[: _LONGEST_COMPLAINT - 200]} [...] {cause[-193:]}"
        super().__init__(cause, next_step, nodes=nodes)


class Unreachable(SpinError):
    """No connection to a node could be made."""


class ConnectionLost(Unreachable):
    """A connection broke. The request may or may not have taken effect."""


class Gone(Unreachable):
    """A node has been given back, or its connections closed for good, so trying again is pointless."""


class Refused(SpinError):
    """A node's agent could not do what was asked. `code` says why, for programs."""

    def __init__(self, cause: str, next_step: str, code: str, *, nodes: Iterable[str]) -> None:
        super().__init__(cause, next_step, nodes=nodes)
        self.code = code


class Conflict(SpinError):
    """Going on would overwrite bytes that Spin did not write."""


class StartError(SpinError):
    """The job did not start, on any node."""

    exit_code = 125


class MissingProgram(StartError):
    exit_code = 127


class StillRunning(SpinError):
    """A wait ran out before the job ended."""


class Several(SpinError):
    """Different things went wrong on different nodes."""

    def __init__(self, errors: Sequence[SpinError]) -> None:
        super().__init__(errors[0].cause, errors[0].next_step, nodes=[node for one in errors for node in one.nodes])
        self.errors = tuple(errors)
        self.exit_code = errors[0].exit_code

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def flatten(error: SpinError) -> tuple[SpinError, ...]:
    return error.errors if isinstance(error, Several) else (error,)


def combine(errors: Iterable[SpinError]) -> SpinError:
    """Make one error of many, with each cause said once for all the nodes that share it."""
    by_cause: dict[tuple[str, str], SpinError] = {}
    for error in (one for group in errors for one in flatten(group)):
        first = by_cause.setdefault((error.cause, error.next_step), error)
        first.nodes = tuple(dict.fromkeys([*first.nodes, *error.nodes]))
    distinct = list(by_cause.values())
    return distinct[0] if len(distinct) == 1 else Several(distinct)


def name_some(items: Iterable[str], most: int = 5) -> str:
    names = list(items)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
