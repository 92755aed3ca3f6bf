"""What went wrong on one node, read from its exit code and the end of its output.

This is the fallback for workers that do not report for themselves. The output may hold anything, so numbers are limited
to a length that `int` accepts. No search may take quadratic time, because a regular expression holds the GIL and would
stop the supervisor's heartbeats.
"""

from __future__ import annotations

import re
import signal
from typing import Mapping, NamedTuple, Sequence

from spin_agent.jobs.output import crashes, tracebacks
from spin_agent.jobs.output.endings import Ending, explain
from spin_agent.shared.jobs import Fault

_FIRST_FAILED_WORKER = r"failed \(exitcode: (-?\d{1,9})\) local_rank: (\d{1,9})"
_SUMMARISED_WORKER = r"rank +: (\d{1,9}) \(local_rank: (\d{1,9})\)\n +exitcode +: (-?\d{1,9})"
_RANK_MARK = r"\[rank(\d{1,9})\]:( ?)"  # torch's own; only a traceback's lines have the space
_TEE_MARK = r"\[([A-Za-z_-]{1,40})(\d{1,9})\]:"  # the role and the local rank
_TORCHRUN_LOG = (
    r"[IWE]\d{4} [\d:.]+ +\d+ \S*torch/distributed/|\[[\d :,-]+\] torch\.distributed\.|[A-Z]+:torch\.distributed\."
)
_SIGNALLED_TORCHRUN = r"SignalException: Process \d+ got signal: (\d{1,9})"
_ENDING_WORKERS = rb"torch[./]distributed[./]\S{1,100}[ :](\[WARNING\] )?Sending process \d+ closing signal"
_MAY_OUTLIVE_WORKERS = r"max.restarts(?![= ]0\b)|--nnodes[= ]\d+:"  # it restarts them, or is elastic
_MOST_READ, _LONGEST_READ = 2000, 2000  # lines, and characters of each


class _Summary(NamedTuple):
    """What torchrun says of its workers."""

    codes: dict[int | None, int]  # of those that failed by themselves, by rank; None until it has listed the ranks
    ended: list[int]  # the ranks that it ended itself
    first_rank: int | None  # of the node


class _Line(NamedTuple):
    text: str
    rank: int | None
    marked: bool  # torch's excepthook printed it


def fails_with_a_worker(argv: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether the command is a torchrun that exits when any one of its workers fails."""
    text = " ".join(argv)
    is_torchrun = re.search(r"\btorchrun\b|torch\.distributed\.(run|launch)\b", text)
    return bool(is_torchrun) and not re.search(r"[;|&\n]", text) and not may_outlive_workers(argv, env)


def may_outlive_workers(argv: Sequence[str], env: Mapping[str, str]) -> bool:
    return bool(re.search(_MAY_OUTLIVE_WORKERS, " ".join(argv))) or env.get("PET_MAX_RESTARTS", "0") != "0"


def is_ending_workers(output: bytes) -> bool:
    """Whether torchrun says that it is ending its workers. It says so when one fails, but exits only after the rest."""
    return b" closing signal" in output and bool(re.search(_ENDING_WORKERS, output))


def diagnose(output: str, exit_code: int | None, oom_killed: bool, project: str = "") -> Fault | None:
    """Find why the command failed. If Spin halted it, `exit_code` is None and `output` is what it printed just before.

    `oom_killed` says whether the kernel's OOM killer has recently killed any process.
    """
    if exit_code == 0:
        return None
    summary, lines = _read(output)
    if summary.codes:
        endings = _workers_endings(summary.codes, lines)
    else:
        signalled = re.search(_SIGNALLED_TORCHRUN, "\n".join(line.text for line in lines[-3:]))
        code = -int(signalled[1]) if signalled else as_returncode(exit_code)  # Spin diagnoses before it signals
        endings = _commands_endings(code or exit_code, lines)
    faults = [explain(ending, project, oom_killed) for ending in endings]
    found = first_fault(faults)
    if found and found.get("timed_out"):
        found["unaffected"] = sorted(set(summary.ended) - {other["worker"] for other in faults if other})
    if found and not summary.codes:
        found["worker_exit_code"] = None
    elif found and found["worker_exit_code"] is None:
        found["worker_exit_code"] = 1  # this worker raised, though torchrun noticed another one first
    return found


def first_fault(faults: Sequence[Fault | None]) -> Fault | None:
    """The first fault that is a process's own, or else the first at all."""
    return min(filter(None, faults), key=lambda found: found["collateral"], default=None)


def as_returncode(exit_code: int | None) -> int | None:
    """Undo a shell's 128+N for a signal."""
    return 128 - exit_code if exit_code and 128 < exit_code < 128 + signal.NSIG else exit_code


def plain_lines(output: str) -> list[str]:
    """The lines as a terminal would leave them, without colours or blank ones."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", output).replace("\r\n", "\n").split("\n")
    return [line.rpartition("\r")[2] for line in lines if line.rpartition("\r")[2].strip()]


def lines_of(rank: int | None, output: str) -> list[str]:
    """The lines that may be this rank's, without their marks."""
    return [line.text for line in _read(output)[1] if rank is None or line.rank in (None, rank)]


def _read(output: str) -> tuple[_Summary, list[_Line]]:
    lines = [line[:_LONGEST_READ] for line in plain_lines(output)[-_MOST_READ:]]
    summary = _summary("\n".join(lines))
    if summary.codes:  # drop torchrun's summary, which blames its own node whatever happened
        lines = lines[: max(at for at, line in enumerate(lines) if re.search(_FIRST_FAILED_WORKER, line))]
    lines = [line for line in lines if not re.match(_TORCHRUN_LOG, line)]
    return summary, [line for line in _attribute(lines, summary.first_rank) if line.text.strip()]


def _summary(output: str) -> _Summary:
    noticed = re.findall(_FIRST_FAILED_WORKER, output)
    if not noticed:
        return _Summary({}, [], None)
    code, local_rank = map(int, noticed[-1])
    listed = [tuple(map(int, worker)) for worker in re.findall(_SUMMARISED_WORKER, output)]
    codes: dict[int | None, int] = {next((rank for rank, local, _ in listed if local == local_rank), None): code or 1}
    # Another worker can die of a lost connection before torchrun looks. Ignore TERM and KILL that torchrun sent.
    sent = (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGKILL if "forcefully exiting" in output else 0)
    codes.update({rank: other for rank, _, other in listed if other not in sent})
    ended = [rank for rank, _, _ in listed if rank not in codes]
    return _Summary(codes, ended, listed[0][0] - listed[0][1] if listed else None)


def _attribute(lines: list[str], first_rank: int | None) -> list[_Line]:
    """Find each line's rank, from the marks of torch and of `torchrun --tee`."""
    # `--role rank` makes the two marks alike, but torch never doubles its own or puts text right after it.
    role_is_rank = any(re.match(r"\[rank\d+\]:(\[rank\d+\]:|[^ \[])", line) for line in lines)
    local_ranks: list[int | None] = []
    found: list[_Line] = []
    speaker = None  # the rank whose message from C++ is going on; only the first line of one is marked
    for line in lines:
        tee = re.match(_TEE_MARK, line)
        tee = tee if tee and (tee[1] != "rank" or role_is_rank) else None
        line = line[tee.end() :] if tee else line
        mark = re.match(_RANK_MARK, line)
        text, rank = (line[mark.end() :], int(mark[1])) if mark else (line, None)
        if tee and rank is not None:
            first_rank = rank - int(tee[2])
        if crashes.explains(text):
            rank = speaker = _speaker(text, found) if rank is None and not tee else rank
        elif rank is None and speaker is not None and crashes.continues(text):
            rank = speaker
        else:
            speaker = None
        local_ranks.append(int(tee[2]) if tee else None)
        found.append(_Line(text, rank, bool(mark and mark[2])))
    return [
        line if local is None or first_rank is None else line._replace(rank=first_rank + local)
        for line, local in zip(found, local_ranks)
    ]


def _speaker(text: str, earlier: list[_Line]) -> int | None:
    """The rank that NCCL's watchdog names is the one in its group, so prefer the mark of the same words in its log."""
    named = re.search(r"\[(PG [^\]]{1,80})?Rank (\d{1,9})\]", text)
    if named is None:
        return None
    logged = (line.rank for line in reversed(earlier[-200:]) if line.rank is not None and named[0] in line.text)
    return next(logged, int(named[2]) if not named[1] or re.match(r"PG (ID )?0 ", named[1]) else None)


def _workers_endings(codes: dict[int | None, int], lines: list[_Line]) -> list[Ending]:
    """Those that torchrun saw fail, and those that printed a traceback but were ended before they could exit."""
    # Workers that share their output cannot be told apart by an unmarked traceback, as under torch 2.1.
    unmarked = [line.text for line in lines if line.rank is None]
    anonymous = [rank for rank, code in codes.items() if code == 1 and not _traceback(rank, lines)]
    is_unclear = len(anonymous) > 1 and bool(tracebacks.split(unmarked))
    endings = [Ending(None, 1, unmarked)] if is_unclear else []
    for rank, code in codes.items():
        if not (is_unclear and rank in anonymous):
            endings.append(_ending(rank, as_returncode(code), lines))
    others = [_ending(rank, None, lines) for rank in _ranks(lines) if rank not in codes]
    return others + endings if list(codes.items()) == [(None, 1)] else endings + others


def _commands_endings(code: int | None, lines: list[_Line]) -> list[Ending]:
    whole = Ending(None, code, [line.text for line in lines if not line.marked])
    if code and code < 0 and code != -signal.SIGABRT:
        return [whole]
    ranks = _ranks(lines)
    if code == -signal.SIGABRT:
        aborted = {line.rank for line in lines if crashes.explains(line.text)}
        endings = [_ending(rank, code if rank in aborted else None, lines) for rank in ranks]
    else:
        endings = [_ending(rank, None, lines) for rank in ranks]
    shown = [ending for ending in endings if explain(ending, "", False)]
    return shown or [whole]


def _ending(rank: int | None, code: int | None, lines: list[_Line]) -> Ending:
    marked = _traceback(rank, lines)
    own = [line.text for line in lines if line.rank == rank or (line.rank is None and (code or marked))]
    if marked and (code is None or code > 0):
        return Ending(rank, code, own, traceback=marked)
    if code is None and any("what():" in line for line in own):
        code = -signal.SIGABRT
    return Ending(rank, code, own)


def _traceback(rank: int | None, lines: list[_Line]) -> list[str]:
    """The last traceback that torch's excepthook printed for the rank. Each of its lines is marked, so it is whole."""
    found = tracebacks.split([line.text for line in lines if line.marked and line.rank == rank])
    return found[-1] if found and tracebacks.chain(found[-1]) else []


def _ranks(lines: list[_Line]) -> list[int]:
    """In the order in which they first showed trouble."""
    troubled = (line.rank for line in lines if line.text.startswith('  File "') or crashes.explains(line.text))
    return [rank for rank in dict.fromkeys(troubled) if rank is not None][:64]
