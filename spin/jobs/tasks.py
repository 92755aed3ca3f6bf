"""Tasks and their needs: which run, in what order, and as what command."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from spin.config import Node, SetConfig, Task
from spin.config.spelling import suggest
from spin.errors import UsageError
from spin.transport.context import Context
from spin_agent.shared.jobs import Spec
from spin_agent.shared.operations.clean import count_outputs

if TYPE_CHECKING:
    from spin.jobs.catalog import Catalog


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
    if arguments and _ends_in_a_comment(task.run):
        raise UsageError(f"task {name!r} ends in a comment, which would swallow its arguments", "Move the comment up.")
    return ["bash", "-ec", _with_arguments(task), name, *arguments] if arguments else ["bash", "-ec", task.run]


def misplaced_arguments(name: str, task: Task) -> str | None:
    """A warning for a task that is given arguments, if they would go to its `tee` and not to its program."""
    if not re.search(r"""\|&?\s*(\S*/)?tee(\s+-\S+)*[ \t]+[^-\s|;&(){}'"][^\n|;&()'"]*\Z""", task.run.rstrip()):
        return None
    return (
        f"the arguments of task {name!r} go to its `tee`, since they are appended. "
        'To place them, write: f() { PROGRAM "$@" | tee FILE; }; f'
    )


def earlier_runs(context: Context, catalog: Catalog, name: str, nodes: Sequence[Node]) -> list[Spec] | None:
    """Return None if a need must run; else the jobs of it that are still to end on these nodes, if any."""
    task = context.config.tasks[name]
    remaining = {node.name: node for node in nodes}
    unfinished, doubts = [], []
    for job in catalog.jobs:  # newest first
        if job.task != name or job.command[2] not in (task.run, _with_arguments(task)):
            continue
        covered = [remaining[node.name] for node in job.nodes if node.name in remaining]
        if not covered:
            continue
        if job.state not in ("succeeded", "running", "queued"):
            if any(node.exit_code is not None or node.state == "lost" for node in job.nodes):  # else it never started
                doubts.append(f"the later job {job.id} of {name} did not succeed, and may have spoilt its outputs")
            continue
        if job.isolated and not job.is_over:
            doubts.append(f"job {job.id} of {name} is isolated: only what it writes in `shared` paths will be seen")
        if job.isolated and job.is_over and _has_own_outputs(context, job.id, covered):
            context.reporter.note(
                f"{name} runs again, since its outputs are in the folder of the isolated job {job.id}"
            )
            return None
        for node in covered:
            del remaining[node.name]
        unfinished += [] if job.is_over else [catalog.specs[job.id]]
    if remaining:
        return None
    if doubts:  # running it again unasked could cost a day, or overwrite a good checkpoint
        context.reporter.warn(doubts[0])
    return unfinished


def left_unneeded(stopped: Spec, live: Mapping[str, Spec], chain: Collection[str]) -> list[str]:
    """The jobs of a chain that have no purpose without a stopped one, each before those that it needs.

    `live` are all the jobs that were not over, the newest first.
    """

    def needs(spec: Spec) -> set[str]:
        return {need["id"] for need in spec["needs"]}

    ended = {stopped["id"]: stopped}
    for job in reversed(list(live)):  # those that wait for it end by themselves
        if not needs(live[job]).isdisjoint(ended):
            ended[job] = live[job]
    for job in (job for job in live if job in chain and job not in ended):
        needers = {other for other, spec in {**live, **ended}.items() if job in needs(spec)}
        if needers and needers <= ended.keys():
            ended[job] = live[job]
    return [job for job in live if job in chain and job in ended]


def _has_own_outputs(context: Context, job: str, nodes: Sequence[Node]) -> bool:
    counts = context.connections.call_each(nodes, count_outputs(job=job)).all()
    return any(count["files"] for count in counts.values())


def _with_arguments(task: Task) -> str:
    return f'{task.run.rstrip()} "$@"'


def _ends_in_a_comment(script: str) -> bool:
    last_line = script.rstrip().rpartition("\n")[2]
    return bool(re.search(r"(^|\s)#", re.sub(r"""\\.|'[^']*'|"(\\.|[^"\\])*\"""", "_", last_line)))
