"""Questions about jobs' metrics, for controllers and for sweeps.

Much reading, or any with the user's patterns, is done by a process of its own. In the agent it would hold up every
other request, and a pattern that backtracks for ever could not be stopped.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import struct
import subprocess
import sys
from typing import Any, Callable, Mapping, NamedTuple, NoReturn, Sequence

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.metrics.reading import Reading, final_values, known
from spin_agent.jobs.metrics.track import WIDTH, spread
from spin_agent.shared.errors import AgentError
from spin_agent.shared.metrics import Point, find_name
from spin_agent.shared.paths import agent_command
from spin_agent.system.capture import last_lines

_IN_THE_AGENT = 512 << 10  # bytes of log for one request
_FAR_BEHIND, _GLIMPSE = 1 << 20, 256 << 10
_PIECE_TIMEOUT = 10.0  # seconds of processor time for a piece of log that needs a twentieth of one


class Query(NamedTuple):
    folder: str  # the job's
    names: Sequence[str] | None = ()  # the series whose points are wanted; None for all
    tail: int | None = None  # only so many of the latest points
    most: int | None = None  # only so many points, evenly spread
    known: Mapping[str, tuple[str, int]] | None = None  # by name, the edition and count that the asker has already
    hurry: bool = False  # rather than read much, answer from the end of the log


class Answer(NamedTuple):
    last: dict[str, float]
    # By name: the edition, the count of all points, the index of the first one given, and the points' doubles.
    series: dict[str, tuple[str, int, int, bytes]]
    problem: tuple[str, str, str] | None = None  # an AgentError's arguments


def latest(folder: JobFolder, patterns: Sequence[str]) -> dict[str, float]:
    """The last value of each metric."""
    return _only(ask([Query(folder.path)], patterns)).last


def series(folder: JobFolder, name: str, patterns: Sequence[str]) -> list[Point]:
    """One metric so far, by its name as the user typed it."""
    for _, _, _, data in _only(ask([Query(folder.path, [name])], patterns)).series.values():
        rows = struct.iter_unpack("<4d", data)
        return [Point(known(step), seconds, value, known(epoch)) for step, seconds, value, epoch in rows]
    return []


def ask(queries: Sequence[Query], patterns: Sequence[str]) -> list[Answer]:
    allowance = [0 if patterns else _IN_THE_AGENT]
    answers = [_answer(query, patterns, allowance) for query in queries]
    left = [tuple(query) for query, answer in zip(queries, answers) if answer is None]
    others = iter(_ask_apart(left, patterns) if left else ())
    return [answer or Answer._make(next(others)) for answer in answers]


def main() -> None:
    os.nice(10)
    queries, patterns = marshal.load(sys.stdin.buffer)
    signal.signal(signal.SIGVTALRM, _give_up)
    answers = [tuple(_answer(Query._make(query), patterns, None) or ()) for query in queries]
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    marshal.dump(answers, sys.stdout.buffer)


def _give_up(*_: object) -> NoReturn:
    sys.exit("a pattern under `metrics:` takes too long. Remove any repeat inside a repeat, as in (a+)+")


def _ask_apart(queries: list[tuple[Any, ...]], patterns: Sequence[str]) -> Any:
    command, request = agent_command("jobs.metrics.queries"), marshal.dumps((queries, list(patterns)))
    done = subprocess.run(command, input=request, capture_output=True, check=False)
    if done.returncode:
        why = last_lines(done.stderr.decode(errors="replace")) or f"its reader ended with code {done.returncode}"
        raise AgentError(f"the numbers in the log could not be read: {why}")
    return marshal.loads(done.stdout)


def _only(answers: list[Answer]) -> Answer:
    if answers[0].problem:
        raise AgentError(*answers[0].problem)
    return answers[0]


def _answer(query: Query, patterns: Sequence[str], allowance: list[int] | None) -> Answer | None:
    """None if it needs more reading than is left of the allowance."""
    folder = JobFolder(query.folder)
    if query.names is not None and not query.names and (last := final_values(folder, patterns)) is not None:
        return Answer(last, {})
    if allowance and allowance[0] < 0:
        return None
    try:
        reading = _reading(folder, patterns)
        with reading.opened(wait=not query.hurry) as is_open:
            if query.hurry and (not is_open or reading.unread() > _FAR_BEHIND):
                reading.skip_to_the_end(_GLIMPSE)
            if allowance:
                allowance[0] -= reading.unread()
                if allowance[0] < 0:
                    return None
            reading.catch_up(_guard(allowance is None and bool(patterns)))
            return Answer(reading.last_values(), _points(reading, query))
    except (OSError, AgentError) as error:
        problem = AgentError.of(error)
        return Answer({}, {}, (problem.cause, problem.next_step, problem.code))


def _reading(folder: JobFolder, patterns: Sequence[str]) -> Reading:
    try:
        return Reading(folder, patterns)
    except ValueError as error:  # the controller's Python is newer, and took it
        raise AgentError(f"this node's Python cannot use a pattern under `metrics:`: {error}", "Simplify it.") from None


def _guard(is_timed: bool) -> Callable[[], object]:
    return lambda: is_timed and signal.setitimer(signal.ITIMER_VIRTUAL, _PIECE_TIMEOUT)


def _points(reading: Reading, query: Query) -> dict[str, tuple[str, int, int, bytes]]:
    found, answers = reading.series(), {}
    for name in found if query.names is None else filter(None, (find_name(one, found) for one in query.names)):
        key, track = found[name]
        edition, start = track.edition, 0
        if reading.is_tangled(key):
            points = reading.points(key, track)
            edition, count = edition + str(len(track) - len(points) // WIDTH), len(points) // WIDTH
        else:
            points, count = None, len(track)
        with contextlib.suppress(KeyError):
            had_edition, had = (query.known or {})[name]
            start = max(min(had, count) - 1, 0) if had_edition == edition else 0  # the last may have been replaced
        start = max(start, count - (query.tail or count))
        points = track.points(start) if points is None else points[start * WIDTH :]
        points = spread(points, query.most or count)
        if sys.byteorder == "big":
            points.byteswap()
        answers[name] = edition, count, start, points.tobytes()
    return answers
