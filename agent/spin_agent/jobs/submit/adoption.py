"""Taking over the jobs that were queued in an agent that has died, or before a reboot."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Mapping, Sequence

from spin_agent.jobs.submit import queue_records
from spin_agent.jobs.submit.pending_job import PendingJob
from spin_agent.jobs.submit.queue_records import Orphan
from spin_agent.jobs.submit.service import StartService
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations.outages import Supplies
from spin_agent.shared.rpc import in_background

_SUPPLIES_TIMEOUT = 5.0  # seconds; the process that brings them is the one that started this agent


class Adoption:
    def __init__(self, start: StartService) -> None:
        self._start = start
        self._arrived = threading.Condition()
        self._supplies: Mapping[str, Supplies] | None = None

    def begin(self) -> None:
        """Call this before serving any request, which would find the jobs without an agent and close their records."""
        start = self._start
        with queue_records.adopting(start.node_paths):
            adopted = [(start.jobs.adopt(orphan), orphan) for orphan in queue_records.orphans(start.node_paths)]
        for job, (submission, record, _) in adopted:
            if (pem := submission["params"]["pem"]) and record["port"]:
                with contextlib.suppress(OSError, AgentError):  # then the other members give the job up
                    start.peers.listen_again(pem, job.spec["peer_ports"], job.spec["loopback"], record["port"])
        if adopted:
            in_background(self._queue_again, adopted)

    def supply(self, supplies: Mapping[str, Supplies]) -> None:
        with self._arrived:
            self._supplies = supplies
            self._arrived.notify_all()

    def _queue_again(self, adopted: Sequence[tuple[PendingJob, Orphan]]) -> None:
        deadline = time.monotonic() + _SUPPLIES_TIMEOUT
        for job, orphan in adopted:
            params = orphan.submission["params"]
            try:
                if job.spec["secrets"] or params["has_given_env"]:
                    supplies = self._await_supplies(job.spec["id"], deadline)
                    params["secrets"], params["base_env"] = supplies["secrets"], supplies["base_env"]
                self._start.log_in(job.spec, params)
                job.queue_again(orphan.record["place"])
            except Exception as error:
                job.fail(error)
            self._start.jobs.park(job)
        self._supplies = {}

    def _await_supplies(self, job: str, deadline: float) -> Supplies:
        with self._arrived:
            self._arrived.wait_for(lambda: self._supplies is not None, deadline - time.monotonic())
            if self._supplies and job in self._supplies:
                return self._supplies[job]
        cause = "its secrets and environment were lost while it was queued, since they are never on a disk"
        raise AgentError(cause, "Run it again.")
