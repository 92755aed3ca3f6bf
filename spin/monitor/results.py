"""Which run won: the trials of a sweep, or any jobs, in the order of a metric."""

from __future__ import annotations

import collections
import math
import re
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from spin.config.spelling import nearest
from spin.errors import SpinError, UsageError, combine, name_some
from spin.jobs.catalog import Catalog
from spin.jobs.info import JobInfo
from spin.jobs.sweeps.trials import SweepTrials, trials_of
from spin.monitor import metrics
from spin.monitor.metrics import NO_NUMBERS, JobMetrics
from spin.transport.context import Context
from spin_agent.shared.metrics import find_name, headline_first, is_loss, normalise, rank_key

_HELD_OUT = re.compile(r"(?:^|[_/.])(?:val(?:id(?:ation)?)?|eval|dev|test)(?:$|[_/.])")
_HIGHER_IS_BETTER = re.compile(r"(?:^|[_/.])(?:acc(?:uracy)?|score|reward|bleu|f1|au(?:ro)?c|m?iou|map)(?:$|[_/.@\d])")
_OPTION = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)=(.*)|--?([A-Za-z][\w.-]*)", re.DOTALL)


@dataclass(frozen=True)
class TrialResult:
    name: str  # as commands take it
    job: str | None  # None until it has started
    params: dict[str, str]  # of jobs that are no trials: the options and variables in which they differ
    state: str
    stopped_early: bool
    nodes: list[str]
    seconds: float | None  # that it has run
    exit_code: int | None
    error: str | None
    metrics: dict[str, float]  # the last value of each


@dataclass(frozen=True)
class Results:
    trials: list[TrialResult]  # the best first
    by: str | None  # None if no metric was named, and none suggests itself
    maximize: bool

    def value(self, trial: TrialResult) -> float | None:
        """What the trial is ranked by."""
        return trial.metrics.get(self.by) if self.by else None

    @property
    def best(self) -> TrialResult | None:
        """None if no trial has a finite value."""
        value = self.value(self.trials[0]) if self.trials else None
        return self.trials[0] if value is not None and math.isfinite(value) else None


def results(context: Context, references: Sequence[str], by: str | None, maximize: bool) -> Results:
    return judge(context, *find_runs(context, references), by, maximize)


def rank(context: Context, sweep: SweepTrials, by: str | None, maximize: bool) -> Results:
    """For a display that is drawn again and again, so it neither warns nor refuses a metric that is yet to come."""
    return _rank(context, [sweep], [], by, maximize)[0]


def read_all(context: Context, references: Sequence[str]) -> list[JobMetrics]:
    """The series of jobs, and then of each sweep's trials that have started, the best first."""
    sweeps, jobs = find_runs(context, references)
    names = {job.id: job.name for job in jobs}
    runs: list[tuple[str, dict[str, str], list[str]]] = [(job.id, {}, metrics.ranks_of(job)) for job in jobs]
    for sweep in sweeps:
        started = [trial for trial in rank(context, sweep, None, False).trials if trial.job]
        runs += [(trial.job or "", trial.params, trial.nodes) for trial in started]
        names.update((trial.job or "", trial.name) for trial in started)
    found = metrics.read_series(context, {job: nodes for job, _, nodes in runs})
    return [replace(found[job], name=names[job], params=params) for job, params, _ in runs]


def find_runs(context: Context, references: Sequence[str]) -> tuple[list[SweepTrials], list[JobInfo]]:
    """With no reference, the owner's latest job or sweep."""
    catalog = Catalog(context) if len(references) > 1 else Catalog.matching(context, next(iter(references), None))
    found = {job.id: job for job in [catalog.find(one) for one in references] or [catalog.find(None)]}.values()
    return [trials_of(catalog, job.id) for job in found if job.sweep], [job for job in found if not job.sweep]


def judge(
    context: Context, sweeps: Sequence[SweepTrials], jobs: Sequence[JobInfo], by: str | None, maximize: bool
) -> Results:
    """Rank them. Refuse a metric that no trial has printed and none will, and doubt an order that looks upside down."""
    ranked, errors = _rank(context, sweeps, jobs, by, maximize)
    if errors and not _names(ranked.trials):
        raise combine(errors)
    for error in errors:
        context.reporter.warn(f"some numbers may be missing: {error}")
    if ranked.by is None:
        return ranked
    known = _names(ranked.trials)
    if ranked.by not in known:
        match = nearest(ranked.by, known)
        advice = f"Did you mean {match!r}?" if match else f"There are {name_some(known, 20)}." if known else NO_NUMBERS
        if not any(trial.state in ("queued", "running") for trial in ranked.trials):
            raise UsageError(f"no trial has printed {ranked.by!r}", advice)
        context.reporter.warn(f"no trial has printed {ranked.by!r} yet. {advice if known else ''}".rstrip())
    elif not ranked.maximize and _HIGHER_IS_BETTER.search(ranked.by) and not is_loss(ranked.by):
        context.reporter.warn(f"the lowest {ranked.by} counts as the best; --max turns that round")
    return ranked


def _rank(
    context: Context, sweeps: Sequence[SweepTrials], jobs: Sequence[JobInfo], by: str | None, maximize: bool
) -> tuple[Results, list[SpinError]]:
    if by is not None and not normalise(by):
        raise UsageError(f"{by!r} cannot name a metric", "Give one like val_loss.")
    now = time.time()
    trials = [trial for sweep in sweeps for trial in _of_sweep(sweep, now)] + _of_jobs(jobs, now)
    # A sweep keeps what each trial's first node had read when it ended, with the patterns of that time.
    unread = {
        trial.job: trial.nodes
        for trial in trials
        if trial.job and (not trial.metrics or len(trial.nodes) > 1 or context.config.metrics)
    }
    values, errors = metrics.last_values(context, unread)
    trials = [replace(trial, metrics=values[trial.job]) if trial.job in values else trial for trial in trials]

    known, rule = _names(trials), next((sweep for sweep in sweeps if sweep.metric), None)
    asked = by or (rule.metric if rule else None)
    chosen = (find_name(asked, known) or normalise(asked)) if asked else _obvious(known, maximize)
    if rule and rule.metric and chosen:
        maximize |= rule.maximize and find_name(rule.metric, [chosen]) is not None
    if chosen:
        trials = [_under_one_name(trial, chosen) for trial in trials]
        trials.sort(key=lambda one: (rank_key(one.metrics.get(chosen), maximize), one.state != "succeeded"))
    return Results(trials, chosen, maximize), errors


def _names(trials: Iterable[TrialResult]) -> list[str]:
    return headline_first({name: None for trial in trials for name in trial.metrics})


def _obvious(names: Collection[str], maximize: bool) -> str | None:
    """A loss, or with `maximize` a score; one on held-out data if there is one. Else the only metric."""
    fitting = [name for name in names if (_HIGHER_IS_BETTER.search(name) if maximize else is_loss(name))]
    others = [name for name in names if name != "epoch"]
    only = others[0] if len(others) == 1 else None
    return min(fitting, key=lambda name: not _HELD_OUT.search(name), default=only)


def _under_one_name(trial: TrialResult, name: str) -> TrialResult:
    """A trial that ended before its first `[eval]` line has a `loss`, where the others have a `train_loss`."""
    if name in trial.metrics or not name.startswith("train") or (own := find_name(name, trial.metrics)) is None:
        return trial
    return replace(trial, metrics={name if key == own else key: value for key, value in trial.metrics.items()})


def _of_sweep(sweep: SweepTrials, now: float) -> list[TrialResult]:
    return [
        TrialResult(
            f"{sweep.name or sweep.id}.{trial.index}",
            trial.job,
            trial.params,
            trial.state,
            trial.stopped_early,
            list(trial.nodes),
            None if trial.started is None else round(max((trial.ended or now) - trial.started, 0), 3),
            trial.exit_code,
            trial.error,
            trial.metrics or {},
        )
        for trial in sweep.trials
    ]


def _of_jobs(jobs: Sequence[JobInfo], now: float) -> list[TrialResult]:
    options = [{**job.env, **_options(job.command)} for job in jobs]
    differing = [name for name in {name: None for one in options for name in one} if _differs(name, options)]
    uses = collections.Counter(job.name for job in jobs)
    return [
        TrialResult(
            job.name if job.name and uses[job.name] == 1 else job.id,
            job.id,
            {name: own[name] for name in differing if name in own},
            job.state,
            False,
            metrics.ranks_of(job),
            _seconds(job, now),
            job.exit_code,
            f"{job.cause.node}: {job.cause.message}" if job.cause else None,
            {},
        )
        for job, own in zip(jobs, options, strict=True)
    ]


def _seconds(job: JobInfo, now: float) -> float | None:
    if job.state in ("queued", "unknown"):
        return None
    return round(max((job.ended.timestamp() if job.ended else now) - job.started.timestamp(), 0), 3)


def _differs(name: str, options: Sequence[dict[str, str]]) -> bool:
    return len({one.get(name) for one in options}) > 1


def _options(command: Sequence[str]) -> dict[str, str]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1`. A flag without a value is `yes`. The script of `sh -c` is no option."""
    found = {}
    for word, following in zip(command, [*command[1:], "--end"], strict=True):
        if (option := _OPTION.fullmatch(word)) and word != "-c" and (word[0] == "-" or " " not in word):
            is_flag = following.startswith("-") and _OPTION.fullmatch(following)
            found[option[1] or option[3]] = option[2] if option[1] else "yes" if is_flag else following
    return found
