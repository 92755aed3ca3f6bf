"""Reading what a process says as it aborts or crashes: the C++ runtime's and NCCL's lines, and faulthandler's."""

from __future__ import annotations

import itertools
import re
import signal
from typing import NamedTuple, Sequence

from spin_agent.jobs.output import tracebacks

# The group holds the explanation. Of those that match, the first pattern explains best.
_EXPLANATIONS = (
    r"what\(\): +(\S.*)",
    r"thread terminated with exception: (.+)",
    r"\[F[\d :.]{0,40}\w+\.c\w*:\d+\] (.+)",
    r"(Watchdog caught collective operation timeout.*)",
    r"libc\+\+abi: terminating (.+)",
    r"^((?:free|malloc\w*|realloc|munmap_chunk)\(\): .+|double free .+|corrupted .+|\*\*\* .+ \*\*\*.*)",
    r"^([^\s:]+: [^\s:]+:\d+: .{0,500}Assertion .+)",
    r"^((?:OMP: Error|LLVM ERROR|Memory access fault by GPU).+)",
    r"^Fatal Python error: (\w+: .+)",
    r"(terminate called .+)",
)
_ANY_EXPLANATION = "|".join(_EXPLANATIONS)
_REPORTER = r"^(\[(PG [^\]]{1,80})?Rank \d+\] |(NCCL|Process group) watchdog thread terminated with exception: )+"
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
_FATAL = "Fatal Python error: "
_WARM_START = "/spin_agent/worker/warm/"  # its frames lie below the script's
_MOST_LINES = 8  # of one explanation


class Explanation(NamedTuple):
    lines: list[str]  # as they were printed
    text: list[str]  # without the marks of the logger and the thread that reported it


class Dump(NamedTuple):
    signal: int
    stack: list[str]  # a heading, and then frames with the innermost first


def explains(line: str) -> bool:
    return bool(re.search(_ANY_EXPLANATION, line))


def explanation(lines: Sequence[str]) -> Explanation | None:
    """The message that explains an abort, however many C++ frames follow it."""
    for pattern in _EXPLANATIONS:
        for at in reversed(range(len(lines))):
            if found := re.search(pattern, lines[at]):
                rest = list(itertools.takewhile(continues, lines[at + 1 : at + _MOST_LINES]))
                return Explanation([lines[at], *rest], [re.sub(_REPORTER, "", found[1]), *rest])
    return None


def continues(line: str) -> bool:
    """Whether the line can be a later line of a message from C++."""
    begins_another = line.startswith(("[", _FATAL, "Traceback", "Aborted")) or "(core dumped)" in line or explains(line)
    return not begins_another and not tracebacks.is_native_frame(line)


def device_assertion(lines: Sequence[str]) -> str | None:
    """A kernel's failed assertion. CUDA prints it for each thread, long before the error that says there was one."""
    found = (
        re.search(r"(\w{1,80}\.cuh?:\d+): .{0,500}?thread: \[[\d,]+\] (Assertion `.+?` failed)", one) for one in lines
    )
    return next((f"{one[1]}: {one[2]}" for one in found if one), None)


def dump(lines: Sequence[str]) -> Dump | None:
    """faulthandler's report of a fatal signal. If a thread with no Python crashed, the stack is the main thread's."""
    starts = [at for at, line in enumerate(lines) if line.startswith(_FATAL) and line[len(_FATAL) :] in _SIGNALS]
    if not starts:
        return None
    threads: list[list[str]] = [[]]
    for line in lines[starts[-1] + 1 :]:
        if line.endswith("(most recent call first):") and not tracebacks.is_native_frame(line):
            threads.append([line])
        elif line.startswith('  File "'):
            threads[-1].append(line)
    stack = next((thread for thread in threads[1:] if thread[0].startswith("Current")), threads[-1])
    frames = itertools.takewhile(lambda frame: _WARM_START not in frame, stack[1:])
    return Dump(_SIGNALS[lines[starts[-1]][len(_FATAL) :]], [f"{lines[starts[-1]]} (most recent call first):", *frames])
