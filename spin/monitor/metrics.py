"""Reading a job's numbers from its log, a little more each time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from spin.config import Node
from spin.core.parallel import each
from spin.errors import Refused, SpinError, combine
from spin.jobs.info import JobInfo
from spin.monitor.numbers import Collector, Series
from spin.transport.connections import Connections
from spin.transport.context import Context
from spin_agent.shared.operations.jobs import Cursor, Output, read_log, seek_log

_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*[\r\n]")  # each state of a progress bar counts


@dataclass(frozen=True)
class JobMetrics:
    id: str
    name: str | None
    node: str | None  # whose output the numbers are from
    series: Series


class MetricsReader:
    """Most programs log on the first rank and some on the last, so those two nodes are tried, in that order."""

    def __init__(self, job: str, tail: int | None = None) -> None:
        self._job, self._tail = job, tail
        self._logs: dict[Node, _NodeLog] = {}

    def read(self, context: Context, info: JobInfo) -> JobMetrics:
        by_name = {node.name: node for node in context.members}
        ranks = [by_name[node.name] for node in info.nodes if node.name in by_name]
        errors = []
        for node in dict.fromkeys([*ranks[:1], *ranks[-1:]]):
            log = self._logs.setdefault(node, _NodeLog(context.connections, node, self._job, self._tail))
            try:
                log.catch_up()
            except SpinError as error:
                if not (isinstance(error, Refused) and error.code == "unknown-job"):
                    errors.append(error)
            if series := log.numbers.series():
                return JobMetrics(info.id, info.name, node.name, series)
        if errors:
            raise combine(errors)
        return JobMetrics(info.id, info.name, None, {})


def read_all(context: Context, jobs: Sequence[JobInfo]) -> list[JobMetrics]:
    by_id = {job.id: job for job in jobs}
    return list(each(by_id, lambda job: MetricsReader(job).read(context, by_id[job])).all().values())


class _NodeLog:
    def __init__(self, connections: Connections, node: Node, job: str, tail: int | None) -> None:
        self.numbers = Collector(tail)
        self._connections, self._node, self._job, self._tail = connections, node, job, tail
        self._cursor: Cursor | None = None
        self._unfinished: dict[int, bytes] = {}  # by stream
        self._began: float | None = None
        self._now = 0.0
        self._over = False

    def catch_up(self) -> None:
        cursor = self._cursor or self._connections.call(
            self._node, seek_log(job=self._job, tail=self._tail, since=None)
        )
        more = not self._over
        while more:
            output = self._connections.call(self._node, read_log(job=self._job, cursor=cursor))
            self._feed_spans(output)
            cursor = self._cursor = output["next"]
            more, self._over = output["more"], output["final"] is not None
            if self._over:
                for stream in list(self._unfinished):
                    self._feed(stream, b"\n")
            elif cursor["attempt"] != output["attempt"]:
                self._unfinished.clear()
                self.numbers.restart()

    def _feed_spans(self, output: Output) -> None:
        start = 0
        for stream, at, size in output["spans"]:
            if size < 0:  # a line that was cut may hold half a number
                self._unfinished.pop(stream, None)
                continue
            if at:
                self._began = self._began or at
                self._now = at - self._began
            self._feed(stream, output["payload"][start : start + size])
            start += size

    def _feed(self, stream: int, data: bytes) -> None:
        data = self._unfinished.get(stream, b"") + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished[stream] = data[end:][-_LONGEST_LINE:]
        for line in _LINE.finditer(data, 0, end):
            if b"=" in line[0]:
                self.numbers.feed(line[0][:_LONGEST_LINE].decode(errors="replace"), round(self._now, 3))
