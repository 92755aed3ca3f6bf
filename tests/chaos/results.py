"""What came of the faults, and the table of that."""

import time
from typing import NamedTuple

from tests.cluster import wait_until


class Result(NamedTuple):
    label: str
    faults: tuple[str, ...]
    restarts: bool  # whether the job was to go on
    misses: dict[str, str]  # by target
    seconds: float | None  # until the job had ended, or had gone on
    takeover: float | None = None  # seconds from the fault until the command ran on a spare

    def __str__(self):
        missed = "; ".join(f"MISSED {target}: {why}" for target, why in self.misses.items())
        times = [(self.seconds, "in"), (self.takeover, "takeover in")]
        took = ", ".join(f"{words} {seconds:.1f} s" for seconds, words in times if seconds)
        return f"{' and '.join(self.faults)}, {self.label}: {missed or f'ok {took}'}"


def table(results, faults, targets, timed):
    """A row for each fault. Two at once count in both their rows."""
    rows = [["fault", "runs", *targets, timed]]
    groups = {name: [one for one in results if name in one.faults] for name in faults}
    groups["two at once"] = [one for one in results if len(one.faults) > 1]
    groups["all"] = results
    for name, group in groups.items():
        if group:
            runs = sum(len(one.faults) for one in group) if name == "all" else len(group)
            seconds = [one.seconds for one in group if one.seconds and not one.misses]
            misses = [sum(target in one.misses for one in group) for target in targets]
            rows.append([name, runs, *misses, f"{max(seconds):.1f} s" if seconds else "-"])
    return "\n".join(
        f"{name:18}" + "".join(f"{cell:>{len(title) + 2}}" for cell, title in zip(cells, rows[0][1:], strict=True))
        for name, *cells in rows
    )


def await_(condition, what, timeout):
    return wait_until(lambda: condition() or time.sleep(0.5), what, timeout)  # many trials poll at once
