"""What several failures that are alike mean.

A fault of the sweep pauses it. One node's own must not, but there every trial would fail within seconds, so that node
is excluded. The first trials are those that were placed first, since even in a healthy sweep the failures end first.
"""

from __future__ import annotations

import re
from typing import Mapping, Sequence

from spin_agent.jobs.sweeps.ledger import SEVERAL, Event, Ledger, Run


def judge(ledger: Ledger, workers: Sequence[str], size: int) -> Event | None:
    latest = {_kind(ending["error"]) for node, ending in ledger.last_failures.items() if node not in ledger.excluded}
    for node, error in ledger.excluded.items():
        if node not in ledger.readmitted and _kind(error) in latest:
            return ["readmit", node]

    first = {} if None in ledger.has_succeeded else ledger.first_runs.get(None, {})
    if (common := _common_error(first)) and (len(_blamed(first)) > 1 or _blamed(first) <= ledger.readmitted):
        return ["pause", common]

    for node in workers if ledger.failed else ():
        is_untested = node not in ledger.has_succeeded and node not in ledger.readmitted
        for runs in (ledger.unstarted.get(node, {}), ledger.first_runs.get(node, {}) if is_untested else {}):
            if node not in ledger.excluded and (common := _common_error(runs)) and _blamed(runs) == {node}:
                is_needed = len(workers) - len(ledger.excluded) <= size
                return ["pause", common] if is_needed else ["exclude", node, common, list(runs)]
    return None


def _blamed(runs: Mapping[int, Run]) -> set[str]:
    return {run.ending["node"] or run.nodes[0] for run in runs.values() if run.ending}


def _common_error(runs: Mapping[int, Run]) -> str | None:
    failures = [run.ending for run in runs.values() if run.ending and run.state == "failed"]
    kinds = {(ending["exit_code"], _kind(ending["error"])) for ending in failures}
    return (failures[0]["error"] or "it failed") if len(failures) >= SEVERAL and len(kinds) == 1 else None


def _kind(error: str | None) -> str:
    """Errors are alike if they differ only in numbers and in quoted text, which are often the parameters."""
    return re.sub(r"""'[^']*'|"[^"]*"|\S*\d\S*""", "", error or "")
