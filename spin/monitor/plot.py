"""Drawing jobs' numbers: a panel for each key, a line for each job."""

from __future__ import annotations

import importlib.util
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from spin.config.spelling import nearest
from spin.errors import SpinError, UsageError, name_some
from spin.monitor.metrics import NO_NUMBERS, JobMetrics, has_steps
from spin_agent.shared.metrics import find_name, headline_first

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Axis = Literal["step", "time"]
_FORMATS = (".png", ".svg", ".pdf")
_MOST_PANELS = 9
_FEW_POINTS = 30
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
_LARGEST = 1e150  # beyond this, matplotlib's own arithmetic overflows
_OUTLIER = 20  # times the usual curve's height


@dataclass(frozen=True)
class Plot:
    path: Path
    keys: list[str]
    jobs: list[JobMetrics]


def check_possible(path: Path) -> None:
    """Before any log is read."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"{path} is not the name of a picture", f"End it with {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise SpinError("plot needs matplotlib", "Install Spin with its `plot` extra: pip install '.[plot]'")


def draw(jobs: Sequence[JobMetrics], keys: Sequence[str], path: Path, x: Axis, log: bool) -> Plot:
    from matplotlib.figure import Figure  # not pyplot, which would choose a backend for the caller
    from matplotlib.lines import Line2D

    chosen = _choose(jobs, keys)
    columns = math.ceil(math.sqrt(len(chosen)))
    rows = math.ceil(len(chosen) / columns)
    figure = Figure(figsize=(max(4.8 * columns, 7), max(3.2 * rows, 4) + 0.2), dpi=130, layout="constrained")
    for position, key in enumerate(chosen, 1):
        axes = figure.add_subplot(rows, columns, position)
        _draw_panel(axes, jobs, key, x)
        axes.set_title(key, loc="left", fontweight="bold")
        if log and any((point.value or 0) > 0 for job in jobs for point in job.series.get(key, [])):
            axes.set_yscale("log")
        elif any(job.params for job in jobs):
            _look_past_outliers(axes, jobs, key)
    named = _named(jobs)
    entries = {place: _label(jobs[place]) for place in named}
    if others := [place for place in range(len(jobs)) if place not in named]:
        entries[others[0]] = f"{len(others):,} other trials"
    lines = [Line2D([], [], **_style(named, place)) for place in entries]
    per_row = max(min(int(figure.get_figwidth() * 12 / (max(map(len, entries.values())) + 8)), 2 * columns), 1)
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(entries) / per_row))
    legend = figure.legend(lines, entries.values(), loc="outside upper center", ncols=per_row, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    picture = io.BytesIO()  # so that a failure to draw leaves an older picture whole
    figure.savefig(picture, format=path.suffix[1:].lower())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise SpinError(f"cannot write {path}: {error.strerror}", "Name another file with --to.") from None
    return Plot(path, chosen, list(jobs))


def _choose(jobs: Sequence[JobMetrics], keys: Sequence[str]) -> list[str]:
    known = headline_first(dict.fromkeys(key for job in jobs for key in job.series))
    if not jobs:
        raise SpinError("no trial has started yet", "`spinctl jobs` says what the sweep waits for.")
    if not known:
        raise SpinError(f"there are no numbers in the output of job {name_some(job.id for job in jobs)}", NO_NUMBERS)
    chosen = []
    for key in keys:
        if (name := find_name(key, known)) is None:
            match = nearest(key, known)
            advice = f"Did you mean {match!r}?" if match else f"There are {name_some(known, 20)}."
            raise UsageError(f"no job has logged {key!r}", advice)
        chosen.append(name)
    return list(dict.fromkeys(chosen)) or _most_telling(jobs, [key for key in known if key != "epoch"] or known)


def _most_telling(jobs: Sequence[JobMetrics], keys: list[str]) -> list[str]:
    """If there are too many, a curve goes before a figure from a final summary."""
    curves_first = sorted(keys, key=lambda key: all(len(job.series.get(key, [])) < 3 for job in jobs))
    return [key for key in keys if key in curves_first[:_MOST_PANELS]]


def _named(jobs: Sequence[JobMetrics]) -> list[int]:
    """The places of those that get a colour: all jobs, and the trials that come first."""
    trials = [place for place, job in enumerate(jobs) if job.params]
    return [place for place, job in enumerate(jobs) if not job.params or place in trials[:_COLOURS]]


def _style(named: list[int], place: int) -> dict[str, Any]:
    if place not in named:
        return {"color": "0.78", "linewidth": 0.7, "zorder": 1}
    number = named.index(place)
    dashes = _DASHES[number // _COLOURS % len(_DASHES)]
    return {"color": f"C{number % _COLOURS}", "linestyle": dashes, "linewidth": 1.3, "zorder": 2 + 1 / (number + 3)}


def _label(job: JobMetrics) -> str:
    if not job.params:
        return f"{job.name} ({job.id})" if job.name else job.id
    text = f"{job.name}: " + " ".join(f"{name}={value}" for name, value in job.params.items())
    return "".join(letter if letter.isprintable() else "?" for letter in text[:70])


def _positions(jobs: Sequence[JobMetrics], key: str, x: Axis) -> tuple[str, list[list[float]]]:
    """The x axis, and where each job's points are on it."""
    curves = [job.series.get(key, []) for job in jobs]
    if x == "step" and all(map(has_steps, curves)):
        return "step", [[point.step or 0 for point in points] for points in curves]
    if x == "step" and all(key in job.epochs for job in jobs if key in job.series):
        return "epoch", [job.epochs.get(key, []) for job in jobs]
    longest = max(point.seconds for points in curves for point in points)
    unit, scale = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    return unit, [[point.seconds / scale for point in points] for points in curves]


def _draw_panel(axes: Axes, jobs: Sequence[JobMetrics], key: str, x: Axis) -> None:
    unit, positions = _positions(jobs, key, x)
    named, broken = _named(jobs), []
    for place, (job, xs) in enumerate(zip(jobs, positions, strict=True)):
        values, style = [point.value for point in job.series.get(key, [])], _style(named, place)
        xs = [max(min(at, _LARGEST), -_LARGEST) for at in xs]
        ys = [math.nan if value is None or abs(value) > _LARGEST else value for value in values]
        axes.plot(xs, ys, marker="." if len(xs) < (_FEW_POINTS if place in named else 2) else "", **style)
        if (first := next((at for at, y in enumerate(ys) if math.isnan(y)), None)) is not None:
            broken.append((xs[first], "nan" if values[first] is None else f"{values[first]:g}", style["color"]))
    for at, text, colour in broken:  # a run that diverged must not look like one that ended
        axes.axvline(at, color=colour, linestyle=":", linewidth=1)
        axes.annotate(f"{text} ", (at, 0.97), xycoords=("data", "axes fraction"), color=colour, ha="right", va="top")
    axes.set_xlabel(unit)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _look_past_outliers(axes: Axes, jobs: Sequence[JobMetrics], key: str) -> None:
    """A trial whose loss blows up leaves the panel at the top, rather than flatten all the others."""
    curves = [[point.value for point in job.series.get(key, []) if point.value is not None] for job in jobs]
    ranges = [(min(values), max(values)) for values in curves if values]
    usual = statistics.median_low([high for _, high in ranges] or [0])
    kept = [high for _, high in ranges if high <= _OUTLIER * usual]
    if 0 < usual < _LARGEST / _OUTLIER and len(kept) < len(ranges):
        low, high = max(min(low for low, _ in ranges), -_LARGEST), max(kept)
        margin = (high - low) / 20 or high / 20
        axes.set_ylim(low - margin, high + margin)
