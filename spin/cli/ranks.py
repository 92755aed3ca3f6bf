"""The `ranks` command: one table, and one finding."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence

from spin.cli import terminal
from spin.cli.options import command, job_argument, json_option, open_set, set_argument
from spin.cli.output import print_json, print_line, print_table
from spin.config import fold_names
from spin.jobs.ranks import Rank, Ranks
from spin_agent.shared.ranks.wording import fold, name_time

_LONG_STILL = 2.0  # seconds
_MOST_RANGES, _MOST_PLACES = 8, 2
_STATES = {
    "silent": "holds the GIL, or is stopped",
    "paused": "at a breakpoint",
    "raised": "raised an exception",
    "exited": "exited",
}


@command("ranks")
@set_argument
@job_argument
@json_option
def ranks(set_name: str, job: str | None, as_json: bool) -> None:
    """Show why a job is stuck or slow: what each rank does, and which one holds up the others.

    \b
      spinctl ranks myset
    """
    found = open_set(set_name).ranks(job)
    if found.unreachable:
        terminal.warn(f"{fold_names(found.unreachable)} did not answer")
    if as_json:
        print_json(found)
        return
    if found.ranks:
        header = ("RANKS", "NODE", "GPU", "LAST COLLECTIVE", "PACE", "WAITS", "WHERE")
        print_table(header, map(_row, _folded(found)))
        print_line("")
    for note in found.notes:
        print_line(note)
    print_line(f"{found.finding.kind}: {found.finding.message}" if found.finding else "no finding")


def _folded(found: Ranks) -> list[list[Rank]]:
    """Group the ranks that do the same. Those that move are each caught at a chance line, which does not part them."""
    blamed = set(found.finding.ranks if found.finding else ())
    groups: dict[Hashable, list[Rank]] = {}
    for rank in found.ranks:
        position = (rank.collective, rank.number, rank.is_waiting, rank.where) if _is_still(rank) else None
        groups.setdefault((rank.rank in blamed, rank.state, position), []).append(rank)
    return list(groups.values())


def _is_still(rank: Rank) -> bool:
    return rank.still >= max(_LONG_STILL, 2 * (rank.step or 0)) or rank.collective is None


def _row(group: Sequence[Rank]) -> list[str]:
    first, last = group[0], max(group, key=lambda rank: rank.number or 0)
    collective = "-" if last.collective is None else last.collective + (f" #{last.number}" if last.number else "")
    still = name_time(max(rank.still for rank in group))
    if _is_still(first) and first.collective:
        pace, waits = f"still for {still}", still if first.is_waiting else "-"
    else:
        pace, waits = _per_step(rank.step for rank in group), _per_step(rank.wait for rank in group)
    return [
        fold((rank.rank for rank in group), _MOST_RANGES),
        fold_names(dict.fromkeys(rank.node for rank in group)),
        fold({rank.gpu for rank in group if rank.gpu is not None}) or "-",
        collective,
        pace,
        waits,
        _where(group),
    ]


def _per_step(values: Iterable[float | None]) -> str:
    known = sorted(value for value in values if value is not None)
    return f"{name_time(known[len(known) // 2])}/step" if known else "-"


def _where(group: Sequence[Rank]) -> str:
    places = [place for place, _ in collections.Counter(rank.where for rank in group if rank.where).most_common()]
    text = "; ".join(places[:_MOST_PLACES]) + ("; ..." if len(places) > _MOST_PLACES else "")
    state = _STATES.get(group[0].state)
    return f"{text} ({state})" if text and state else text or state or "-"
