"""Reading a dump of torch's Flight Recorder, a ring of each rank's last 2,000 collectives.

An entry has the time at which the collective was entered. gloo marks it `retired` once it has returned. NCCL's
`state` says whether the GPU has finished it, and its watchdog retires it up to 0.1 s later.
"""

from __future__ import annotations

import collections
import io
import math
import pickle
from typing import Any, Hashable, Mapping, NamedTuple, NoReturn, Sequence

from spin_agent.shared.ranks.evidence import Collective, Timeline, unrecorded

_NAMES = {"all_reduce_barrier": "barrier", "_all_gather_base": "all_gather", "_reduce_scatter_base": "reduce_scatter"}
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
_FEW_ELEMENTS = 16  # a collective this small carries a loss or a flag, and may not come at every step
_STEPS, _SECONDS = 12, 3.0  # a timeline covers at least this much, if the recorder does
_ALL_TIMELINES, _SHORTEST_TIMELINE = 250_000, 32  # entries


class Entry(NamedTuple):
    group: str
    members: list[tuple[int, int, int]]
    number: int
    name: str  # torch's, without the backend
    elements: int
    time: float
    duration: float | None
    is_p2p: bool
    has_started: bool
    is_finished: bool

    @property
    def call(self) -> Hashable:
        return self.group, self.name, self.elements


class History:
    def __init__(self, dumps: Sequence[bytes], since: int, members: Mapping[str, list[tuple[int, int, int]]]) -> None:
        """`since` is when the default group was made; an earlier one had the same name. Raise if the format is new."""
        entries = [entry for dump in dumps for entry in _entries(_Unpickler(io.BytesIO(dump)).load(), since, members)]
        self._entries = sorted(entries, key=lambda entry: entry.time) if len(dumps) > 1 else entries
        self._starts = _step_starts(self._entries)

    def entered(self) -> dict[str, int]:
        return {entry.group: entry.number for entry in self._entries if not entry.is_p2p}

    def last(self) -> Collective | None:
        return self._collective(self._entries[-1]) if self._entries else None

    def waiting(self) -> Collective | None:
        """A receive is often posted long before it is needed, so a collective comes first."""
        unfinished = sorted((entry for entry in self._entries if not entry.is_finished), key=lambda one: one.is_p2p)
        return self._collective(unfinished[0]) if unfinished else None

    def step(self) -> float | None:
        gaps = self._recent_gaps()
        return gaps[len(gaps) // 2] if gaps else None

    def timeline(self, world: int) -> Timeline | None:
        """The larger the job, the fewer entries each rank gives."""
        if not self._is_steady():
            return None
        starts, room = self._recent_starts(), max(_ALL_TIMELINES // world, _SHORTEST_TIMELINE)
        if starts and starts[-1] - starts[0] > room:
            starts = starts[-1 - max(room // 8, 8) :]
        steps = [self._beside_gaps(range(*span), room // (len(starts) - 1)) for span in zip(starts, starts[1:])]
        is_timed = any(entry.duration is not None for step in steps for entry in step)
        steps = [step for step in steps if step and (not is_timed or all(one.duration is not None for one in step))]
        if not steps:
            return None
        spans: dict[str, tuple[str, int, int]] = {}
        for entry in self._entries[starts[0] :]:
            if not entry.is_p2p and (not is_timed or entry.duration is not None):
                spans[entry.group] = entry.group, spans.get(entry.group, ("", entry.number))[1], entry.number
        index = {group: position for position, group in enumerate(spans)}
        return Timeline(
            groups=list(spans.values()),
            steps=[
                [(index[one.group], one.number, -(one.duration or 0) if is_timed else one.time) for one in step]
                for step in steps
            ],
            is_timed=is_timed,
        )

    def _is_steady(self) -> bool:
        """Whether typical steps take up most of the time. Early in a job, a layer's call passes for a step's."""
        gaps, longest = self._recent_gaps(), 2 * (self.step() or 0.0)
        return sum(gap for gap in gaps if gap <= longest) >= sum(gaps) / 2

    def _recent_gaps(self) -> list[float]:
        times = [self._entries[start].time for start in self._recent_starts()]
        return sorted(after - before for before, after in zip(times, times[1:]))

    def _recent_starts(self) -> list[int]:
        if not self._starts:
            return []
        cut = self._entries[self._starts[-1]].time - _SECONDS
        return self._starts[-max(sum(self._entries[start].time >= cut for start in self._starts), _STEPS + 1) :]

    def _beside_gaps(self, positions: range, most: int) -> list[Entry]:
        """The collectives next to the longest gaps. A late rank has a gap before one, and the others after it."""
        entries = self._entries

        def gap(at: int) -> float:
            return max(entries[at].time - entries[max(at - 1, 0)].time, entries[at + 1].time - entries[at].time)

        longest = sorted((at for at in positions if not entries[at].is_p2p), key=gap, reverse=True)
        return [entries[at] for at in sorted(longest[:most])]

    def _collective(self, entry: Entry) -> Collective:
        op = _NAMES.get(entry.name, entry.name.partition(" ")[0])  # NCCL writes "send 0->1"
        if entry.is_p2p:
            return unrecorded(op)
        return Collective(
            op=op,
            group=entry.group,
            number=entry.number,
            members=entry.members,
            elements=entry.elements if entry.name in _EQUAL_SIZES else None,
            is_new=sum(other.call == entry.call for other in self._entries) == 1,
            has_started=entry.has_started,
        )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _entries(dump: Any, since: int, members: Mapping[str, list[tuple[int, int, int]]]) -> list[Entry]:
    entries, finished_later = [], set()
    for found in reversed(dump.get("entries", [])):
        name = found["process_group"][0]
        if found["time_created_ns"] < since or name not in members:
            continue
        backend, _, op = found["profiling_name"].partition(":")
        group = f"{backend}/{name}/{members[name][0][0]}"  # groups that have no rank in common can share a name
        # NCCL finishes in order, and never marks the parts of a batch of calls.
        is_finished = found["retired"] or found["state"] == "completed" or group in finished_later
        if is_finished and backend != "gloo":
            finished_later.add(group)
        entries.append(
            Entry(
                group,
                members[name],
                found["collective_seq_id"],
                op,
                sum(map(math.prod, found["input_sizes"])),
                found["time_created_ns"] // 1000 / 1e6,
                found["duration_ms"] / 1000 if "duration_ms" in found else None,
                found["is_p2p"],
                found["state"] != "scheduled",
                is_finished,
            )
        )
    return entries[::-1]


def _step_starts(entries: Sequence[Entry]) -> list[int]:
    """The positions of a call that comes once in each step. A layer's come more often, and a metric's may come less."""
    large = [at for at, entry in enumerate(entries) if entry.elements > _FEW_ELEMENTS]
    if periodic := _periodic([entries[at].call for at in large]):
        return [large[at] for at in min(periodic, key=lambda positions: (len(positions) < 5, len(positions)))]
    return max(_periodic([(entry.group, entry.name) for entry in entries], evenly=False), key=len, default=[])


def _periodic(calls: Sequence[Hashable], evenly: bool = True) -> list[list[int]]:
    """The positions of each call that keeps coming, up to the end."""
    positions = collections.defaultdict(list)
    for at, call in enumerate(calls):
        positions[call].append(at)
    periodic = []
    for found in positions.values():
        if len(found) >= 3:
            ((gap, count),) = collections.Counter(b - a for a, b in zip(found, found[1:])).most_common(1)
            if not evenly or (count >= 0.6 * (len(found) - 1) and len(calls) - found[-1] <= 2 * gap):
                periodic.append(found)
    return periodic
