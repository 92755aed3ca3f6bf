"""When silence ends an attempt, and how it enters the verdict."""

from __future__ import annotations

import collections

from spin_agent.jobs.supervise.view import View
from spin_agent.shared import verdict
from spin_agent.shared.jobs import Verdict
from spin_agent.shared.verdict import Evidence


def fatal(view: View, now: float) -> tuple[str, str] | None:
    """If this rank must end its processes, the member to blame and the words for it."""
    presence = view.presence
    if len(view.ranks) == 1:
        # It cannot tell its own outage from its spares', unless the controller has fallen silent with them.
        is_cut_off = view.may_replace and view.seems_cut_off() and view.controller.is_overdue(now)
        return (view.me, "it lost touch with its spares and the controller") if is_cut_off else None
    lost = [one for one in {*presence.absent, *presence.refused} if view.is_needed(one) and view.is_lost(one, now)]
    if not lost:
        return None
    if len(presence.absent) > 1 and not presence.present and not presence.refused:
        return view.me, "it lost touch with all the other nodes"
    first = min(lost, key=view.positions.__getitem__)
    return first, _silence(view, first, now)


def judge(view: View, now: float) -> Verdict:
    """The coordinator's verdict on an attempt in which every rank has ended or is absent."""
    witnesses = len(view.presence.present) + 1
    blame = _most_missed(view) if view.ranks.isdisjoint(view.presence.absent) else {}
    evidence = [_evidence(view, member, blame.get(member), witnesses, now) for member in view.plan["ranks"]]
    return {**verdict.judge(view.rules, evidence, view.plan["attempt"], witnesses, view.me), "not_restarted": None}


def _most_missed(view: View) -> dict[str, str]:
    """Ranks that lost each other, and are in touch again, have nothing to show but whom each of them missed."""
    missed = [report.status["missed"] for report in view.reports.values() if report.status["missed"]]
    counts = collections.Counter(member for member, _ in missed)
    return dict(sorted(missed, key=lambda one: (counts[one[0]], view.positions[one[0]]))[-1:])


def _evidence(view: View, member: str, blame: str | None, witnesses: int, now: float) -> Evidence:
    status, absent = view.status_of(member), view.presence.absent
    if status and (result := status["outcome"]):
        when = view.reports[member].time - status["age"]
        has_own_fault = result["fault"] and not result["fault"]["collateral"]
        if has_own_fault or (verdict.succeeded(result) and not (view.halt and view.is_needed(member))):
            return Evidence(member, when, result)
        if member not in absent:
            return Evidence(member, when, verdict.lost(blame) if blame else result)
    message = _silence(view, member, now)
    if 2 * witnesses <= len(view.order) and member not in view.presence.refused:
        message += f" ({view.me} is in no majority, and may be the one that was cut off)"
    return Evidence(member, absent[member], verdict.lost(message))


def _silence(view: View, member: str, now: float) -> str:
    if member in view.presence.refused:
        return "its supervisor is gone: it was killed, or the node restarted"
    seconds = view.limit if view.is_lost(member, now) else view.rules["lost_after"]
    return f"it did not answer {view.me} for {seconds:g} s"
