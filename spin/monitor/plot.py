"""Drawing jobs' numbers: a panel for each key, a line for each job."""

from __future__ import annotations

import importlib.util
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from spin.config.spelling import nearest
from spin.errors import SpinError, UsageError, name_some
from spin.monitor.metrics import JobMetrics
from spin.monitor.numbers import Point, has_steps, headline_first

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Axis = Literal["step", "time"]
_FORMATS = (".png", ".svg", ".pdf")
_MOST_PANELS = 9
_FEW_POINTS = 30
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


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

    chosen = _choose(jobs, keys)
    columns = math.ceil(math.sqrt(len(chosen)))
    rows = math.ceil(len(chosen) / columns)
    figure = Figure(figsize=(max(4.8 * columns, 7), max(3.2 * rows, 4) + 0.4), dpi=130, layout="constrained")
    for position, key in enumerate(chosen, 1):
        axes = figure.add_subplot(rows, columns, position)
        _draw_panel(axes, [job.series.get(key, []) for job in jobs], x)
        axes.set_title(key, loc="left", fontweight="bold")
        if log and any((point.value or 0) > 0 for job in jobs for point in job.series.get(key, [])):
            axes.set_yscale("log")
    labels = [f"{job.name} ({job.id})" if job.name else job.id for job in jobs]
    lines = figure.axes[0].get_lines()[: len(jobs)]
    legend = figure.legend(lines, labels, loc="outside upper center", ncols=2 * columns, frameon=False)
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
    if not known:
        cause = f"there are no numbers in the output of job {name_some(job.id for job in jobs)}"
        raise SpinError(cause, "Print lines like: step=10 loss=2.31")
    for key in keys:
        if key not in known:
            advice = (
                f"Did you mean {match!r}?" if (match := nearest(key, known)) else f"There are {name_some(known, 20)}."
            )
            raise UsageError(f"no job has logged {key!r}", advice)
    return list(dict.fromkeys(keys)) or known[:_MOST_PANELS]


def _draw_panel(axes: Axes, curves: Sequence[Sequence[Point]], x: Axis) -> None:
    by_step = x == "step" and all(map(has_steps, curves))
    longest = max(point.seconds for points in curves for point in points)
    unit, scale = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    broken = []
    for number, points in enumerate(curves):
        xs = [point.step or 0 if by_step else point.seconds / scale for point in points]
        ys = [math.nan if point.value is None else point.value for point in points]
        colour, dashes = f"C{number % _COLOURS}", _DASHES[number // _COLOURS % len(_DASHES)]
        axes.plot(xs, ys, color=colour, linestyle=dashes, linewidth=1.3, marker="." if len(xs) < _FEW_POINTS else "")
        broken += [(at, colour) for at, value in zip(xs, ys, strict=True) if math.isnan(value)][:1]
    for at, colour in broken:  # a run that diverged must not look like one that ended
        axes.axvline(at, color=colour, linestyle=":", linewidth=1)
        axes.annotate("nan ", (at, 0.97), xycoords=("data", "axes fraction"), color=colour, ha="right", va="top")
    axes.set_xlabel("step" if by_step else unit)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
