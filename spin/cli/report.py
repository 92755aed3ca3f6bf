"""A job's output and its end, as `run`, `logs`, `wait` and `jobs` all show them."""

from __future__ import annotations

import datetime
import shlex
from typing import TYPE_CHECKING

from spin.cli import terminal
from spin.config import fold_names
from spin.reporter import human_time

if TYPE_CHECKING:
    from spin.jobs.info import Cause, JobInfo, SweepProgress

_WHAT_HAPPENED = {
    "exception": "raised an exception",
    "cuda-oom": "ran out of GPU memory",
    "node-lost": "was lost",
    "stall": "stalled",
}


def announce_end(info: JobInfo, set_name: str = "SET") -> int:
    """Say how the job ended, and return the exit code that goes with it."""
    if info.sweep:
        return _announce_end_of_sweep(info, info.sweep, set_name)
    attempts = f", in attempt {info.attempt}" if info.attempt else ""
    if not info.is_over:
        silent = fold_names(node.name for node in info.nodes if node.state == "unknown")
        terminal.error(f"how job {info.id} ended is unknown: there is no word from {silent}")
        return 125
    colour = {"succeeded": "green", "failed": "red"}.get(info.state, "yellow")
    terminal.say(f"after {duration(info)}{attempts}", f"job {info.id} {info.state}", colour)
    for line in explain_failure(info):
        terminal.say(line)
    if warning := unsafe_saves(info):
        terminal.warn(warning)
    return info.exit_code or 0


def _announce_end_of_sweep(info: JobInfo, sweep: SweepProgress, set_name: str) -> int:
    name, colour = shlex.quote(info.name or info.id), {"succeeded": "green", "failed": "red"}.get(info.state, "yellow")
    terminal.say(
        f"after {duration(info)}, with {count_trials(sweep)}", f"sweep {terminal.plain(name)} {info.state}", colour
    )
    for line in sweep_troubles(sweep):
        terminal.say(line)
    if sweep.failed or info.state == "paused":
        retry = f"spinctl sweep {set_name} --name {name} --retry-failed"
        terminal.say(f"next step: `{retry}` runs the failed trials again; with --push, on the code as it is then")
    return info.exit_code or 0


def count_trials(sweep: SweepProgress) -> str:
    states = ("succeeded", "stopped_early", "failed", "stopped", "running", "queued")
    counts = [f"{count:,} {state.replace('_', ' ')}" for state in states if (count := getattr(sweep, state))]
    return f"{sweep.total:,} trial{'s' * (sweep.total > 1)}: {', '.join(counts)}"


def sweep_troubles(sweep: SweepProgress) -> list[str]:
    if sweep.paused:
        return [f"its first trials all failed alike: {sweep.paused}"]
    excluded = [f"{node} gets no more trials, since its own fail alike: {why}" for node, why in sweep.excluded.items()]
    return [*excluded, *filter(None, [sweep.warning, sweep.first_failure])]


def explain_failure(info: JobInfo) -> list[str]:
    if info.cause is None:
        return []
    lines = [headline(info.cause), *(f"  | {line}" for line in info.cause.lines)]
    if info.cause.file:
        lines.append(f"at {info.cause.file}:{info.cause.line}")
    others = [node for node in info.nodes if node.name != info.cause.node]
    if failed := [node.name for node in others if node.state in ("failed", "lost")]:
        lines.append(f"also failed: {fold_names(failed)}")
    if info.cause.kind != "timeout" and (stopped := [node.name for node in others if node.state == "stopped"]):
        lines.append(f"collateral: {len(stopped)} other node{'s' * (len(stopped) > 1)} ({fold_names(stopped)})")
    if info.not_restarted:
        lines.append(f"not restarted: {info.not_restarted}")
    if info.cause.next_step:
        lines.append(f"next step: {info.cause.next_step}")
    return lines


def unsafe_saves(info: JobInfo) -> str | None:
    return f"saves are not safe: {info.saves.problem}" if info.saves and info.saves.problem else None


def remarks(info: JobInfo) -> list[str]:
    """What a list of jobs should say of this one besides its state, the most pressing first."""
    if info.sweep:
        return [count_trials(info.sweep), *sweep_troubles(info.sweep)]
    finding = info.progress and info.progress.finding
    found = [
        info.cause and headline(info.cause),
        info.waiting_for,
        finding and f"{finding.kind}: {finding.message}",
        not info.is_over and unsafe_saves(info),
    ]
    return [str(remark) for remark in found if remark]


def headline(cause: Cause) -> str:
    if cause.kind in ("timeout", "hang"):  # the message says who
        return cause.message
    who = cause.node if cause.worker is None else f"{cause.node} (worker rank {cause.worker})"
    happened = _WHAT_HAPPENED.get(cause.detail)
    return f"{who} {happened}: {cause.message}" if happened else f"{who}: {cause.message}"


def duration(info: JobInfo) -> str:
    return human_time(((info.ended or datetime.datetime.now(datetime.timezone.utc)) - info.started).total_seconds())
