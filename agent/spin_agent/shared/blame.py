"""The cause of an attempt that ended from waiting: a collective, --stall-timeout or --hang-timeout ran out."""

from __future__ import annotations

from typing import Sequence

from spin_agent.shared.jobs import Cause, Outcome, Rules, fault
from spin_agent.shared.ranks.evidence import Finding, RankEvidence
from spin_agent.shared.ranks.findings import judge

_NEXT_STEPS = {
    "hang": "Find out what the rank waits for there. If it only needs longer, raise the timeout.",
    "mismatch": "All ranks must call the same collectives in the same order. Look for a branch that only some take.",
}


def blame(rules: Rules, node: str, first: Outcome, outcomes: Sequence[Outcome]) -> Cause | None:
    """`first` is the outcome on `node` that would be blamed otherwise. None if the ranks' evidence adds nothing."""
    evidence = [one for result in outcomes for one in result.get("ranks", [])]
    finding = judge(evidence, {}, has_failed=True).finding
    suspects = set(finding.ranks if finding else ())
    culprit = next((one for one in evidence if one["rank"] in suspects), None)
    then = f"; {finding.message}" if finding else ""
    if first["halted_by"] == "hang":
        found = fault("hang", "hang", f"no collective moved for {rules['hang_timeout']:g} s{then}")
    elif finding is None or culprit is None:
        return None
    elif first["halted_by"] == "stall":
        found = fault("stall", "stall", f"no node printed anything for {rules['stall_timeout']:g} s{then}")
    elif _explains_the_failure(finding, culprit, outcomes):
        found = fault("hang", "hang", finding.message)
    else:
        return None

    cause: Cause = {"node": node, **found}
    other = next((one for one in evidence if one["rank"] not in suspects and one["frames"]), None)
    for one in filter(None, (culprit, other)):
        cause["lines"] += [f"rank {one['rank']} on {one['node']}:", *(f"  {frame}" for frame in one["frames"])]
    if finding and culprit:
        cause["node"], cause["worker"], cause["next_step"] = culprit["node"], culprit["rank"], _NEXT_STEPS[finding.kind]
        cause["detail"] = "mismatch" if finding.kind == "mismatch" else cause["detail"]
        if place := culprit["place"]:
            cause["file"], cause["line"] = place["file"], place["line"]
    return cause


def _explains_the_failure(finding: Finding, culprit: RankEvidence, outcomes: Sequence[Outcome]) -> bool:
    """If the network breaks while the others wait for a rank that saves, that rank is not the cause."""
    has_timed_out = any(result["fault"] and result["fault"].get("timed_out") for result in outcomes)
    return has_timed_out or finding.kind == "mismatch" or culprit["condition"] == "exited"
