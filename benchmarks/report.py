"""The results, as Markdown and as JSON."""

import dataclasses
import json
from statistics import median

from . import machine

_HEADER = ["benchmark", "work", "Spin", "against", "its figure", "ratio", "target", "met", "samples"]
_VERDICTS = {True: "yes", False: "**no**", None: ""}


class Results:
    def __init__(self, shrink):
        self.machine = machine.describe()
        self.shrink = shrink
        self.rows = []  # (the benchmark's name, Row)
        self.failures = {}

    def all_met(self):
        return not self.failures and all(row.met is not False for _, row in self.rows)

    def markdown(self):
        lines = ["; ".join(f"{name}: {value}" for name, value in self.machine.items()) + ".", ""]
        if self.shrink > 1:
            lines += [f"The large workloads are {self.shrink} times smaller than their targets assume.", ""]
        lines += ["Figures are medians. Projects and nodes keep their files in tmpfs, unless a row says otherwise.", ""]
        table = [_HEADER, ["---"] * len(_HEADER), *([name, *_cells(row)] for name, row in self.rows)]
        lines += [f"| {' | '.join(cells)} |" for cells in table]
        for name, reason in self.failures.items():
            lines += ["", f"**{name} failed.** {reason.splitlines()[0]}"]
        return "\n".join(lines)

    def json(self):
        rows = [
            {"benchmark": name, **dataclasses.asdict(row), "ratio": row.ratio, "met": row.met}
            for name, row in self.rows
        ]
        results = {"machine": self.machine, "shrink": self.shrink, "rows": rows, "failures": self.failures}
        return json.dumps(results, indent=2) + "\n"


def listing(benchmarks):
    width = max(len(each.name) for each in benchmarks)
    return "\n".join(f"{each.name:<{width}}  {each.repeats:>2}x  {each.summary}" for each in benchmarks)


def _cells(row):
    ours = _amount(median(row.ours), row.unit)
    theirs, ratio = (_amount(median(row.theirs), row.unit), f"{row.ratio:.3g}x") if row.theirs else ("", "")
    return [row.work, ours, row.against, theirs, ratio, _target(row), _VERDICTS[row.met], str(len(row.ours))]


def _target(row):
    if row.target is None:
        return ""
    limit = f"{row.target.limit:.3g}x" if row.target.on_ratio else _amount(row.target.limit, row.unit)
    return f"{'≥' if row.target.is_floor else '≤'} {limit}"


def _amount(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
