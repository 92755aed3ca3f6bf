"""Checking what a peer sends before anything acts on it, since a missing field would raise much later.

A shape is a type, a tuple of alternatives, a dict of the fields that must be there, or a predicate.
"""

from __future__ import annotations

from typing import Any, Callable, cast

from spin_agent.jobs.supervise.status import USUAL, Status
from spin_agent.shared.errors import AgentError


def check(value: Any, shape: Any) -> None:
    if not _fits(value, shape):
        raise AgentError("a peer sent a malformed message", "This is a bug in Spin.")


def status(sent: dict[str, Any]) -> Status:
    check(sent, {name: shape for name, shape in STATUS.items() if name in sent or name not in USUAL})
    return cast(Status, {**USUAL, **sent})


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, type):
        return isinstance(value, shape)
    if isinstance(shape, tuple):
        return any(_fits(value, alternative) for alternative in shape)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(name in value and _fits(value[name], shape[name]) for name in shape)
    return bool(shape(value))


def _list_of(shape: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(_fits(item, shape) for item in value)


def _row(*shapes: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and len(value) == len(shapes) and all(map(_fits, value, shapes))


def _values_of(shape: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(_fits(item, shape) for item in value.values())


_NONE = type(None)
_NUMBER, _INT_OR_NONE, _STR_OR_NONE, _STRINGS = (int, float), (int, _NONE), (str, _NONE), _list_of(str)
FAULT = {
    "kind": str,
    "detail": str,
    "message": str,
    "worker": _INT_OR_NONE,
    "worker_exit_code": _INT_OR_NONE,
    "lines": _STRINGS,
    "collateral": bool,
}
_CAUSE = ({**FAULT, "node": str}, _NONE)
_STACK = {"node": str, "rank": _INT_OR_NONE, "pid": int, "frames": _STRINGS}
_OUTCOME = {"exit_code": _INT_OR_NONE, "halted_by": _STR_OR_NONE, "fault": (FAULT, _NONE), "stacks": _list_of(_STACK)}

_JUDGEMENT = {"state": str, "exit_code": int, "cause": _CAUSE, "witnesses": int, "decider": str}
_ROLL = {"epoch": int, "uncounted": _STRINGS, "readiness": int, "admitted": _values_of(_row(int, int))}
_PLAN = {
    "replaced": _values_of(str),
    "spares": _STRINGS,
    "port": int,
    "delay": _NUMBER,
    "after": _CAUSE,
    "roll": _ROLL,
    "failures": int,
    "repeats": int,
}
_BALLOT = _row(int, int, int)
_PROPOSAL = ({"ballot": _BALLOT, "plan": (_PLAN, _NONE)}, _NONE)
_RUNS = _list_of(_row(int, str, _INT_OR_NONE))

VERDICT = {**_JUDGEMENT, "nodes": _values_of(_row(str, _INT_OR_NONE)), "attempt": int}
STATUS = {
    "sender": str,
    "incarnation": int,
    "sequence": int,
    "attempt": int,
    "head": int,
    "probe": bool,
    "started": bool,
    "ended": bool,
    "halt": _STR_OR_NONE,
    "stop": (_NONE, _row(str, _NUMBER)),
    "missed": (_NONE, _row(str, str)),
    "outcome": (_NONE, _OUTCOME),
    "age": _NUMBER,
    "quiet": _NUMBER,
    "still": (_NONE, _NUMBER),
    "paused": bool,
    "port": int,
    "lacks": _STR_OR_NONE,
    "forgot": _INT_OR_NONE,
    "roll": (_NONE, _ROLL),
    "proposal": _PROPOSAL,
    "vote": (_NONE, {"promised": _BALLOT, "accepted": _PROPOSAL}),
    "abstains": bool,
    "waiting_for": (_NONE, {"what": str, "nodes": _STRINGS, "until": (_NONE, _NUMBER)}),
    "decider": _STR_OR_NONE,
    "over": bool,
    "plan": (_NONE, _PLAN),
    "verdict": (_NONE, {**_JUDGEMENT, "runs": _RUNS, "not_restarted": _STR_OR_NONE}),
}
