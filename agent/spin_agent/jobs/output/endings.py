"""Why one process failed, from all that is known of its end. The process may have reported it, or a log may show it."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple, Sequence

from spin_agent.jobs.output import crashes, symptoms, tracebacks
from spin_agent.jobs.output.tracebacks import Raised
from spin_agent.shared.jobs import Fault, fault

LONGEST_LINE = 1000
MOST_LINES = 80
_LAST_LINES = 12
_NEAR_THE_END = 20  # lines; an earlier traceback was caught, and the program went on
_LAUNCHERS_OWN = "ChildFailedError|SignalException"
_CONTROL_FLOW = ("StopIteration", "_queue.Empty")
_HAS_MORE_LINES = r"NCCL [Ee]rror|(CUDA|HIP) error|in DataLoader worker process|: *$"
_BOILERPLATE = (
    "CUDA kernel errors might be asynchronously",
    "For debugging consider passing",
    "Compile with `TORCH_USE_",
    "Search for `cudaError",
)


class Ending(NamedTuple):
    rank: int | None
    code: int | None  # negative for a signal; None if it is unknown, or the process still runs
    output: Sequence[str]  # its last lines
    traceback: Sequence[str] = ()  # of the exception that ended it, if that is known apart from its output
    dump: Sequence[str] = ()  # what faulthandler wrote to a file of its own


def explain(ending: Ending, project: str, oom_killed: bool) -> Fault | None:
    """None if nothing shows that the process failed. `project` is the folder that file names are relative to."""
    dump = crashes.dump(ending.dump or (ending.output if ending.code != 1 else ()))
    code = -dump.signal if dump else ending.code
    raised = _exception(ending, project)
    # A process often aborts as it exits after an exception. Other signals have nothing to do with a printed traceback.
    if code and code < 0 and not (raised and ending.traceback):
        found = _signal(ending, -code, dump, project, oom_killed)
        if raised and code == -signal.SIGABRT and not _outweighs(found, raised):
            found = raised
    elif raised:
        found = raised
    elif code:
        found = fault("exit", "exit", f"exited with code {code}")
        _classify(found, "\n".join(ending.output[-3:]), symptoms.blames_a_peer("\n".join(ending.output[-3:])))
    elif (said := crashes.explanation(ending.output)) and symptoms.is_timeout(text := _one_line(said.text)):
        found = fault("exit", "exit", text)  # NCCL's watchdog has given up, and has yet to abort
        _classify(found, text, collateral=True)
    else:
        return None
    if "device-side assert" in found["message"] and (assertion := crashes.device_assertion(ending.output)):
        found["message"] += f" ({assertion})"
    found["worker"], found["worker_exit_code"] = ending.rank, code
    found["message"] = _shortened(found["message"])
    found["lines"] = _shown(found["lines"] or ending.output[-_LAST_LINES:])
    return found


def _outweighs(abort: Fault, raised: Fault) -> bool:
    """Whether an abort has an explanation of its own, and the exception before it is no better."""
    is_explained = ":" in abort["message"] and "terminate called" not in abort["message"]
    return is_explained and (raised["collateral"] or not abort["collateral"])


def _exception(ending: Ending, project: str) -> Fault | None:
    if ending.traceback:
        return _from_traceback(ending.traceback, project, is_whole=True)
    found, later = [], 0
    for lines in reversed(tracebacks.split(ending.output)):
        chain = tracebacks.chain(lines)
        later += len(tracebacks.without_frames(chain[-1].text[1:])) if chain else 0
        if later > _NEAR_THE_END:
            break
        if chain and not re.search(_LAUNCHERS_OWN, chain[-1].name):
            found.append(_from_traceback(lines, project, is_whole=False))
    return min(found, key=lambda one: one["collateral"], default=None)


def _from_traceback(lines: Sequence[str], project: str, is_whole: bool) -> Fault:
    """The first exception of a chain says whose fault it is: a victim's handler may fail, and so may a culprit's."""
    chain = tracebacks.chain(lines) or [Raised([_headline(lines)], "")]
    chain = [raised for raised in chain[:-1] if raised.name not in _CONTROL_FLOW] + chain[-1:]
    texts = [_one_line(_message(raised, is_whole or raised is not chain[-1])) for raised in chain]
    collateral = [symptoms.is_collateral(raised, text) for raised, text in zip(chain, texts)]
    shown = 0 if collateral[-1] and not collateral[0] else -1
    found = fault("exit", "exception", texts[shown])
    _classify(found, "\n".join(texts), collateral[0])
    found["lines"] = list(lines)
    if shown == 0:
        lines = lines[: lines.index(chain[0].text[0])]
    _locate(found, lines[::-1], project)
    return found


def _headline(lines: Sequence[str]) -> str:
    """The line that names an exception that has no frames, or is a group, whose lines are all indented."""
    bare = [line.lstrip(" |") for line in lines]
    return next((line for line in bare if re.match(r"[\w.]+(:|$)", line)), bare[-1])


def _message(raised: Raised, is_whole: bool) -> list[str]:
    """A log does not show where a message ends, so only the kinds that are known to go on get more than a line."""
    lines = tracebacks.without_frames(raised.text)
    if is_whole:
        return lines
    more = lines[1:4] if re.search(_HAS_MORE_LINES, lines[0]) else []
    return lines[:1] + (more[:1] if "DataLoader" in lines[0] else [line for line in more if crashes.continues(line)])


def _signal(ending: Ending, number: int, dump: crashes.Dump | None, project: str, oom_killed: bool) -> Fault:
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    found = fault("signal", "signal", f"killed by {name}")
    if number == signal.SIGKILL and oom_killed:
        found = fault("oom", "oom-kill", "killed by the kernel's OOM killer: the node or its cgroup ran out of memory")
    if number == signal.SIGABRT and (said := crashes.explanation(ending.output)):
        found["message"] += f": {_one_line(said.text)}"
        found["lines"] = said.lines
    if dump:
        found["lines"] = [*(found["lines"] or (ending.output[-3:] if ending.dump else ())), *dump.stack]
        _locate(found, dump.stack, project)
    _classify(found, found["message"], symptoms.blames_a_peer(found["message"]))
    return found


def _classify(found: Fault, text: str, collateral: bool) -> None:
    found["collateral"] = collateral
    if collateral and symptoms.is_timeout(text):
        found["timed_out"] = True
    if found["detail"] != "exit" and not collateral and symptoms.is_out_of_gpu_memory(text):
        found["kind"], found["detail"] = "oom", "cuda-oom"
    if step := symptoms.next_step(text):
        found["next_step"] = step


def _locate(found: Fault, innermost_first: Sequence[str], project: str) -> None:
    if place := tracebacks.users_frame(innermost_first, project):
        found["file"], found["line"] = place


def _one_line(lines: Sequence[str]) -> str:
    return _shortened(" ".join(line.strip() for line in lines if not line.startswith(_BOILERPLATE)))


def _shortened(line: str) -> str:
    return line if len(line) <= LONGEST_LINE else f"{line[: LONGEST_LINE - 305]} ... {line[-300:]}"


def _shown(lines: Sequence[str]) -> list[str]:
    kept = [_shortened(line) for line in lines if not tracebacks.is_native_frame(line)]
    if len(kept) <= MOST_LINES:
        return kept
    head, tail = MOST_LINES // 4, MOST_LINES - MOST_LINES // 4 - 1
    return [*kept[:head], f"({len(kept) - head - tail} lines are left out)", *kept[-tail:]]
