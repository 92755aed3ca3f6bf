"""Fetching chunks from the members that have them."""

from __future__ import annotations

import collections
from typing import Callable, Iterable, Mapping, Sequence

from spin_agent.jobs.checkpoints.calls import UNREACHABLE, Calls, Check, in_parallel
from spin_agent.jobs.checkpoints.generation import File
from spin_agent.shared import chunks
from spin_agent.shared.errors import AgentError

MISSING = "missing"
_BATCH = 16 << 20
_THREADS = 2  # TLS gives up the interpreter's lock every 16 kB, so more would only contend for it


def fetch(
    calls: Calls,
    files: Iterable[tuple[str, File]],
    sources_of: Callable[[File], Sequence[str]],
    is_wanted: Callable[[str], bool],
    deliver: Callable[[memoryview], object],
    check: Check,
    relay: str | None = None,
) -> None:
    """Ask each file's sources in turn. `deliver` knows a chunk by its hash, so a damaged one stays wanted.

    The `relay` is asked first. It is fetching the same chunks, and waits a little for them.
    """
    by_sources: dict[tuple[str, ...], dict[str, int]] = collections.defaultdict(dict)
    paths: dict[str, str] = {}
    for path, file in files:
        if wanted := {name: size for name, _, size in file.entry.chunks() if name not in paths and is_wanted(name)}:
            by_sources[tuple(sources_of(file))].update(wanted)
            paths.update(dict.fromkeys(wanted, path))
    failed: dict[str, AgentError] = {}

    def fetch_batch(work: tuple[Sequence[str], list[str]]) -> None:
        sources, names = work
        for position, source in enumerate([relay, *sources]):
            check()
            if source and source != calls.me and source not in failed:
                try:
                    for data in calls.chunks(source, names, as_relay=position == 0):
                        deliver(data)
                        check()
                except AgentError as error:
                    if error.code != UNREACHABLE:
                        raise
                    failed[source] = error
                if not (names := [name for name in names if is_wanted(name)]):
                    return
        raise _missing(paths[names[0]], {source: failed[source] for source in sources if source in failed})

    batches = (
        (sources, batch) for sources, sizes in by_sources.items() for batch in chunks.batches(sizes.items(), _BATCH)
    )
    in_parallel(batches, fetch_batch, _THREADS)


def _missing(path: str, failed: Mapping[str, AgentError]) -> AgentError:
    why = f" ({next(iter(failed.values())).cause})" if failed else ""
    return AgentError(f"no node that answers has {path}{why}", code=MISSING)
