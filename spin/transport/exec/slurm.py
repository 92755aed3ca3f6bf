"""The nodes of a Slurm allocation, reached with srun from a login host.

Each node has one step. Its srun is held by the gateway on the login host, and it lasts as long as the agent or a job
does, since proctrack/cgroup kills whatever a step leaves behind. Once the allocation has ended, agents on the login
host read its nodes' records from the shared home.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from spin.config import Node, SetConfig
from spin.errors import Gone, Unreachable, UsageError
from spin.transport import refusals
from spin.transport.exec import gres, squeue
from spin.transport.exec.base import ExecTransport
from spin.transport.exec.discovery import with_nodes
from spin.transport.exec.gateway import Finished, Route
from spin.transport.link import Link
from spin_agent.shared.operations import R, Request, clean, jobs, peers, sync
from spin_agent.shared.operations.gateway import Allocation, recall_allocation

_STEP = [
    *("--nodes=1", "--ntasks=1", "--job-name=spin", "--chdir=/", "--mpi=none", "--quiet"),
    *("--overlap", "--whole", "--mem=0", "--cpu-bind=none"),  # all its CPUs and memory there, beside other steps
    "--export=PATH,LD_LIBRARY_PATH,LANG,LC_ALL,TZ",  # the rest is the login shell's, not this terminal's
    "--unbuffered",  # else bytes wait for a newline
]
_NEW_ONE = "Obtain another: `spinctl create SET --slurm -- SALLOC_ARGS`, or salloc and `job:`."
# What an allocation that has ended still allows: reading its records and files, and removing them.
_AFTER_THE_END = {
    operation.name
    for operation in (
        *(jobs.running, jobs.list_jobs, jobs.await_job, jobs.seek_log, jobs.read_log),
        *(sync.list_files, sync.outputs, sync.offer, sync.chunks, sync.withdraw),
        *(clean.count_outputs, clean.inspect_jobs, clean.empty_jobs, clean.remove_jobs),
        *(clean.remove_leftovers, clean.remove_agents, clean.copy_users, clean.remove_copies),
        peers.retire,
    )
}


class Slurm(ExecTransport):
    how_to_install = squeue.HOW_TO_INSTALL
    hidden_variables = squeue.HIDDEN_VARIABLES
    _allocation: Allocation
    _lookup_lock = threading.Lock()

    def discover(self) -> SetConfig:
        reference = self.config.job or (None if self.config.jump else os.environ.get("SLURM_JOB_ID"))
        if not reference:
            raise UsageError(
                f"set {self.config.name!r} names no allocation", "Set `job:` to an id or a name, or run inside salloc."
            )
        self._look_up(reference)
        return with_nodes(self.config, self._allocation["nodes"], "in the allocation", self.reporter)

    def connect(self, node: Node) -> Link:
        if not self._allocation["ended"]:
            try:
                return super().connect(node)
            except Unreachable as error:
                if error.nodes != (node.name,) or not self._has_ended(node):
                    raise
        link = self._dial(node, self._route(node), _RecordsLink)
        assert isinstance(link, _RecordsLink)
        link.why = str(self._allocation["ended"])
        return link

    def connect_warm(self, node: Node) -> Link | None:
        return None if self._allocation["ended"] else super().connect_warm(node)

    def _look_up(self, reference: str) -> None:
        job = squeue.find(self.gateway, reference)
        if job and job.state == "RUNNING":
            self._allocation = {"id": job.id, "name": job.name, "nodes": job.nodes, "ended": None}
            return
        if job and not job.has_ended:
            reason = f" ({job.reason})" if job.reason != "None" else ""
            raise Unreachable(
                f"allocation {job.id} is {job.state.lower()}{reason}",
                f"Wait until it runs; `squeue --start -j {job.id}` estimates when.",
            )
        record = self.gateway.call(recall_allocation(reference=job.id if job else reference))["allocation"]
        if not record:
            unknown = f"Slurm knows no allocation {reference}: it has ended, or `job:` is wrong"
            raise Gone(f"allocation {job.id} has ended ({job.state})" if job else unknown, _NEW_ONE)
        ended = f"allocation {record['id']} has ended" + (f" ({job.state})" if job else "")
        self._allocation = {"id": record["id"], "name": record["name"], "nodes": record["nodes"], "ended": ended}
        self.reporter.note(f"{ended}; its records and files can still be read")

    def _has_ended(self, node: Node) -> bool:
        with self._lookup_lock, _naming(node):
            if not self._allocation["ended"]:
                self._look_up(self._allocation["id"])
        return bool(self._allocation["ended"])

    def _route(self, node: Node) -> Route:
        allocation = self._allocation
        key = self._key(node, node.host, allocation, self.config.python, os.environ.get("SLURM_CONF"))
        if allocation["ended"]:
            return Route(key, self.gateway.first_stage(), {"slurm": allocation}, idle_limit=3.0)
        return Route(key, lambda: self._srun(node), {"slurm": allocation}, holds_jobs=True)

    def _srun(self, node: Node) -> list[str]:
        job, program = self._allocation["id"], self._first_stage()
        with self._lookup_lock, _naming(node):
            if node.host not in self._granted.gpus:
                raise Unreachable(
                    f"Slurm does not say what allocation {job} has there", f"See `scontrol --details show job {job}`."
                )
            if self._granted.lacks_gpus(node.host) and node.host in self._nodes_with_gpus:
                # The node's GPUs are other people's, and not every site makes Slurm hide them.
                program = ["env", "CUDA_VISIBLE_DEVICES=", *program]
        options = self._granted.srun_options(node.host)
        return ["srun", f"--jobid={job}", f"--nodelist={node.host}", *_STEP, *options, "--", *program]

    @functools.cached_property
    def _granted(self) -> gres.Granted:
        return gres.granted(self.gateway, self._allocation["id"])

    @functools.cached_property
    def _nodes_with_gpus(self) -> set[str]:
        return gres.nodes_with_gpus(self.gateway)

    def _explain(self, node: Node, finished: Finished) -> tuple[str, str]:
        if re.search(r"execve\(\): .*: No such file", finished.stderr) or finished.exit_code == 127:
            return f"there is no {self.config.python} there", "Load its module first, or set `python:` to a full path."
        errors = re.findall(r"error: (.*)", finished.stderr)
        said = errors[0] if errors else refusals.words(finished.stdout) or finished.last_words  # the task's stderr too
        return (
            f"srun failed: {said}",
            f"Check that `srun --jobid={self._allocation['id']} --overlap -N1 -w {node.host} hostname` works.",
        )


@contextlib.contextmanager
def _naming(node: Node) -> Iterator[None]:
    """Blame this node for an error that names none."""
    try:
        yield
    except Unreachable as error:
        error.nodes = error.nodes or (node.name,)
        raise


class _RecordsLink(Link):
    """A link to an agent that stands in for a node on the login host, where no job may run."""

    why: str

    def send(self, request: Request[R]) -> Future[R]:
        if request.name not in _AFTER_THE_END:
            raise Unreachable(self.why, _NEW_ONE, nodes=[self.node])
        return super().send(request)
