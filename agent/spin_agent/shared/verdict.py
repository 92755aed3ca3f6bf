"""Who is to blame for an attempt's end: pure functions of the members' outcomes.

An innocent node often exits before the guilty one, so evidence ranks before time:

1. a fault of the node's own, a lost node, or a stop, stall or timeout;
2. a fault that showed in the log of a node that Spin then halted;
3. a fault that reads like the effect of another.

Within a rank the earliest wins. Times are on the judge's own clock; node clocks are never compared.
"""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

from spin_agent.shared.jobs import (
    Cause,
    Fault,
    FinalNodeState,
    FinalState,
    Outcome,
    Rules,
    Stack,
    Verdict,
    fault,
    outcome,
)

_EXIT_CODES = {"timeout": 124, "stall": 124, "node-lost": 125}
STOPPED_EXIT_CODE = 130


class Evidence(NamedTuple):
    node: str
    time: float
    outcome: Outcome


def judge(rules: Rules, evidence: Sequence[Evidence], attempt: int, witnesses: int, decider: str) -> Verdict:
    """`evidence` has one item for each rank, in order."""
    suspects = [item for item in evidence if not succeeded(item.outcome)]
    first = min(suspects, key=lambda item: (_weight(item.outcome), item.time), default=None)
    state: FinalState = "succeeded"
    exit_code, cause = 0, None
    if first and first.outcome["halted_by"] == "stopped":
        state, exit_code = "stopped", STOPPED_EXIT_CODE
    elif first:
        state, cause = "failed", _cause(rules, first, evidence)
        exit_code = _EXIT_CODES.get(cause["kind"]) or _own_exit_code(first.outcome)
    nodes = {item.node: (_final_state(item, cause, rules), item.outcome["exit_code"]) for item in evidence}
    return Verdict(
        state=state,
        exit_code=exit_code,
        cause=cause,
        nodes=nodes,
        attempt=attempt,
        witnesses=witnesses,
        decider=decider,
    )


def best(verdicts: Iterable[Verdict]) -> Verdict | None:
    """Each side of a split reaches its own verdict. This picks the one that counts, the same for whoever asks."""

    def doubt(one: Verdict) -> tuple[int, bool, int, bool, str]:
        # Success takes a report from every rank, whereas a loss is only a guess from silence.
        guessed = one["cause"] is not None and one["cause"]["kind"] == "node-lost"
        return -one["attempt"], one["state"] != "succeeded", -one["witnesses"], guessed, one["decider"]

    return min(verdicts, key=doubt, default=None)


def succeeded(result: Outcome) -> bool:
    return result["exit_code"] == 0 and result["halted_by"] is None


def node_state(result: Outcome) -> FinalNodeState:
    if result["fault"] and result["fault"]["kind"] == "node-lost":
        return "lost"
    return "succeeded" if succeeded(result) else "stopped" if result["halted_by"] else "failed"


def lost(message: str) -> Outcome:
    return outcome(fault=fault("node-lost", "node-lost", message))


def group_stacks(stacks: Iterable[Stack]) -> list[list[Stack]]:
    """Group equal stacks, the odd one first: the smallest group, and of two such the one not waiting for others."""
    groups: dict[tuple[str, ...], list[Stack]] = {}
    for stack in stacks:
        groups.setdefault(tuple(stack["frames"]), []).append(stack)
    return sorted(groups.values(), key=_ordinariness)


def describe_stacks(groups: Sequence[Sequence[Stack]], depth: int | None = None) -> list[str]:
    lines = []
    for group in groups:
        names = [_worker_name(stack) for stack in group]
        lines.append(", ".join(names[:8]) + (f" and {len(names) - 8} more:" if len(names) > 8 else ":"))
        frames = group[0]["frames"][:depth] or ["(no answer: it is stopped, or stuck in the kernel)"]
        lines.extend(f"  {frame}" for frame in frames)
    return lines


def _ordinariness(group: Sequence[Stack]) -> tuple[int, bool, bool]:
    frames = group[0]["frames"]
    is_waiting = any("torch/distributed/" in frame or "torch/autograd/" in frame for frame in frames[:1])
    return len(group), is_waiting, bool(frames)  # no frames: it is stopped, or stuck in the kernel


def _worker_name(stack: Stack) -> str:
    return (
        f"pid {stack['pid']} on {stack['node']}"
        if stack["rank"] is None
        else f"rank {stack['rank']} on {stack['node']}"
    )


def _weight(result: Outcome) -> int:
    if result["halted_by"] not in (None, "failure"):
        return 1
    if result["fault"] is None:
        return 4
    if result["fault"]["collateral"]:
        return 3
    return 1 if result["halted_by"] is None else 2


def _cause(rules: Rules, first: Evidence, evidence: Sequence[Evidence]) -> Cause:
    node, found = first.node, first.outcome["fault"]
    halted_by = first.outcome["halted_by"]
    if halted_by in ("stall", "hang") and (cause := _failed_without_exiting(evidence)):
        return cause
    if halted_by in ("stall", "hang") or (halted_by != "timeout" and found and found["collateral"]):
        from spin_agent.shared.blame import blame  # here, since every command imports this module

        if cause := blame(rules, node, first.outcome, [item.outcome for item in evidence]):
            return cause
    if first.outcome["halted_by"] == "timeout":
        found = fault("timeout", "timeout", f"the job ran past its timeout of {rules['timeout']:g} s")
    elif first.outcome["halted_by"] == "stall":
        node, found = _stall(rules, evidence)
    elif found is None:
        found = fault("exit", "exit", "it was stopped because another node failed")
    elif found.get("timed_out") and (suspect := _only_one_not_waiting(evidence)):
        node, found = suspect[0], _kept_waiting(suspect[1], {"node": node, **found})
    elif found["collateral"] and len(evidence) > 1:
        found = found.copy()
        found["message"] += " (no node shows a fault of its own: suspect the network or a hang)"
    return {"node": node, **found}


def _failed_without_exiting(evidence: Sequence[Evidence]) -> Cause | None:
    """A rank can hang on its way out, unseen by its launcher. A traceback that was only printed has no exit code."""
    for item in evidence:
        found = item.outcome["fault"]
        if found and not found["collateral"] and found["worker_exit_code"] is not None:
            cause: Cause = {"node": item.node, **found}
            cause["message"] += " (the job then hung)"
            return cause
    return None


def _only_one_not_waiting(evidence: Sequence[Evidence]) -> tuple[str, int | None] | None:
    """The one rank, or else the one node, that was still running and had no error when all others had timed out."""
    suspects: list[tuple[str, int | None]] = []
    for item in evidence:
        if found := item.outcome["fault"]:
            suspects += [(item.node, rank) for rank in found.get("unaffected", [])]
        elif item.outcome["halted_by"]:
            suspects.append((item.node, None))
    if len(suspects) != 1:
        return None
    node, rank = suspects[0]
    seen = [one for item in evidence if item.node == node for one in item.outcome.get("ranks", [])]
    is_waiting = [one["waiting"] is not None for one in seen if rank in (None, one["rank"])]
    return None if is_waiting and all(is_waiting) else suspects[0]  # it would have timed out a moment later


def _kept_waiting(rank: int | None, victim: Cause) -> Fault:
    who = victim["node"] if victim["worker"] is None else f"rank {victim['worker']} on {victim['node']}"
    found = fault("hang", "hang", f"it alone did not time out, so it probably hung; {who} gave up: {victim['message']}")
    found["worker"], found["lines"], found["next_step"] = rank, victim["lines"], victim.get("next_step", "")
    return found


def _stall(rules: Rules, evidence: Sequence[Evidence]) -> tuple[str, Fault]:
    found = fault("stall", "stall", f"no node printed anything for {rules['stall_timeout']:g} s")
    groups = group_stacks(stack for item in evidence for stack in item.outcome["stacks"])
    found["lines"] = describe_stacks(groups[:4], depth=8)
    if len(groups) < 2:
        return next(item.node for item in evidence if item.outcome["halted_by"]), found
    odd = groups[0][0]
    if _ordinariness(groups[0]) == _ordinariness(groups[1]):  # NCCL waits at the next use of a tensor, in anyone's code
        found["message"] += f"; either {_worker_name(odd)} or {_worker_name(groups[1][0])} may be holding up the other"
    else:
        found["worker"] = odd["rank"]
        found["message"] += f"; {_worker_name(odd)} is not where the others are"
    return odd["node"], found


def _own_exit_code(result: Outcome) -> int:
    if result["halted_by"] in ("stall", "hang"):
        return _EXIT_CODES["stall"]
    if result["halted_by"] is None and result["exit_code"]:
        return result["exit_code"]
    return 1  # it was already failing when Spin's signal came, and its exit code reflects the signal


def _final_state(item: Evidence, cause: Cause | None, rules: Rules) -> FinalNodeState:
    state, found = node_state(item.outcome), item.outcome["fault"]
    if cause and cause["node"] == item.node:
        return "failed" if state == "stopped" and cause["kind"] != "timeout" else state
    return "stopped" if state == "failed" and found and found["collateral"] and not rules["keep_going"] else state
