"""Judging the evidence of all ranks. This does no I/O and reads no clock, so it can be simulated."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple

from spin_agent.shared.ranks import hangs, stragglers
from spin_agent.shared.ranks.evidence import Clock, Finding, RankEvidence
from spin_agent.shared.ranks.wording import name_place, name_ranks

_STALE_AFTER = 3.0  # seconds
_NO_RECORDER = (
    "torch's Flight Recorder cannot be read on {}, so this falls back to stacks, and cannot find a slow rank. "
    "It needs a recent torch, and TORCH_FR_BUFFER_SIZE above 0"
)
_UNTIMED = "a rank whose GPU alone is slow shows only in a job that is run with `-e TORCH_NCCL_ENABLE_TIMING=1`"
_NO_GROUP = "no rank has a torch.distributed process group, so there are only stacks to show"


class Judgement(NamedTuple):
    finding: Finding | None
    notes: list[str]
    waits: dict[int, float]  # the seconds of a typical step that each rank waits for others
    wants_profile: bool  # some rank seems slow


def judge(evidence: Iterable[RankEvidence], clocks: Mapping[str, Clock], has_failed: bool = False) -> Judgement:
    """`has_failed` says that the job has ended because it waited, so that no wait is excused as a pause."""
    ranks = {one["rank"]: one for one in sorted(evidence, key=lambda one: one["rank"])}
    notes = [
        f"rank {rank} is paused at a breakpoint" + (f", {name_place(one['place'])}" if one["place"] else "")
        for rank, one in ranks.items()
        if one["condition"] == "paused"
    ]
    if unrecorded := [rank for rank, one in ranks.items() if one["is_recorded"] is False]:
        notes.append(_NO_RECORDER.format(name_ranks(unrecorded)))
    elif ranks and all(one["is_recorded"] is None and not one["waiting"] for one in ranks.values()):
        notes.append(_NO_GROUP)

    finding, note = hangs.find(ranks, has_failed)
    # In a standstill the last steps say nothing about the present, and a profile would show the wrong line.
    if finding or any(one["still"] > max(_STALE_AFTER, 2 * (one["step"] or 0)) for one in ranks.values()):
        slow = stragglers.Stragglers({})
    else:
        slow = stragglers.find(ranks, clocks)
    if note and not slow.finding:
        notes.append(note)
    elif slow.waits and not slow.finding and any(map(_runs_ahead_of_its_gpu, ranks.values())):
        notes.append(_UNTIMED)
    return Judgement(finding or slow.finding, notes, slow.waits, slow.is_suspected)


def _runs_ahead_of_its_gpu(one: RankEvidence) -> bool:
    """Without timings, NCCL's recorder says only when Python queued each collective."""
    timeline = one["timeline"]
    return bool(
        timeline and not timeline["is_timed"] and any(name.startswith("nccl/") for name, _, _ in timeline["groups"])
    )
