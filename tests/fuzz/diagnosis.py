"""A job's output, from which the cause of its failure is read."""

import json
from pathlib import Path

from spin_agent.jobs.output.diagnosis import diagnose, is_ending_workers
from spin_agent.jobs.output.endings import LONGEST_LINE, MOST_LINES
from spin_agent.jobs.supervise import shapes

RECORDED = sorted(Path(__file__).parents[1].joinpath("agent/jobs/output/torchrun_output").iterdir())
SEEDS = [
    b"failed (exitcode: 1) local_rank: 0\r 50%\n",
    b"failed (exit\x1b[31mcode: -9) local_rank: 1\r\n  rank      : 3 (local_rank: 1)\n  exitcode  : -9\n",
    b'[rank1]: Traceback (most recent call last):\n[rank1]:   File "a.py", line 1\n[rank1]: KeyError: 3\n',
    b"SignalException: Process 12 got signal: 15\n",
    *(path.read_bytes() for path in RECORDED),
]


def checker(scratch):
    return check


def check(data):
    is_ending_workers(data)
    output = data.decode(errors="replace")
    assert diagnose(output, 0, False) is None
    for exit_code in (None, 1, 3, 134, 137):
        found = diagnose(output, exit_code, oom_killed=len(data) % 2 == 0)
        assert found or exit_code is None, "a failure always has a cause"
        if found:
            shapes.check(json.loads(json.dumps(found)), shapes.FAULT)  # or the other nodes would ignore it
            assert found["message"].encode() and len(found["lines"]) <= MOST_LINES
            assert all(len(line) <= LONGEST_LINE for line in (found["message"], *found["lines"]))
