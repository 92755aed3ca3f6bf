"""The first request for a new job's output. It is sent with the job itself, which saves a round trip."""

from __future__ import annotations

from spin_agent.shared.operations import Request
from spin_agent.shared.operations.jobs import Cursor, Output, read_log

SHORT_JOB = 0.4  # seconds; a job that ends within this is followed with one request to each node


def request(job: str) -> Request[Output]:
    """The request that a follower of all its ranks begins with."""
    start = Cursor(attempt=0, offsets={})
    return read_log(job=job, cursor=start, ranks=None, wait=0.0, linger=SHORT_JOB, typing=False)
