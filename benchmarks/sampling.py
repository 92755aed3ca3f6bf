"""Taking samples fairly."""

from pathlib import Path
from typing import NamedTuple

from .rows import MB


class Sample(NamedTuple):
    """One whole command on the controller."""

    began: float  # by time.monotonic(), which all the hosts of a cluster share
    seconds: float
    sent: int  # bytes, by the counter of the controller's interface
    memory: int  # bytes; the peak resident size of the command, or of its largest child
    stdout: Path  # until the next command


class WrongResult(Exception):
    """What was timed did not do its work."""


def check(condition, complaint):
    if not condition:
        raise WrongResult(complaint)


def interleave(repeats, *contenders):
    """Call each in turn, round after round, so that changes in load fall on all alike. Returns a list for each."""
    samples = [[] for _ in contenders]
    turns = list(zip(contenders, samples, strict=True))
    for _ in range(repeats):
        for contender, results in turns:
            results.append(contender())
        turns.reverse()  # none is always first
    return samples


def seconds(samples):
    return [sample.seconds for sample in samples]


def megabytes_sent(samples):
    return [sample.sent / MB for sample in samples]


def peak_megabytes(samples):
    return [sample.memory / MB for sample in samples]
