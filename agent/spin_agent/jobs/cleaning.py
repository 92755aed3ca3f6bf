"""The requests of `clean`. They need no free space, since a full disk is when they are wanted.

Jobs go in three steps, each finished on all nodes before the next: inspect, empty, remove. A record that is left on
only some nodes would tell of a job that lost the others, so records go last, when little can still fail.
"""

from __future__ import annotations

import os
from typing import Callable, Collection

from spin_agent.jobs import installs, leftovers
from spin_agent.jobs.folder import JobFolder
from spin_agent.jobs.submit import isolation
from spin_agent.jobs.supervise import control
from spin_agent.shared.errors import AgentError
from spin_agent.shared.operations import clean
from spin_agent.shared.operations.clean import Inspection, Step
from spin_agent.shared.paths import NodePaths
from spin_agent.shared.rpc import Handlers
from spin_agent.sync.disk_scan import remove_tree
from spin_agent.sync.workspace import Workspace


class CleanService:
    def __init__(self, node_paths: NodePaths) -> None:
        self._node_paths = node_paths

    def handlers(self) -> Handlers:
        return {
            **clean.count_outputs.served_by(self._count_outputs),
            **clean.inspect_jobs.served_by(self._inspect_jobs),
            **clean.empty_jobs.served_by(self._empty_jobs),
            **clean.remove_jobs.served_by(self._remove_jobs),
            **clean.remove_leftovers.served_by(self._remove_leftovers),
            **clean.remove_agents.served_by(self._remove_agents),
            **clean.copy_users.served_by(self._copy_users),
            **clean.remove_copies.served_by(self._remove_copies),
        }

    def _count_outputs(self, job: str) -> clean.OutputCount:
        return {"files": count_own_files(JobFolder.of(self._node_paths, job), by_its_end=True)}

    def _inspect_jobs(self, jobs: list[str], workdir: str, count_outputs: bool) -> Inspection:
        def inspect(folder: JobFolder) -> int:
            state = control.current_state(folder)
            if state and not state["over"]:
                raise AgentError("it is still running", "Stop it first.")
            for path in (self._node_paths.jobs, folder.path):
                if os.path.isdir(path) and not os.access(path, os.W_OK):
                    raise AgentError(f"{path} is read-only", "Make it writable.")
            return count_own_files(folder) if count_outputs else 0

        return {
            **self._each(jobs, inspect),
            "agents": installs.in_use(self._node_paths),
            "home": _identity(os.path.dirname(self._node_paths.folder)),
            "workspace": _identity(self._workspace(workdir).private),
        }

    def _empty_jobs(self, jobs: list[str], needed: list[str]) -> Step:
        claimed = leftovers.claimed_folders(self._node_paths, but=jobs)

        def empty(folder: JobFolder) -> int:
            freed, state = 0, folder.state()
            if state:
                spec = folder.spec()
                is_shared = spec["folder"] in needed or claimed(spec["folder"])
                keeps_folder = spec["isolate"] and spec["folder"] != spec["id"] and is_shared
                name = spec["folder"] if spec["isolate"] else spec["id"]
                freed = 0 if keeps_folder else isolation.discard(Workspace(state["workspace"]), name)
            return freed + sum(remove_tree(folder.attempt(number)) for number in folder.attempts())

        return self._each(jobs, empty)

    def _remove_jobs(self, jobs: list[str]) -> Step:
        return self._each(jobs, remove_record)

    def _remove_leftovers(self, workdir: str, older_than: float) -> clean.Freed:
        freed = installs.trim_log(self._node_paths, older_than) + leftovers.clear_stage(self._workspace(workdir))
        return {"freed": freed + leftovers.remove_unstarted(self._node_paths, older_than)}

    def _remove_agents(self, in_use: dict[str, list[str]]) -> clean.Freed:
        return {"freed": installs.remove_unused(self._node_paths, in_use)}

    def _copy_users(self, workdir: str) -> clean.CopyUsers:
        return {"nodes": leftovers.copy_users(self._node_paths, self._workspace(workdir))}

    def _remove_copies(
        self, workdir: str, older_than: float, needed: list[str], asked: list[str]
    ) -> clean.RemovedCopies:
        workspace = self._workspace(workdir)
        freed, strays = leftovers.remove_copies(self._node_paths, workspace, older_than, asked, needed)
        return {"freed": freed + isolation.remove_unused_code(workspace), "strays": strays}

    def _workspace(self, workdir: str) -> Workspace:
        return Workspace(self._node_paths.resolve(workdir))

    def _each(self, jobs: Collection[str], step: Callable[[JobFolder], int]) -> Step:
        """A job that fails a step does not hold up the others."""
        sizes, problems = {}, {}
        for job in jobs:
            try:
                sizes[job] = step(JobFolder.of(self._node_paths, job))
            except (OSError, AgentError) as error:
                problem = AgentError.of(error)
                problems[job] = (problem.cause, "Mend that." if problem.code == "os" else problem.next_step)
        return {"sizes": sizes, "problems": problems}


def _identity(folder: str) -> str:
    """Equal on nodes that see the very same folder. It writes nothing, and so works on a full disk."""
    try:
        status = os.stat(folder)
    except OSError:
        return os.urandom(8).hex()
    return f"{status.st_ino} {status.st_ctime_ns}"


def count_own_files(folder: JobFolder, by_its_end: bool = False) -> int:
    """How many files are in a job's own folder. Tasks that share it may have added some since it ended."""
    state = folder.state()
    if state is None:
        return 0
    workspace, spec = Workspace(state["workspace"]), folder.spec()
    if not (spec["isolate"] and os.path.isdir(workspace.job_folder(spec["folder"]))):
        return 0
    latest = (by_its_end and state["ended"]) or float("inf")
    return sum(status.st_mtime <= latest for _, status in workspace.outputs(spec["folder"], spec["shared"]))


def remove_record(folder: JobFolder) -> int:
    # Without its state the rest is a leftover, which the next `clean` takes if this one is cut short.
    freed = remove_tree(f"{folder.path}/state.json") + remove_tree(folder.path)
    folder.forget()
    return freed
