"""Which sets of members may authorise the next attempt. Any two such sets share a member.

They are: all the ranks of this attempt; or a majority of the ranks and the counted spares, with at least one rank.

An absent spare is not counted, or it would raise the majority. The *roll* says which are. Only the first rank changes
it, by one spare at a time, and only when every rank has stored the last change. So two ranks' rolls differ by one spare
at most, and their majorities overlap.

A member that has lost its record may have voted already. Its vote counts only once a roll has admitted it, or if every
member votes.
"""

from __future__ import annotations

from typing import Collection, Mapping, TypedDict

from spin_agent.shared.jobs import AttemptPlan

# How soon the ranks give up on a silent rank. This too changes by one step at a time, so that no rank is still patient
# while another counts on its having given up.
PATIENT = 0  # after `silence_limit`, since no spare is there
WARY = 1  # after `lost_after`, though others may be patient
READY = 2  # after `lost_after`, and so does every other


class Roll(TypedDict):
    epoch: int
    uncounted: list[str]
    readiness: int
    admitted: dict[str, list[int]]  # for members that lost their record: in which incarnation, and the admitting epoch


def first_roll(ranks: int, spares: list[str], absent: Collection[str], forgetful: Mapping[str, int]) -> Roll:
    """`forgetful` has the incarnation in which each such member lost its record."""
    return Roll(
        epoch=0,
        uncounted=_uncounted(ranks, spares, absent),
        readiness=_readiness(spares, absent),
        admitted={member: [incarnation, -1] for member, incarnation in forgetful.items()},
    )


def next_roll(roll: Roll, plan: AttemptPlan, absent: Collection[str], forgetful: Mapping[str, int]) -> Roll | None:
    """One step towards what the first rank sees. None if the roll says that already."""
    epoch, spares = roll["epoch"] + 1, plan["spares"]
    uncounted = set(roll["uncounted"])
    wrong = uncounted.symmetric_difference(_uncounted(len(plan["ranks"]), spares, absent))
    wanted, readiness = _readiness(spares, absent), roll["readiness"]
    newcomers = {name: [at, epoch] for name, at in forgetful.items() if roll["admitted"].get(name, [0])[0] != at}
    is_admitting = any(since == roll["epoch"] for _, since in roll["admitted"].values())
    if not (wrong or wanted != readiness or newcomers or is_admitting):
        return None
    return Roll(
        epoch=epoch,
        uncounted=sorted(uncounted.symmetric_difference(sorted(wrong)[:1])),
        readiness=readiness + (wanted > readiness) - (wanted < readiness),
        admitted={**roll["admitted"], **newcomers},
    )


def is_admitted(roll: Roll, member: str, incarnation: int) -> bool:
    """The epoch after its admission shows that no rank had voted by then, so no vote that it forgot can matter."""
    admitted, since = roll["admitted"].get(member, [0, 0])
    return admitted == incarnation and since < roll["epoch"]


def is_quorum(voters: set[str], plan: AttemptPlan, roll: Roll) -> bool:
    ranks = len(voters.intersection(plan["ranks"]))
    counted = set(plan["spares"]).difference(roll["uncounted"])
    is_majority = 2 * (ranks + len(voters & counted)) > len(plan["ranks"]) + len(counted)
    return ranks == len(plan["ranks"]) or (ranks > 0 and is_majority)


def _uncounted(ranks: int, spares: list[str], absent: Collection[str]) -> list[str]:
    away = [spare for spare in spares if spare in absent]
    # Beside an even number of ranks, one absent spare costs nothing, and can break a tie when it returns.
    return away[1:] if away == spares and ranks % 2 == 0 else away


def _readiness(spares: list[str], absent: Collection[str]) -> int:
    return PATIENT if all(spare in absent for spare in spares) else READY
