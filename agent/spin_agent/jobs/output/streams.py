"""The streams that an attempt's output is stored in, each in the form of log.py.

    attempt-<n>/                the shared stream: the launcher's output, and all else that is not a rank's own
    attempt-<n>/rank-<r>/       one rank's stream
    attempt-<n>/streams.json    the layout's format, and the rank that the shared stream belongs to, if it does

An attempt without streams.json has only the shared stream, as in format 1.
"""

from __future__ import annotations

import contextlib
import os

from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations.jobs import SHARED

_FORMAT = 2
_RANK = "rank-"
_RECORD = "streams.json"


def folder_of(attempt_folder: str, stream: int) -> str:
    return attempt_folder if stream == SHARED else f"{attempt_folder}/{_RANK}{stream}"


def key(attempt: int, stream: int) -> str:
    """A stream's name in a cursor, and in the `log_sizes` of a job's state."""
    return folder_of(str(attempt), stream)


def parse_key(text: str) -> tuple[int, int]:
    attempt, _, rank = text.partition(f"/{_RANK}")
    return int(attempt), int(rank) if rank else SHARED


def ranks(attempt_folder: str) -> list[int]:
    names = []
    with contextlib.suppress(FileNotFoundError):
        names = [name[len(_RANK) :] for name in os.listdir(attempt_folder) if name.startswith(_RANK)]
    return sorted(int(name) for name in names if name.isdecimal())


def is_described(attempt_folder: str) -> bool:
    return os.path.exists(f"{attempt_folder}/{_RECORD}")


def describe(attempt_folder: str, shared_rank: int | None) -> None:
    record = {"format": _FORMAT, "shared_rank": shared_rank}
    records.write_record(f"{attempt_folder}/{_RECORD}", record, durable=False)


def shared_rank(attempt_folder: str) -> int | None:
    """Raises if the layout is newer than this Spin."""
    try:
        record = records.read_record(f"{attempt_folder}/{_RECORD}")
    except AgentError as error:
        if error.code != "damaged":  # a power cut can leave it empty, and the output is whole without it
            raise
        return None
    rank: int | None = record["shared_rank"] if record else None
    return rank
