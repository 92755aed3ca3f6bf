"""One frame of `top`, as lines that never wrap. Where the nodes' rows would not fit, each node becomes one cell."""

from __future__ import annotations

import collections
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from spin.cli.report import duration, remarks
from spin.cli.terminal import plain
from spin.config import fold_names
from spin.jobs.conditions import LastSave
from spin.jobs.info import JobInfo
from spin.monitor.metrics import Point, Series
from spin.monitor.overview import GpuLoad, NodeLoad, Overview
from spin.monitor.progress import JobProgress
from spin.reporter import human_time
from spin_agent.shared.ranks.wording import name_time

_BLOCKS = "▁▂▃▄▅▆▇█"
_STATE_STYLES = {"running": "green", "succeeded": "green", "failed": "bold red", "unknown": "red"}
_LONGEST_NAME = 18
_MOST_TROUBLES = 4
_JOB_LINES = 7  # lines that the nodes leave for the jobs


def frame(title: str, overview: Overview, width: int, height: int | None) -> Text:
    """With no height, nothing is left out."""
    top = [_summary(title, overview.nodes), Text()]
    troubles = _cut(list(_troubles(overview.nodes)), height and _MOST_TROUBLES, "troubles")
    names = {job.id: job.name or job.id for job in overview.jobs}
    nodes = _table(overview.nodes, names, width)
    if height and len(top) + len(nodes) + len(troubles) + _JOB_LINES > height and len(overview.nodes) > 3:
        nodes = _grid(overview.nodes, width)
    lines = [*top, *nodes, *troubles, Text()]
    lines += _jobs(overview, width, height and max(height - len(lines), 1))
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines[:height])


def sparkline(points: Sequence[Point], width: int) -> Text:
    """All the points, averaged into at most `width` cells. A cell with a nan in it is a red `!`."""
    count = min(width, len(points))
    cells = [points[at * len(points) // count : (at + 1) * len(points) // count] for at in range(count)]
    means = [None if any(p.value is None for p in cell) else _mean(p.value for p in cell) for cell in cells]
    finite = [mean for mean in means if mean is not None]
    low, high = min(finite, default=0), max(finite, default=0)
    span = high / 2 - low / 2  # halved, so that it cannot overflow
    flat = span <= 1e-9 * abs(high)
    return Text.assemble(
        *(
            ("!", "bold red") if mean is None else (_block(0.4 if flat else (mean / 2 - low / 2) / span), "cyan")
            for mean in means
        )
    )


def _summary(title: str, nodes: Sequence[NodeLoad]) -> Text:
    up = sum(node.state == "up" for node in nodes)
    gpus = [gpu for node in nodes for gpu in node.gpus]
    text = Text.assemble((title, "bold"), "  ", (f"{up}/{len(nodes)} nodes up", "" if up == len(nodes) else "bold red"))
    if gpus:
        text.append(f"  {len(gpus)} GPUs {_percent(_busy(gpus))}")
        if watts := sum(gpu.power or 0 for gpu in gpus):
            text.append(f" {watts / 1000:.1f} kW")
    return text.append(f"  CPU {_percent(_mean(node.cpu for node in nodes))}")


def _table(nodes: Sequence[NodeLoad], job_names: dict[str, str], width: int) -> list[Text]:
    has_gpus = any(node.gpus for node in nodes)
    meter = 0 if has_gpus and width < 100 else 10
    rows = [[Text(name, "bold") for name in ("NODE", "CPU", "MEM GiB", "GPUS", "GPU GiB", "TEMP", "JOBS")]]
    for node in nodes:
        name = Text(plain(node.name))
        name.truncate(_LONGEST_NAME, overflow="ellipsis")
        if node.state != "up":
            rows.append([name, Text(*(("down", "bold red") if node.error else ("...", "dim"))), *[Text()] * 5])
            continue
        hottest = max((gpu.temperature for gpu in node.gpus if gpu.temperature is not None), default=None)
        used, total = (sum(getattr(gpu, key) or 0 for gpu in node.gpus) for key in ("memory_used", "memory_total"))
        cells = [_cell(gpu.utilization, gpu.trouble) for gpu in node.gpus]
        rows.append(
            [
                name,
                Text.assemble(f"{_percent(node.cpu):>4}", _meter(node.cpu, meter)),
                _share(node.memory_used, node.memory_total, 1 << 30),
                Text.assemble(f"{_percent(_busy(node.gpus)):>4} ", *cells) if cells else Text(),
                _share(used, total, 1 << 10),
                Text("" if hottest is None else f"{hottest:.0f}°C"),
                Text(plain(" ".join(job_names.get(job, job) for job in node.jobs))),
            ]
        )
    return _columns(rows if has_gpus else [[*row[:3], row[-1]] for row in rows])


def _grid(nodes: Sequence[NodeLoad], width: int) -> list[Text]:
    has_gpus = any(node.gpus for node in nodes)
    per_row = 64 if width >= 120 else 32 if width >= 72 else 16

    def load(node: NodeLoad) -> float | None:
        return _busy(node.gpus) if has_gpus else node.cpu

    heading = f"{'GPU' if has_gpus else 'CPU'} LOAD, A CELL A NODE"
    rows = [[Text(name, "bold") for name in ("NODES", heading, "MEAN", "CPU", "MEM")]]
    for start in range(0, len(nodes), per_row):
        row, cells = nodes[start : start + per_row], Text()
        for position, node in enumerate(row):
            trouble = node.gpu_problem or any(gpu.trouble for gpu in node.gpus)
            cells.append(" " if position and position % 8 == 0 else "")
            cells.append(Text("x", "bold red") if node.error else _cell(load(node), trouble))
        label = Text(plain(fold_names(node.name for node in row)))
        label.truncate(_LONGEST_NAME, overflow="ellipsis")
        memory = _mean(100 * (node.memory_used or 0) / node.memory_total for node in row if node.memory_total)
        means = (_mean(map(load, row)), _mean(node.cpu for node in row), memory)
        rows.append([label, cells, *(Text(f"{_percent(mean):>4}") for mean in means)])
    return _columns(rows)


def _troubles(nodes: Sequence[NodeLoad]) -> Iterator[Text]:
    names: dict[tuple[bool, str], list[str]] = collections.defaultdict(list)
    for node in nodes:
        of_gpus = (f"GPU {gpu.index}: {gpu.trouble}" for gpu in node.gpus if gpu.trouble)
        for trouble in filter(None, (node.error, node.gpu_problem, *of_gpus)):
            names[node.error is None, trouble].append(node.name)
    for (is_up, trouble), sharing in sorted(names.items(), key=lambda item: item[0][0]):
        yield Text(plain(f"{fold_names(sharing)}: {trouble}"), "yellow" if is_up else "red")


def _jobs(overview: Overview, width: int, room: int | None) -> list[Text]:
    """Every job gets its line before any gets sparklines, which share the remaining lines."""
    if not overview.jobs:
        return [Text("no jobs", "dim")]
    series = {metrics.id: metrics.series for metrics in overview.metrics}
    jobs = sorted((job for job in overview.jobs if job.state != "queued"), key=lambda job: job.id not in series)
    queued = [job.name or job.id for job in reversed(overview.jobs) if job.state == "queued"]
    ending = [Text(plain(f"{len(queued)} queued: {' '.join(queued)}"), "yellow")] if queued else []
    progress = {one.id: one for one in overview.progress}
    findings = {one.id: one.finding for one in overview.progress if one.finding}
    taken = len(ending) + len(findings) + sum(1 + len(remarks(job)) for job in jobs)
    spare = None if room is None else max(room - taken, 0)
    share = None if spare is None else spare // max(len(series), 1)
    lines = []
    for job in jobs:
        own = series.get(job.id, {})
        lines.append(_job_line(job, own, progress.get(job.id), with_value=share == 0))
        if finding := findings.get(job.id):
            style = "yellow" if finding.kind == "slow" else "bold red"
            lines.append(Text(plain(f"  {finding.kind}: {finding.message}"), style))
        lines += [Text(plain(f"  {remark}"), "red" if job.cause else "yellow") for remark in remarks(job)]
        lines += _sparklines(dict(list(own.items())[:share]), width)
    return [*_cut(lines, room and max(room - len(ending), 1), "lines"), *ending]


def _job_line(job: JobInfo, series: Series, progress: JobProgress | None, with_value: bool) -> Text:
    step = max((points[-1] for points in series.values()), key=lambda p: (p.seconds, p.step or 0), default=None)
    parts = [
        Text(plain(f"{job.name} ({job.id})" if job.name else job.id), "bold"),
        Text(job.state, _STATE_STYLES.get(job.state, "yellow")),
        Text("" if job.state == "unknown" else duration(job)),
        Text(f"step {step.step:.0f}" if step and step.step is not None else ""),
        Text(f"{name_time(progress.step)}/step" if progress and progress.step else ""),
        Text(f"output {human_time(progress.quiet)} ago" if progress and progress.quiet is not None else ""),
        *(Text(f"{key} {_number(points[-1].value)}") for key, points in list(series.items())[: int(with_value)]),
        Text(_saved(job.saves) if job.saves else ""),
        Text(plain(f"{fold_names(node.name for node in job.nodes)}  {shlex.join(job.command)}"), "dim"),
    ]
    return Text("  ").join(filter(None, parts))


def _saved(save: LastSave) -> str:
    if save.time is None:
        return ""
    return f"saved {human_time(time.time() - save.time.timestamp())} ago x{save.copies}"


def _sparklines(series: Series, width: int) -> Iterator[Text]:
    key_width = min(max(map(len, series), default=0), 20)
    cells = max(min(width - key_width - 34, 100), 8)
    for key, points in series.items():
        values = [point.value for point in points if point.value is not None]
        line = sparkline(points, cells)
        yield Text.assemble(
            f"  {key[-key_width:]:{key_width}} ",
            (f"{_number(points[-1].value):>9} ", "bold red" if points[-1].value is None else "bold"),
            line,
            " " * (cells - len(line)),
            (f" {_number(min(values))}..{_number(max(values))}" if values else "", "dim"),
        )


def _columns(rows: Sequence[Sequence[Text]]) -> list[Text]:
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    return [
        Text("  ").join(
            Text.assemble(cell, " " * (size - cell.cell_len)) for cell, size in zip(row, widths, strict=True)
        )
        for row in rows
    ]


def _cut(lines: list[Text], most: int | None, what: str) -> list[Text]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[: most - 1], Text(f"and {len(lines) - most + 1} more {what}, which --once shows", "dim")]


def _cell(percent: float | None, trouble: object) -> Text:
    if trouble:
        return Text("!", "bold yellow")
    return Text("?", "dim") if percent is None else Text(_block(percent / 100), "green" if percent >= 50 else "blue")


def _block(fraction: float) -> str:
    return _BLOCKS[max(min(int(fraction * len(_BLOCKS)), len(_BLOCKS) - 1), 0)]


def _meter(percent: float | None, width: int) -> Text:
    filled = round((percent or 0) / 100 * width)
    return Text.assemble(" " if width else "", ("━" * filled, "green"), ("─" * (width - filled), "dim"))


def _share(used: float | None, total: float | None, unit: int) -> Text:
    if used is None or not total:
        return Text()
    digits = int(total / unit < 100)
    return Text(f"{used / unit:.{digits}f}/{total / unit:.{digits}f}", "yellow" if used > 0.95 * total else "")


def _busy(gpus: Iterable[GpuLoad]) -> float | None:
    return _mean(gpu.utilization for gpu in gpus)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(value / len(known) for value in known) if known else None


def _percent(value: float | None) -> str:
    return "?" if value is None else f"{value:.0f}%"


def _number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"
