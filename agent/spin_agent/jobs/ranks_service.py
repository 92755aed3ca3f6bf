"""The agent's requests about a job's ranks."""

from __future__ import annotations

import time

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.supervise import control
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import ranks
from spin_agent.shared.operations.ranks import Depth, NodeSurvey
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers

_TIMEOUT = 30.0  # seconds; each rank that is stopped takes one
_TOO_OLD = "an earlier release of Spin started the job, and does not watch its ranks; `spinctl stacks` works"


class RanksService:
    def __init__(self, node_paths: NodePaths) -> None:
        self._node_paths = node_paths

    def handlers(self) -> Handlers:
        return {
            **ranks.survey_ranks.served_by(self._survey),
            **ranks.read_clock.served_by(lambda: {"time": time.time()}),
        }

    def _survey(self, job: str, depth: Depth) -> NodeSurvey:
        state = control.current_state(JobFolder.of(self._node_paths, job))
        if state is None:
            raise AgentError(f"there is no record of job {job}", code="unknown-job")
        survey = NodeSurvey(ranks=[], quiet=None, attempt=state["plan"]["attempt"], problem=None)
        if state["outcome"]:
            survey["ranks"] = state["outcome"].get("ranks", [])
        elif not (state["over"] or state["queued"]):
            try:
                answer = control.ask(state["socket"], "ranks", _TIMEOUT, depth=depth)
                survey["ranks"], survey["quiet"] = answer.get("ranks", []), answer.get("quiet")  # none before it starts
            except AgentError as error:
                survey["problem"] = _TOO_OLD if error.cause.startswith("unknown request") else error.cause
        return survey
