"""The next decree, as a pure function of the ledger and of what the members report."""

from __future__ import annotations

from typing import Collection, Iterator, Mapping, NamedTuple, Sequence, TypedDict

from spin_agent.jobs.sweeps import failures, halving
from spin_agent.jobs.sweeps.ledger import Event, Ledger
from spin_agent.shared.sweeps import Ending


class Report(TypedDict):
    """What a member knows and the ledger may not. One that is late or repeated does no harm."""

    capacity: int  # how many of the sweep's runs it can hold at once, counting those that it has
    endings: list[tuple[int, int, Ending]]  # by trial and run
    rungs: list[tuple[int, int, list[float]]]
    round: int  # these three are its order
    stop: bool
    snapshot: str | None


class Rules(NamedTuple):
    members: Sequence[str]
    workers: Sequence[str]
    size: int  # of a trial
    maximize: bool | None  # None: no trial is stopped early
    long_run: float = 60.0  # seconds; a shorter trial is cheaper to run again than to wait for


def plan(
    rules: Rules,
    ledger: Ledger,
    reports: Mapping[str, Report],
    silent: Collection[str],
    gone: Collection[str],
    now: float,
) -> list[Event]:
    """`reports` are the recent ones. `gone` have been away for so long that their lease and its grace have run out."""
    if orders := _orders(ledger, reports.values()):
        return orders
    events: list[Event] = [["back", node] for node in reports if node in ledger.away]
    events += (["away", node] for node in silent if node not in ledger.away and ledger.on(node))
    if not ledger.has_long_leases and any(now - run.started > rules.long_run for run in ledger.live.values()):
        events.append(["lengthen"])
    if rules.maximize is not None:
        running = [trial for trial, run in ledger.live.items() if not run.cut]
        events += (["cut", trial] for trial in halving.behind(ledger.rungs, running, rules.maximize))
    ends = [*_reported_ends(ledger, reports), *_ends_of_the_gone(ledger, [n for n in gone if n not in reports], now)]
    events += [*_rungs(ledger, reports), *ends]
    if not ledger.is_placing:
        return events
    if trouble := failures.judge(ledger, rules.workers, rules.size):
        return [trouble, *events]  # first, since a success among the endings lifts a pause
    return [*events, *_runs(rules, ledger, reports, ends, now)]


def _orders(ledger: Ledger, reports: Collection[Report]) -> list[Event]:
    latest = max(reports, key=lambda report: (report["round"], report["stop"]), default=None)
    if latest and latest["round"] > ledger.round:
        return [["retry", latest["round"], latest["snapshot"]], *([["stop"]] if latest["stop"] else [])]
    return [["stop"]] if latest and latest["round"] == ledger.round and latest["stop"] and not ledger.stopped else []


def _reported_ends(ledger: Ledger, reports: Mapping[str, Report]) -> Iterator[Event]:
    for node, report in reports.items():
        for trial, number, ending in report["endings"]:
            run = ledger.live.get(trial)
            if run and run.number == number and node in run.nodes and node not in run.ends:
                yield ["end", trial, number, node, ending]


def _ends_of_the_gone(ledger: Ledger, gone: Sequence[str], now: float) -> Iterator[Event]:
    for node in gone:
        error = f"{node} did not answer"
        ending = Ending(state="lost", exit_code=None, time=now, node=node, error=error, began=True, metrics=None)
        yield from (["end", trial, run.number, node, ending] for trial, run in ledger.on(node).items())


def _rungs(ledger: Ledger, reports: Mapping[str, Report]) -> Iterator[Event]:
    for report in reports.values():
        for trial, number, values in report["rungs"]:
            if trial in ledger.live and ledger.live[trial].number == number:
                news = [rung for rung in range(len(values)) if not ledger.has_rung(trial, rung)]
                yield from (["rung", trial, rung, values[rung]] for rung in news)


def _runs(
    rules: Rules, ledger: Ledger, reports: Mapping[str, Report], ends: list[Event], now: float
) -> Iterator[Event]:
    """The place of a trial that has failed is filled by the next decree, which may pause the sweep instead."""
    free = {
        node: reports[node]["capacity"]
        for node in rules.workers
        if node in reports and reports[node]["snapshot"] == ledger.snapshot and node not in ledger.excluded
    }
    freed = {(trial, node) for _, trial, _, node, ending in ends if ending["state"] in ("succeeded", "stopped")}
    for trial, run in ledger.live.items():
        for node in run.nodes:
            if node in free and node not in run.ends and (trial, node) not in freed:
                free[node] -= 1
    for trial in ledger.in_turn():
        roomiest = sorted((node for node in free if free[node] > 0), key=lambda node: -free[node])[: rules.size]
        if len(roomiest) < rules.size:
            return
        for node in roomiest:
            free[node] -= 1
        yield ["run", trial, [node for node in free if node in roomiest], now]
