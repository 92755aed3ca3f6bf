"""The controller's requests about metrics."""

from __future__ import annotations

from typing import Mapping

from spin_agent.jobs.folder import JobFolder
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import metrics
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers


class MetricsService:
    def __init__(self, node_paths: NodePaths) -> None:
        self._node_paths = node_paths

    def handlers(self) -> Handlers:
        return {**metrics.read_metrics.served_by(self._read)}

    def _read(
        self,
        jobs: list[str],
        patterns: list[str],
        names: list[str] | None,
        tail: int | None = None,
        most: int | None = None,
        known: Mapping[str, tuple[str, int]] | None = None,
        hurry: bool = False,
    ) -> metrics.Metrics:
        from spin_agent.jobs.metrics.queries import Query, ask  # here, since its expressions take long to compile

        queries = [Query(JobFolder.of(self._node_paths, job).path, names, tail, most, known, hurry) for job in jobs]
        reply, parts = metrics.Metrics(last={}, series={}, problems={}, payload=b""), []
        for job, (last, series, problem) in zip(jobs, ask(queries, patterns)):
            if problem is None:
                reply["last"][job] = last
                reply["series"][job] = {name: (*one[:3], len(one[3])) for name, one in series.items()}
                parts += [one[3] for one in series.values()]
            elif (error := AgentError(*problem)).code != "unknown-job":
                reply["problems"][job] = f"{error.cause}. {error.next_step}".rstrip()
        reply["payload"] = b"".join(parts)
        return reply
