"""Noting when the shared stream is all one rank's, as with a lone `python train.py`, which gets no pipe of its own."""

from __future__ import annotations

import contextlib
import threading

from spin_agent.jobs.output import streams
from spin_agent.jobs.output.log import LogWriter
from spin_agent.jobs.run.workers import Message, Worker, Workers


class SharedOwner:
    """A lone script may turn out to be a launcher, or to have another rank. All its output is then relabelled."""

    def __init__(self, log: LogWriter, workers: Workers, has_terminal: bool) -> None:
        self.rank: int | None = None
        self._folder, self._workers, self._has_terminal = log.folder, workers, has_terminal
        self._is_described = streams.is_described(log.folder)
        self._began_alone: set[int] = set()
        self._lock = threading.Lock()
        if not (log.size or self._is_described):  # otherwise this is `on_end`, which adds to the job's log
            workers.on("register", self._reconsider)

    def describe(self) -> None:
        """Make sure that the layout's format is on disk."""
        with self._lock:
            if not self._is_described:
                self._save()

    def _reconsider(self, worker: Worker, _: Message) -> None:
        if worker.source == "alone":
            self._began_alone.add(worker.pid)
        everyone = self._workers.all()
        if self._has_terminal:  # no rank has a pipe of its own
            ranks = {one.rank for one in everyone if not one.is_launcher}
        elif any(one.is_launcher for one in everyone):
            ranks = set()
        else:
            ranks = {one.rank for one in everyone if one.pid in self._began_alone}
        rank = ranks.pop() if len(ranks) == 1 else None
        with self._lock:
            if rank != self.rank:
                self.rank = rank
                self._save()

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # then the output cannot be stored either, and that is reported
            streams.describe(self._folder, self.rank)
            self._is_described = True
