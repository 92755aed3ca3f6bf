"""Keeping a job's state on disk in step with what its supervisor knows. Only the consensus's thread uses this."""

from __future__ import annotations

import time

from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.run.runner import Runner
from spin_agent.jobs.supervise.consensus import Consensus
from spin_agent.jobs.supervise.memory import Memory
from spin_agent.jobs.supervise.part import Phase
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Lack, Spec, State, WaitingFor


class Recorder:
    def __init__(self, spec: Spec, state: State, folder: JobFolder, runner: Runner, troubles: Troubles) -> None:
        self.state = state
        self._spec, self._folder, self._runner, self._troubles = spec, folder, runner, troubles
        self._waiting_for: WaitingFor | None = None  # as last saved, but by the monotonic clock
        folder.try_to_save(state)

    def store(self, memory: Memory) -> bool:
        """Store what the consensus must not forget. If that fails, the state is as before."""
        state: State = {**self.state, "memory": memory}
        if memory["plan"]["attempt"] != state["plan"]["attempt"]:
            state["outcome"] = None  # a successor must not take it for the new attempt's
            if self._spec["linked"]:
                state["plan"] = memory["plan"]
        if is_stored := self._folder.try_to_save(state):
            self.state = state
        elif memory["vote"]:
            self._troubles.add("it could not vote for a restart", AgentError("a vote must first be on its disk"))
        return is_stored

    def update(self, consensus: Consensus, lacks: Lack | None, waiting_for: WaitingFor | None) -> None:
        """Save the state if there is news."""
        state = self.state
        if state["over"]:
            return
        if (lacks, waiting_for) != (state["lacks"], self._waiting_for) or self._has_news(consensus):
            state["lacks"], self._waiting_for = lacks, waiting_for
            self._save(consensus)

    def close(self, consensus: Consensus) -> None:
        self.state["over"], self.state["ended"] = True, time.time()
        self.state["lacks"] = self._waiting_for = None
        self._save(consensus)

    def _has_news(self, consensus: Consensus) -> bool:
        state = self.state
        if consensus.phase is Phase.OVER:
            return False  # the final record follows
        ended_early = consensus.phase is Phase.ENDED and consensus.part.outcome is not state["outcome"]
        restarted = self._spec["linked"] and consensus.plan["attempt"] != state["plan"]["attempt"]
        troubled = not set(state["troubles"]).issuperset(self._troubles.all())
        return ended_early or restarted or troubled or self._runner.saves != state["saves"]

    def _save(self, consensus: Consensus) -> None:
        state, waiting = self.state, self._waiting_for
        if self._spec["linked"]:
            state["plan"] = consensus.plan
        state["outcome"], state["verdict"] = consensus.part.outcome, consensus.verdict
        state["outcome_time"] = _on_the_wall(consensus.part.outcome_time)
        state["waiting_for"] = waiting and {**waiting, "until": waiting["until"] and _on_the_wall(waiting["until"])}
        state["log_sizes"], state["saves"] = dict(self._runner.log_sizes), self._runner.saves
        state["troubles"] += [trouble for trouble in self._troubles.all() if trouble not in state["troubles"]]
        self._folder.try_to_save(state)


def _on_the_wall(monotonic: float) -> float:
    return time.time() + monotonic - time.monotonic()
