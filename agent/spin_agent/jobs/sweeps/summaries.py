"""What a controller is told of a ledger."""

from __future__ import annotations

import collections

from spin_agent.jobs.sweeps.ledger import Ledger
from spin_agent.shared.operations.sweeps import Trials
from spin_agent.shared.sweeps import Definition, Order, Summary


def is_stopped(ledger: Ledger, order: Order) -> bool:
    """A node obeys a stop at once, whether or not a majority can still write it into the ledger."""
    return max((ledger.round, ledger.stopped), (order["round"], order["stop"]))[1]


def summarise(definition: Definition, ledger: Ledger, order: Order, me: str) -> Summary:
    runs, failed = collections.ChainMap(ledger.live, ledger.finished), next(iter(ledger.failed), None)
    return Summary(
        length=ledger.length,
        order=order,
        total=ledger.total,
        counts={**ledger.counts, "running": len(ledger.live)},
        running=[run.record(index) for index, run in ledger.live.items()],
        stopped=is_stopped(ledger, order),
        paused=ledger.paused,
        excluded=dict(ledger.excluded),
        first_failure=None if failed is None else runs[failed].record(failed),
        missing_metric=definition["halving"] if ledger.has_succeeded and not ledger.rungs else None,
        at_rest=ledger.is_at_rest and order["round"] <= ledger.round,
        ended=ledger.last_ending,
        only_trial=runs[0].record(0) if definition["kind"] == "job" and 0 in runs else None,
        kind=definition["kind"],
        runs_here=len(ledger.on(me)),
        lacks=None,
        problem=None,
    )


def list_trials(definition: Definition, ledger: Ledger, only: int | None) -> Trials:
    trials = [run.record(index) for index, run in {**ledger.finished, **ledger.live}.items() if only in (None, index)]
    return Trials(factors=definition["factors"] if only is None else [], halving=definition["halving"], trials=trials)
