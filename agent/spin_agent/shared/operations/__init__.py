"""Every request that a controller can make of an agent, with its arguments and its reply. One module for each area.

    @operation(retry=True)
    def stacks(*, job: str) -> Stacks: ...                  # declared here
    connections.call(node, jobs.stacks(job=job))            # the controller asks
    jobs.stacks.served_by(self._stacks)                     # the agent answers; mypy checks both ends

`retry` says that the request may be sent again over a new connection when the old one breaks, and so before it is
known that the connection works. Arguments and replies travel as JSON, except the one called `payload`, which is bytes.
A controller and its agent are always of one version, so these may change freely.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Generic, Iterable, TypeVar

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    P = ParamSpec("P")
else:
    P = TypeVar("P")  # Python 3.8 has no ParamSpec
R = TypeVar("R")


class Request(Generic[R]):
    """One use of an operation, whose reply is an R."""

    def __init__(self, name: str, retry: bool, arguments: dict[str, Any]) -> None:
        self.name = name
        self.retry = retry
        self.payload: bytes = arguments.pop("payload", b"")
        self.arguments = arguments


class Operation(Generic[P, R]):
    def __init__(self, name: str, retry: bool) -> None:
        self.name = name
        self.retry = retry

    def __call__(self, *positional: P.args, **arguments: P.kwargs) -> Request[R]:
        """Declarations take keywords only, so there is nothing positional."""
        return Request(self.name, self.retry, arguments)

    def served_by(self, handler: Callable[P, R]) -> dict[str, Callable[..., Any]]:
        """This operation's entry in the agent's table of handlers."""
        return {self.name: handler}


def operation(*, retry: bool) -> Callable[[Callable[P, R]], Operation[P, R]]:
    return lambda declaration: Operation(declaration.__name__, retry)


def area_of(name: str, areas: Iterable[str]) -> str | None:
    """Which of these modules declares the operation."""
    for area in areas:
        if isinstance(getattr(importlib.import_module(f"{__name__}.{area}"), name, None), Operation):
            return area
    return None
