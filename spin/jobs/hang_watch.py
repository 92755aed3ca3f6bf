"""Telling someone who follows a job that it hangs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from spin.config import Node
from spin.errors import SpinError
from spin.transport.context import Context
from spin_agent.shared.rpc import in_background

LASTED = 60.0  # seconds that a hang lasts before it is told
_FIRST_LOOK, _SHORTEST_PAUSE = 10.0, 2.0  # seconds


@contextlib.contextmanager
def warning_of_hangs(context: Context, job: str, nodes: Sequence[Node]) -> Iterator[None]:
    """Warn once of each hang. While the job moves, this costs one request to one node each minute."""
    closed = threading.Event()
    in_background(_watch, context, job, nodes, closed)
    try:
        yield
    finally:
        closed.set()


def _watch(context: Context, job: str, nodes: Sequence[Node], closed: threading.Event) -> None:
    pause, is_told = _FIRST_LOOK, False
    while not closed.wait(pause):
        from spin.jobs.ranks import examine_nodes  # here, since a short job never needs it

        pause = LASTED / 4
        with contextlib.suppress(SpinError):  # the follower is told of lost nodes already
            if (still := _standstill(context, job, nodes)) < LASTED:
                pause, is_told = max(LASTED - still, _SHORTEST_PAUSE), False
            elif not is_told:
                finding = examine_nodes(context, job, nodes, "entries").finding
                if finding and finding.kind != "slow" and not closed.is_set():
                    is_told = True
                    more = f"`spinctl ranks {context.config.name} {job}` shows every rank"
                    context.reporter.warn(f"job {job} hangs: {finding.message}. {more}")


def _standstill(context: Context, job: str, nodes: Sequence[Node]) -> float:
    """For how long ranks have waited. The first node's word is enough, unless it has finished or been lost."""
    from spin.jobs.ranks import examine_nodes

    with contextlib.suppress(SpinError):
        first = examine_nodes(context, job, nodes[:1], "known")
        still = max((rank.still for rank in first.ranks if rank.state != "exited"), default=0.0)
        if first.quiet is not None and still < LASTED:
            return still
    found = examine_nodes(context, job, nodes, "known")
    is_running = found.quiet is not None
    return max((rank.still for rank in found.ranks if rank.is_waiting and is_running), default=0.0)
