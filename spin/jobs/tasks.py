"""Tasks and their needs: which run, in what order, and as what command."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from spin.config import Node, SetConfig, Task
from spin.config.spelling import suggest
from spin.errors import UsageError
from spin.jobs.catalog import Catalog
from spin_agent.jobs.model import Spec


def in_order(config: SetConfig, names: Iterable[str]) -> list[str]:
    """These tasks and all that they need, each after its needs, and the shallower first so that they queue first."""
    depths: dict[str, int] = {}

    def depth(name: str, path: tuple[str, ...]) -> int:
        if name not in config.tasks:
            cause = f"task {path[-1]!r} needs {name!r}, which is no task" if path else f"there is no task {name!r}"
            raise UsageError(cause, suggest(name, config.tasks) if config.tasks else "Add `tasks:` to spin.yaml.")
        if name in path:
            circle = " -> ".join([*path[path.index(name) :], name])
            raise UsageError(f"tasks need each other in a circle: {circle}", "Remove one of those needs.")
        if len(path) > 200:
            raise UsageError(f"the needs of {path[0]!r} go over 200 deep")
        if name not in depths:
            depths[name] = 1 + max((depth(need, (*path, name)) for need in config.tasks[name].needs), default=0)
        return depths[name]

    for name in names:
        depth(name, ())
    return sorted(depths, key=depths.__getitem__)


def command_of(name: str, task: Task, arguments: Sequence[str]) -> list[str]:
    """Arguments go to the shell as its own, so they stay text."""
    return ["bash", "-c", f'{task.run.rstrip()} "$@"', name, *arguments] if arguments else ["bash", "-c", task.run]


def earlier_runs(catalog: Catalog, name: str, task: Task, nodes: Sequence[Node]) -> list[Spec] | None:
    """Return None if a need must run; else the jobs of it that are still to end on these nodes, if any."""
    scripts = (command_of(name, task, [])[2], command_of(name, task, [""])[2])
    remaining = {node.name for node in nodes}
    unfinished = []
    for job in catalog.jobs:  # newest first
        covered = remaining.intersection(node.name for node in job.nodes)
        if (
            job.task == name
            and covered
            and job.command[2] in scripts
            and job.state in ("succeeded", "running", "queued")
        ):
            remaining -= covered
            unfinished += [] if job.is_over else [catalog.specs[job.id]]
    return None if remaining else unfinished
