"""The Python API, which `spinctl` itself uses. Methods block, return typed results, and raise SpinError.

Each imports what it needs when it is called, because imports are most of what a warm command costs.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spin import config
from spin.config import Project, SetConfig
from spin.config.arguments import Duration, NodeChoice, chosen_members, chosen_nodes, seconds
from spin.core.parallel import each
from spin.errors import UsageError
from spin.reporter import Reporter
from spin.transport.connections import Connections
from spin.transport.context import Context

if TYPE_CHECKING:
    import threading

    from typing_extensions import Unpack

    from spin.doctor.findings import DoctorResult
    from spin.jobs.breakpoints import Debugger
    from spin.jobs.catalog import JobList
    from spin.jobs.clean import CleanResult
    from spin.jobs.info import JobInfo
    from spin.jobs.job import Job, Stacks
    from spin.jobs.logs import LogLine
    from spin.jobs.options import RunSettings
    from spin.jobs.rank_ranges import RankChoice
    from spin.jobs.ranks import Ranks
    from spin.jobs.sweeps.space import Parameters, PlannedTrial, Rows
    from spin.jobs.sweeps.sweep import Sweep
    from spin.jobs.terminal import Terminal
    from spin.monitor.metrics import JobMetrics
    from spin.monitor.overview import Overview
    from spin.monitor.plot import Axis, Plot
    from spin.monitor.results import Results
    from spin.nodes.execute import ExecResult
    from spin.nodes.forward import Forwarding
    from spin.nodes.status import Status
    from spin.provision import ProvisionResult
    from spin.sync.listing import Listing
    from spin.sync.pull import PullResult
    from spin.sync.push import Pusher
    from spin.sync.results import PushResult

Folder = str | os.PathLike[str] | None
Jobs = list[str] | tuple[str, ...]


class SyncSet:
    """A project on a set of nodes. It keeps its connections until it is closed; jobs outlive it."""

    def __init__(self, settings: SetConfig, project: Project, reporter: Reporter | None = None) -> None:
        reporter = reporter or Reporter()
        connections = Connections(settings, reporter)
        self.config = connections.config
        self.project = project
        self._context = Context(project, self.config, connections, reporter, config.owner())

    # Sets.

    @classmethod
    def load(cls, name: str, folder: Folder = None, *, reporter: Reporter | None = None) -> SyncSet:
        """Open a set for the project that `folder` is in, by default the current one."""
        project = config.find_project(folder)
        settings = config.load_set(name, project)
        for text in config.warnings_about(settings):
            (reporter or Reporter()).warn(text)
        return cls(settings, project, reporter)

    @staticmethod
    def create(
        name: str,
        hosts: Sequence[str] = (),
        *,
        identity: str | None = None,
        jump: str | None = None,
        workdir: str | None = None,
        transport: str | None = None,
        **keys: str | None,
    ) -> SetConfig:
        """Name nodes that exist. `keys` are further keys of a set, such as `selector`, `job` or `command`."""
        ssh = {"identity": identity, "jump": jump}
        return config.create_set(name, hosts, transport=transport, **ssh, workdir=workdir, **keys)

    @staticmethod
    def create_kubernetes(
        name: str,
        *,
        image: str,
        replicas: int,
        gpus: int = 0,
        wait: Duration = "10m",
        dry_run: bool = False,
        reporter: Reporter | None = None,
        **keys: str | None,
    ) -> ProvisionResult:
        """Make a set of new pods, and wait until they are ready. `keys` are the set's, such as `namespace`."""
        from spin import provision

        timeout = seconds(wait) or 0.0
        return provision.make_pods(name, image, replicas, gpus, keys, timeout, dry_run, reporter or Reporter())

    @staticmethod
    def create_slurm(
        name: str,
        salloc_args: Sequence[str] = (),
        *,
        dry_run: bool = False,
        reporter: Reporter | None = None,
        **keys: str | None,
    ) -> ProvisionResult:
        """Make a set of a new allocation, waiting in Slurm's queue. `keys` are the set's, such as `jump`."""
        from spin import provision

        return provision.allocate(name, salloc_args, keys, dry_run, reporter or Reporter())

    @staticmethod
    def list(folder: Folder = None, *, reporter: Reporter | None = None) -> Sequence[SetConfig]:
        """List the project's sets and the user's own."""
        return config.list_sets(config.project_if_any(folder), (reporter or Reporter()).warn)

    @staticmethod
    def delete(name: str, folder: Folder = None, *, destroy: bool = False, reporter: Reporter | None = None) -> None:
        """Forget one of the user's sets. `destroy` also releases the pods or the allocation that Spin obtained."""
        from spin import provision
        from spin.provision.running_jobs import warn_of_running_jobs

        project = config.project_if_any(folder)
        reporter = reporter or Reporter()
        if destroy:
            provision.destroy(name, project, reporter)
        else:
            warn_of_running_jobs(name, reporter)
            provision.warn_of_leftovers(name, reporter)
        config.delete_set(name, project)

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        self._context.connections.close()

    def __enter__(self) -> SyncSet:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SyncSet {self.config.name} for {self.project.name}>"

    # Files.

    def push(self, *, nodes: NodeChoice = None, dry_run: bool = False, force: bool = False) -> PushResult:
        """Make the workspaces match the project, the spares' too."""
        return self._pusher.push(chosen_members(self.config, nodes), force=force, dry_run=dry_run)

    def watch(
        self, *, nodes: NodeChoice = None, force: bool = False, stop: threading.Event | None = None
    ) -> Iterator[PushResult]:
        """Push now, and again after every change, until `stop` is set."""
        from spin.sync.watch import watch

        return watch(self._pusher, chosen_members(self.config, nodes), force, self._context.reporter, stop)

    def pull(
        self,
        *paths: str,
        outputs: bool = False,
        nodes: NodeChoice = None,
        job: str | None = None,
        to: str | Path | None = None,
        dry_run: bool = False,
        force: bool = False,
        live: bool = False,
        merge: bool = False,
        best: bool = False,
        by: str | None = None,
        maximize: bool = False,
    ) -> PullResult:
        """Fetch paths, or all that jobs wrote, into spin-out/[<job>/]<node name>/; with `merge`, into merged/ there.

        A sweep's trials get folders named by their parameters. `best` takes only the first of its `results`.
        """
        from spin.jobs.lookup import report_outputs_elsewhere
        from spin.sync.pull import PullOptions, pull

        if paths and outputs:
            raise UsageError("paths and --outputs exclude each other", "Give one or the other.")
        if not best and (by or maximize):
            raise UsageError("--by and --max choose the best trial", "Add --best.")
        if job is not None or best:
            from spin.monitor import winners

            given = {"nodes": nodes, "to": to, "dry_run": dry_run, "force": force, "live": live, "merge": merge}
            if best:
                return winners.pull_best(self._context, job, paths, by, maximize, **given)
            return winners.pull_job(self._context, self.job(job), paths, **given)
        destination = self._context.destination(to, "merged") if merge else self._context.destination(to)
        options = PullOptions(None, destination, dry_run, force, live, merge)
        chosen = chosen_nodes(self.config, nodes)
        if not paths:
            report_outputs_elsewhere(self._context, chosen)
        return pull(self._context, chosen, self._context.locate(paths) or None, options)

    def copy(
        self, path: str, *, source: str | int, job: str | None = None, nodes: NodeChoice = None, force: bool = False
    ) -> PushResult:
        """Spread a path over the nodes, or over the places where a job ran, from one of them or from "local"."""
        from spin.jobs.lookup import Place, find_files
        from spin.sync.copy import copy

        sources = () if source == "local" else chosen_nodes(self.config, source)
        [located] = self._context.locate([path])
        if len(sources) > 1 or not located:
            raise UsageError("copy takes one file or folder inside the project, from one node or from `local`")
        place = (
            Place(chosen_members(self.config, nodes), None) if job is None else find_files(self._context, job, nodes)
        )
        origin = sources[0] if sources else None
        return copy(self._context, located, origin, place.nodes, force, place.folder, place.optional)

    def ls(
        self, path: str = ".", *, recursive: bool = False, job: str | None = None, nodes: NodeChoice = None
    ) -> Listing:
        """List a path in the workspaces, or where a job ran."""
        from spin.jobs.lookup import find_files
        from spin.sync.listing import list_files

        chosen, folder, optional = find_files(self._context, job, nodes)
        return list_files(self._context, chosen, self._context.locate([path])[0], recursive, folder, optional)

    # Jobs.

    def run(self, command: Sequence[str], **settings: Unpack[RunSettings]) -> Job:
        """Start a job, and return as soon as it is running or queued."""
        from spin.jobs.submit import Submission

        return Submission(self._context, self._pusher, settings).run(command)

    def run_on_save(
        self, command: Sequence[str], *, stop: threading.Event | None = None, **settings: Unpack[RunSettings]
    ) -> Generator[Job, None, None]:
        """Push and run, warm. After each change, stop the job and do so again. Closing this stops the last job."""
        from spin.jobs.rerun import rerun_on_save

        settings["push"] = True
        if settings.get("warm") is None:
            settings["warm"] = self.config.worker_hook
        return rerun_on_save(self._pusher, lambda: self.run(command, **settings), self._context.reporter, stop)

    def task(
        self, *names: str, args: Sequence[str] = (), rerun: bool = False, **settings: Unpack[RunSettings]
    ) -> Sequence[Job]:
        """Start tasks from spin.yaml. Returns their jobs, preceded by those of any needs that must run first."""
        from spin.jobs.submit import Submission

        return Submission(self._context, self._pusher, settings).run_tasks(names, args, rerun)

    def sweep(
        self,
        command: Sequence[str],
        params: Parameters | None = None,
        *,
        rows: Rows | None = None,
        trials: int | None = None,
        seed: int | None = None,
        per_node: int | None = None,
        among: NodeChoice = None,
        stop_early: str | None = None,
        first_rung: int | None = None,
        maximize: bool = False,
        **settings: Unpack[RunSettings],
    ) -> Sweep:
        """Run a command once for each combination of `params` and `rows`, or for so many `trials` drawn from them."""
        from spin.jobs.submit import Submission
        from spin.jobs.sweeps.rules import SweepRules
        from spin.jobs.sweeps.space import factors_of

        rules = SweepRules(per_node, among, stop_early, first_rung, maximize)
        factors = factors_of(command, params, rows, trials, seed, self._context.reporter.warn, stop_early is not None)
        return Submission(self._context, self._pusher, settings).sweep(command, factors, rules)

    def plan_sweep(
        self,
        command: Sequence[str],
        params: Parameters | None = None,
        *,
        rows: Rows | None = None,
        trials: int | None = None,
        seed: int | None = None,
        stop_early: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Sequence[PlannedTrial]:
        """List the trials that `sweep` would run."""
        from spin.jobs.sweeps.space import factors_of, planned

        warn = self._context.reporter.warn
        factors = factors_of(command, params, rows, trials, seed, warn, stop_early is not None)
        return planned(factors, command, env or {}, warn)

    def rest_of(self, sweep: str) -> Sequence[dict[str, str]]:
        """The parameters of the trials that a sweep has left undone or failed, as `rows` for another."""
        from spin.jobs.sweeps.rest import rest_of

        return rest_of(self._context, sweep)

    def retry_failed(self, sweep: str | None = None, *, push: bool = False) -> Sweep:
        """Run a sweep's failed trials again, and go on with it. With `push`, on the project as it is now."""
        from spin.jobs.sweeps.retry import retry_failed

        return retry_failed(self._context, self._pusher, sweep, push)

    def job(self, reference: str | None = None) -> Job:
        """Find a job or a sweep by id, unique prefix or name; by default, the owner's latest."""
        from spin.jobs.lookup import find_job

        return find_job(self._context, reference)

    def jobs(self, job: str | None = None) -> JobList:
        """List the project's jobs, or just one."""
        from spin.jobs.lookup import list_jobs
        from spin.monitor.metrics import with_metrics

        return with_metrics(self._context, list_jobs(self._context, job))

    def logs(
        self,
        job: str | None = None,
        *,
        follow: bool = False,
        nodes: NodeChoice = None,
        tail: int | None = None,
        since: Duration | None = None,
        grep: str | None = None,
        ranks: RankChoice = None,
    ) -> Iterator[LogLine]:
        """Yield a job's lines, merged by time; by default, those of the owner's latest job."""
        return self.job(job).logs(follow=follow, nodes=nodes, tail=tail, since=since, grep=grep, ranks=ranks)

    def wait(self, job: str | None = None, *, timeout: Duration | None = None) -> JobInfo:
        """Block until a job ends. A job that failed raises nothing."""
        return self.job(job).wait(timeout)

    def stop(self, job: str | None = None, *, grace: Duration | None = None) -> JobInfo:
        """Stop a job, a sweep or a chain of tasks everywhere. With none named, the owner's one that is running."""
        from spin.jobs.lookup import stop_job

        return stop_job(self._context, job, grace)

    def ranks(self, job: str | None = None) -> Ranks:
        """Show why a job is stuck or slow: what each rank does, and which one holds up the others."""
        return self.job(job).ranks()

    def stacks(self, job: str | None = None) -> Stacks:
        """Show where each of a job's Python workers is."""
        return self.job(job).stacks()

    def attach(self, job: str | None = None, *, rank: int | None = None) -> Debugger:
        """Open the pdb of a rank that is paused at `breakpoint()`."""
        return self.job(job).attach(rank)

    # Nodes.

    def exec(
        self, command: Sequence[str], *, nodes: NodeChoice = None, env: Mapping[str, str] | None = None
    ) -> ExecResult:
        """Run a quick command on every node, and collect its output."""
        from spin.jobs.options import check_command
        from spin.nodes.execute import execute

        check_command(command, env or {})
        return execute(self._context, chosen_nodes(self.config, nodes), command, env or {})

    def shell(
        self,
        node: str | int | None = None,
        *,
        job: str | None = None,
        size: tuple[int, int] = (24, 80),
        term: str | None = None,
        kind: str = "dumb",  # the old name of `term`
    ) -> Terminal:
        """Open an activated shell in a workspace. `size` is rows and columns, and `term` is its TERM."""
        from spin.jobs.lookup import find_place
        from spin.jobs.terminal import ShellTerminal

        chosen, folder = find_place(self._context, job, node)
        if node is not None and len(chosen) > 1:
            raise UsageError("a shell opens on one node", "For several, use `spinctl exec`.")
        return ShellTerminal(self._context, chosen[0], folder, size, term or kind)

    def status(self) -> Status:
        """Describe each node: whether it answers, and its snapshot, GPUs and jobs."""
        from spin.nodes.status import status

        return status(self._context, self._context.members, self._pusher.current_snapshot())

    def clean(self, *, older_than: Duration = "168h", job: str | Jobs | None = None) -> CleanResult:
        """Remove old jobs' records and Spin's leftovers; or, with `job`, only those jobs and their own folders."""
        from spin.jobs.clean import clean

        named = job if job is None or isinstance(job, list | tuple) else [job]
        return clean(self._context, seconds(older_than) or 0.0, named)

    def disconnect(self, *, remove_boot_entry: bool = False) -> None:
        """End the warm connections, and the agents once they are idle. Jobs go on.

        `remove_boot_entry` first removes what `start_at_boot` put in each node's crontab or systemd.
        """
        if remove_boot_entry:
            from spin.jobs.outages import remove_boot_entries

            remove_boot_entries(self._context)
        each(self._context.members, self._context.connections.disconnect).all()

    # Monitoring.

    def doctor(self, *, nodes: NodeChoice = None, quick: bool = False, timeout: Duration = 120) -> DoctorResult:
        """Check that a job would run. What is wrong is in the result; `quick` leaves out the all-reduce."""
        from spin.doctor.doctor import diagnose

        spares = self.config.spares if nodes is None else ()
        return diagnose(self._context, chosen_nodes(self.config, nodes), spares, quick, seconds(timeout) or 0.0)

    def top(
        self,
        job: str | None = None,
        *,
        nodes: NodeChoice = None,
        interval: Duration = 2,
        timeout: Duration | None = None,
        patience: float | None = None,  # the old name of `timeout`
    ) -> Generator[Overview, None, None]:
        """Yield the nodes' load, the jobs and their metrics, every `interval`.

        The first overview waits for all nodes, or at most for `timeout` after one of them has answered.
        """
        from spin.monitor.overview import overviews

        first_wait = patience if timeout is None else seconds(timeout)
        return overviews(self._context, chosen_members(self.config, nodes), job, seconds(interval) or 0.0, first_wait)

    def metrics(self, *jobs: str) -> Sequence[JobMetrics]:
        """Read the numbers in the output of jobs, or of a sweep's trials; by default, the owner's latest."""
        from spin.monitor.results import read_all

        return read_all(self._context, jobs)

    def results(self, *jobs: str, by: str | None = None, maximize: bool = False) -> Results:
        """Rank a sweep's trials, or any jobs, by the last value of a metric; by default, the owner's latest."""
        from spin.monitor.results import results

        return results(self._context, jobs, by, maximize)

    def leaders(self, sweep: Sweep, *, by: str | None = None, maximize: bool = False) -> Results:
        """As `results`, for asking again and again while a sweep runs: a metric that is yet to come is no error."""
        from spin.monitor.results import rank

        return rank(self._context, sweep.trials(), by, maximize)

    def plot(
        self, *jobs: str, keys: Sequence[str] = (), to: str | Path | None = None, x: Axis = "step", log: bool = False
    ) -> Plot:
        """Draw what `metrics` returns, by default in spin-out/plot.png."""
        from spin.monitor import plot

        path = self._context.destination(to, "plot.png")
        plot.check_possible(path)
        return plot.draw(self.metrics(*jobs), keys, path, x, log)

    def forward(self, port: int, *, local_port: int | None = None, nodes: NodeChoice = None) -> Forwarding:
        """Bring a port of the first node to this machine's loopback, until the result is closed. 0 is any free port."""
        from spin.nodes.forward import Forwarding

        chosen = chosen_nodes(self.config, 0 if nodes is None else nodes)
        return Forwarding(self._context, chosen, port, port if local_port is None else local_port)

    @functools.cached_property
    def _pusher(self) -> Pusher:
        from spin.sync.push import Pusher

        return Pusher(self._context)
