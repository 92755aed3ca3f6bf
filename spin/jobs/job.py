"""A handle on one job. The job itself lives on its nodes, and outlives this."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from spin.config import Node, select_nodes
from spin.config.arguments import Duration, NodeChoice, seconds, selector
from spin.errors import SpinError, StillRunning, UsageError, combine
from spin.jobs import first_output, rank_ranges
from spin.jobs.catalog import Catalog
from spin.jobs.hang_watch import warning_of_hangs
from spin.jobs.info import JobInfo
from spin.jobs.logs import LogBlock, LogLine, LogQuery, last_lines, matching, merged
from spin.jobs.rank_ranges import RankChoice
from spin.jobs.wait import JobWaiter
from spin.transport.context import Context
from spin_agent.shared.jobs import Spec, Stack, own_folder
from spin_agent.shared.operations import jobs
from spin_agent.shared.verdict import group_stacks

if TYPE_CHECKING:
    from spin.jobs.breakpoints import Breakpoint, Debugger
    from spin.jobs.ranks import Ranks
    from spin.jobs.terminal import Terminal
    from spin.sync.pull import PullResult


@dataclass(frozen=True)
class Stacks:
    groups: list[list[Stack]]  # workers with equal stacks; the odd ones first
    unreachable: list[str]


class Job:
    def __init__(self, context: Context, spec: Spec, *, just_started: bool = False) -> None:
        """`just_started` says that all nodes have just answered, so that none needs to be probed first."""
        self.id = spec["id"]
        self.name = spec["name"]
        self.task = spec["task"]
        self.was_queued = spec["waits"]  # whether it was submitted to wait, for GPUs or for other tasks
        self.submitted = spec["submitted"]
        self._context = context
        self._spec = spec
        self._just_started = just_started
        by_name = {node.name: node for node in context.members}
        self._nodes = [by_name[name] for name in spec["members"] if name in by_name]
        self._ended: JobInfo | None = None
        self.is_stopping = False  # whether `stop` has been called on this handle

    def __repr__(self) -> str:
        return f"<Job {self.id} on {self._context.config.name}>"

    @property
    def node_names(self) -> list[str]:
        """The nodes that it started on, in rank order."""
        return self._spec["members"][: self._spec["size"]]

    @property
    def has_ended(self) -> bool:
        """Whether this handle has seen the job end. It asks no node."""
        return self._ended is not None and self._ended.is_over

    def info(self) -> JobInfo:
        return Catalog(self._context, self.id).find(self.id)

    def wait(self, timeout: Duration | None = None) -> JobInfo:
        """Block until the job is over. How it ended is in the result; only a timeout raises."""
        if self._ended is None:
            with self._waiter() as waiter:
                self._ended = waiter.wait(seconds(timeout))
        if self._ended is None:
            raise StillRunning(f"job {self.id} is still running", "Wait longer, or stop it.")
        if self._ended.cause:
            from spin.jobs.missing_files import advised

            return advised(self._context, self._spec, self._ended)
        return self._ended

    def follow(self, show: Callable[[str, bytes], None]) -> JobInfo:
        """Pass on the output until the job ends. If the caller is interrupted, the job is stopped."""
        try:
            for block in self.log_blocks(follow=True):
                show(block.node, block.data)
        except KeyboardInterrupt:
            self.stop()
            raise
        return self.wait()

    see_through = follow  # its old name

    def stop(self, grace: Duration | None = None) -> JobInfo:
        """TERM, then KILL after the grace. Returns when no process of the job is left on any node that answers."""
        self.is_stopping = True
        request = jobs.stop(job=self.id, reason="stopped", grace=seconds(grace), lost=[])
        told = self._context.connections.call_each(self._nodes, request)
        if not told.values:
            raise combine(told.errors.values())
        with contextlib.closing(JobWaiter(self._context, self._spec, list(told.values), just_heard=True)) as waiter:
            info = waiter.wait()
        assert info is not None
        for node, error in told.errors.items():
            fate = "it ends its part when the others tell it, or fall silent"
            if not self._spec["linked"] or self._spec["keep_going"]:
                fate = "its part may still be running, so stop the job again when it is back"
            self._context.reporter.warn(f"{node.name}: {error.cause}; {fate}")
        return info

    def logs(
        self,
        *,
        follow: bool = False,
        nodes: NodeChoice = None,
        tail: int | None = None,
        since: Duration | None = None,
        grep: str | None = None,
        ranks: RankChoice = None,
    ) -> Iterator[LogLine]:
        """Yield whole lines, merged by time. `ranks` are global: 3, "0,4-7" or range(8). `since` is how long ago.

        `tail` counts on each node, or for each of the `ranks`.
        """
        for block in self.log_blocks(follow=follow, nodes=nodes, tail=tail, since=since, grep=grep, ranks=ranks):
            if not block.preview:
                for text in block.data.decode(errors="replace").split("\n")[:-1]:
                    yield LogLine(block.node, block.time, text, block.rank)

    def log_blocks(
        self,
        *,
        follow: bool = False,
        nodes: NodeChoice = None,
        tail: int | None = None,
        since: Duration | None = None,
        grep: str | None = None,
        ranks: RankChoice = None,
        raw: bool = False,
    ) -> Iterator[LogBlock]:
        """Like `logs`, in bulk, with previews of unfinished lines. With `raw`, one node's or rank's stored bytes."""
        chosen, ranges = self._choose(nodes), rank_ranges.parse(ranks)
        if raw and nodes is None and ranges is None:
            chosen = chosen[:1]
        if raw and (grep or (len(chosen) > 1 and not rank_ranges.is_one(ranges))):
            raise UsageError(
                "--raw gives one node's or rank's stored bytes",
                "Choose one with --nodes or --rank, and leave out --grep.",
            )
        pattern = _compile(grep) if grep else None
        ago = seconds(since)
        tail_of_matches = tail if pattern and not follow else None
        typing = raw and self._spec["terminal"] is not None
        linger = first_output.SHORT_JOB if follow and self._just_started and not typing else 0.0
        start = None if ago is None else time.time() - ago
        query = LogQuery(self.id, None if tail_of_matches else tail, start, raw, linger, typing, ranges)
        with contextlib.ExitStack() as stack:
            following = stack.enter_context(self._waiter(delay=3 * linger)) if follow else None
            if follow:
                stack.enter_context(warning_of_hangs(self._context, self.id, self._nodes))
            blocks = merged(self._context, chosen, query, following)
            blocks = matching(blocks, pattern) if pattern else blocks
            yield from last_lines(blocks, tail_of_matches, by_rank=bool(ranges)) if tail_of_matches else blocks
            if following:
                self._ended = following.wait()

    def terminal(self) -> Terminal:
        """The terminal of a job that was started with one."""
        from spin.jobs.terminal import JobTerminal

        if not self._spec["terminal"]:
            raise UsageError(f"job {self.id} has no terminal", "Start it with -it.")
        return JobTerminal(
            self._context.connections, self._nodes[0], self.id, self.log_blocks(follow=True, raw=True), self.wait
        )

    def ranks(self) -> Ranks:
        """What each rank does, and which one hangs or lags. Of a job that has ended, what was stored then."""
        from spin.jobs.ranks import examine

        self._require_hook()
        return examine(self._context, self.info())

    def stacks(self) -> Stacks:
        self._require_hook()
        answers = self._context.connections.call_each(self._nodes, jobs.stacks(job=self.id))
        if not answers.values:
            answers.all()
        stacks = [stack for answer in answers.values.values() for stack in answer["stacks"]]
        return Stacks(group_stacks(stacks), [node.name for node in answers.errors])

    def breakpoints(self) -> list[Breakpoint]:
        """Where its ranks are paused at `breakpoint()`."""
        from spin.jobs import breakpoints

        return breakpoints.find(self._context, self.id, self._nodes)

    def attach(self, rank: int | None = None) -> Debugger:
        """The pdb of a paused rank; by default, of the only one."""
        from spin.jobs import breakpoints

        return breakpoints.attach(self._context, self.id, self._nodes, rank)

    def pull(
        self,
        *paths: str,
        nodes: NodeChoice = None,
        to: str | Path | None = None,
        dry_run: bool = False,
        force: bool = False,
        live: bool = False,
        merge: bool = False,
    ) -> PullResult:
        """Fetch paths from where the job ran; with none, all that it wrote."""
        from spin.jobs.merging import nodes_to_merge
        from spin.sync.pull import PullOptions, pull

        if not self._spec["isolate"]:
            self._context.reporter.note(f"job {self.id} was not isolated, so this fetches what its workspace holds now")
        context, located = self._context, self._context.locate(paths)
        destination = context.destination(to, self.id, "merged") if merge else context.destination(to, self.id)
        chosen = nodes_to_merge(context, self.id, located) if merge and nodes is None else self._choose(nodes)
        options = PullOptions(own_folder(self._spec), destination, dry_run, force, live, merge)
        return pull(context, chosen, located or None, options)

    def _require_hook(self) -> None:
        if not self._spec["worker_hook"]:
            raise SpinError(f"job {self.id} has the worker hook switched off", "Run it without `worker_hook: false`.")

    def _waiter(self, delay: float = 0.0) -> contextlib.closing[JobWaiter]:
        just_heard, self._just_started = self._just_started, False
        return contextlib.closing(JobWaiter(self._context, self._spec, self._nodes, just_heard=just_heard, delay=delay))

    def _choose(self, nodes: NodeChoice) -> Sequence[Node]:
        if nodes in (None, "all"):
            return self._nodes
        own = set(self._nodes)
        chosen = [node for node in select_nodes(self._context.config, selector(nodes)) if node in own]
        if not chosen:
            raise UsageError(
                f"job {self.id} did not run on {selector(nodes)}", f"Its nodes: {', '.join(self.node_names)}."
            )
        return chosen


def _compile(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{text!r} is not a regular expression: {error}", "Escape it, or correct it.") from None
