"""From what the user asked for to started jobs: one command, or a chain of tasks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spin.config import Node, Task, fold_names
from spin.config.arguments import seconds, selector
from spin.errors import UsageError
from spin.jobs import checkpoint_paths, secrets, tasks
from spin.jobs.launch import Launch, as_start_errors
from spin.jobs.members import Members
from spin.jobs.options import RunOptions, RunSettings, warm_packages
from spin.jobs.placement import count_of_any, place, pool_of
from spin.jobs.spec import new_id
from spin.jobs.variables import warn_of_unexpanded
from spin.sync.push import Pusher
from spin.transport.context import Context
from spin_agent.shared.jobs import Spec, own_folder
from spin_agent.shared.manifest import is_within

if TYPE_CHECKING:
    from spin.jobs.catalog import Catalog
    from spin.jobs.job import Job
    from spin.jobs.sweeps.rules import SweepRules
    from spin.jobs.sweeps.sweep import Sweep
    from spin_agent.shared.sweeps import Factor


class Submission:
    def __init__(self, context: Context, pusher: Pusher, settings: RunSettings) -> None:
        if unknown := settings.keys() - RunSettings.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if isinstance(settings.get("secrets"), str):
            raise UsageError("`secrets` is a list of names, not one text")
        if isinstance(settings.get("checkpoints"), str):
            raise UsageError("`checkpoints` is a list of paths, not one text")
        self._context, self._pusher, self._settings = context, pusher, settings
        self._places: dict[str, tuple[Node, ...]] = {}  # `any` means the same nodes all through one command
        self._pushed: str | None = None

    def run(self, command: Sequence[str]) -> Job:
        options = self._options(command, Task(""))
        with as_start_errors():
            if self._is_placed_late(options) and (job := self._queue_for_any(options)):
                return job
            ranks = self._nodes(None, options)
            self._announce_and_push([(ranks, options)])
            folder = new_id()
            with self._carrying(ranks, options.checkpoints, folder if options.isolate else None) as carried:
                options = dataclasses.replace(options, carried=carried, folder=folder) if carried else options
                return self._handle(self._launch(ranks, options, first=True))

    def sweep(self, command: Sequence[str], factors: list[Factor], rules: SweepRules) -> Sweep:
        from spin.jobs.sweeps.launch import SweepLaunch, Unfit
        from spin.jobs.sweeps.space import check_use
        from spin.jobs.sweeps.sweep import Sweep

        if self._settings.get("terminal"):
            raise UsageError("a sweep's trials have no terminal")
        context, options = self._context, self._options(command, Task(""))
        per_node = rules.per_node or (0 if options.gpus else 1)
        options = dataclasses.replace(options, isolate=True, waits=True, per_node=per_node)
        check_use(factors, command, options.env, options.literal, context.reporter.warn)
        with as_start_errors():
            choice = selector(self._settings.get("nodes"))
            if choice is None and self._earlier:  # only its own nodes have its outputs
                choice = ",".join(node.name for node in self._nodes(None, options))
            pool = pool_of(context, choice or "any", selector(rules.among))
            if pool.size > 1 and count_of_any(choice or "any") is None:
                where = fold_names(node.name for node in pool.nodes)
                context.reporter.note(f"each trial spans {where}; to give each one of them, use --among")
            self._announce(pool.nodes, [options])
            launch = SweepLaunch(context, self._pusher, pool, options)
            try:
                spec = launch.run("sweep", factors, rules.halving(), bool(self._settings.get("push")))
            except Unfit as unfit:
                raise unfit.error from None
        if (
            len(spec["members"]) < 3
            and context.config.transport in ("openssh", "asyncssh")
            and not spec["start_at_boot"]
        ):
            first = spec["members"][0]
            context.reporter.note(
                f"if {first} reboots, the sweep waits for your next command; `start_at_boot: true` avoids that"
            )
        return Sweep(context, spec)

    def _is_placed_late(self, options: RunOptions) -> bool:
        """Not if files must first be brought to its nodes, or if spares must be given it too."""
        is_any = count_of_any(selector(self._settings.get("nodes")) or "") is not None
        shares_saves = any(is_within(path, self._context.config.shared) for path in options.checkpoints)
        has_spares = options.restarts and self._context.config.spares
        return options.waits and is_any and not (self._earlier or shares_saves or has_spares or options.gpus_optional)

    def _queue_for_any(self, options: RunOptions) -> Job | None:
        """None if it must be placed now after all, as where the nodes cannot reach each other."""
        from spin.jobs.sweeps.launch import SweepLaunch, Unfit
        from spin.jobs.sweeps.unplaced import UnplacedJob

        pool = pool_of(self._context, selector(self._settings.get("nodes")) or "any")
        self._announce(pool.nodes, [options])
        launch = SweepLaunch(self._context, self._pusher, pool, options)
        try:
            return UnplacedJob(self._context, launch.run("job", [], None, bool(self._settings.get("push"))))
        except Unfit as unfit:
            self._context.reporter.warn(f"the job's nodes are chosen now, and not when they come free: {unfit.error}")
            return None

    def run_tasks(self, names: Sequence[str], arguments: Sequence[str], rerun: bool) -> list[Job]:
        """Start the named tasks, and the needs that they lack. Those that must wait are held by the nodes."""
        defined = self._context.config.tasks
        order = tasks.in_order(self._context.config, names)
        if isinstance(arguments, str):
            raise UsageError("`args` is a list of arguments, not shell text")
        if arguments and len(set(names)) > 1:
            raise UsageError("arguments go to one task, and several are named", "Run them one by one.")
        with as_start_errors():
            steps: dict[str, tuple[Sequence[Node], RunOptions]] = {}
            awaited: dict[str, list[Spec]] = {}
            for name in reversed(order):  # dependents first: a need with no nodes of its own runs on theirs
                task, needed_by = defined[name], [other for other in steps if name in defined[other].needs]
                if name not in names and not needed_by:
                    continue
                theirs = ",".join(node.name for other in needed_by for node in steps[other][0])
                ranks = self._nodes(task.nodes or theirs or None, self._options(["sh"], task, resolved=False))
                earlier = (
                    None if rerun or name in names else tasks.earlier_runs(self._context, self._catalog, name, ranks)
                )
                if earlier is None:
                    if arguments and name in names and (warning := tasks.misplaced_arguments(name, task)):
                        self._context.reporter.warn(warning)
                    command = tasks.command_of(name, task, arguments if name in names else [])
                    steps[name] = (ranks, self._options(command, task, name, is_need=name not in names))
                else:
                    awaited[name] = earlier
                    state = f"is under way as job {earlier[0]['id']}" if earlier else "has succeeded before"
                    where = fold_names(node.name for node in ranks)
                    self._context.reporter.note(f"{name} {state} on {where}; --rerun runs it again")
            is_late = len(order) == 1 and self._is_placed_late(steps[order[0]][1])  # a chain shares its nodes' files
            if is_late and (job := self._queue_for_any(steps[order[0]][1])):
                return [job]
            return self._start_chain({name: steps[name] for name in order if name in steps}, awaited)

    def _start_chain(
        self, steps: dict[str, tuple[Sequence[Node], RunOptions]], awaited: dict[str, list[Spec]]
    ) -> list[Job]:
        if len(steps) > 1 and self._settings.get("terminal"):
            raise UsageError(f"-it is for one task, and these would run: {', '.join(steps)}", "Run its needs first.")
        self._announce_and_push(list(steps.values()))
        if any(options.gpus for _, options in steps.values()):  # then --queue is about those
            steps.update(
                (name, (ranks, dataclasses.replace(one, per_node=0, waits=False)))
                for name, (ranks, one) in list(steps.items())
                if one.per_node
            )
        isolate = any(options.isolate for _, options in steps.values())
        folder = new_id()
        saving = list(dict.fromkeys(node for ranks, options in steps.values() if options.checkpoints for node in ranks))
        paths = checkpoint_paths.checked(self._context, [one for _, step in steps.values() for one in step.checkpoints])
        with self._carrying(saving, paths, folder if isolate else None) as carried:
            named = folder if len(steps) > 1 or carried else None
            for name, (ranks, options) in steps.items():
                steps[name] = ranks, dataclasses.replace(options, isolate=isolate, folder=named, carried=carried)
            return self._start_in_turn(steps, awaited)

    def _start_in_turn(
        self, steps: dict[str, tuple[Sequence[Node], RunOptions]], awaited: dict[str, list[Spec]]
    ) -> list[Job]:
        started: list[Spec] = []
        try:
            for name, (ranks, options) in steps.items():
                needs = [spec for need in self._context.config.tasks[name].needs for spec in awaited[need]]
                # Tasks of one command take turns at the GPUs.
                waits = options.waits or (options.gpus > 0 and any(spec["gpus"] for spec in started))
                options = dataclasses.replace(options, needs=needs, waits=waits)
                started.append(self._launch(ranks, options, first=not started))
                awaited[name] = started[-1:]
        except BaseException:
            for spec in reversed(started):
                self._handle(spec, just_started=False).stop()
            raise
        return [self._handle(spec) for spec in started]

    def _options(
        self, command: Sequence[str], task: Task, name: str | None = None, is_need: bool = False, resolved: bool = True
    ) -> RunOptions:
        """Flags win over a task's own keys, but only for the tasks that were named."""
        given = self._settings
        own: RunSettings = {} if is_need else given
        gpus, restarts, timeout = own.get("gpus"), own.get("restarts"), seconds(own.get("timeout"))
        restarts = task.restarts if restarts is None else restarts
        required = [*self._context.config.secrets, *task.secrets, *given.get("secrets", ())]
        grace = seconds(given.get("grace"))
        claimed = task.gpus or task.max_gpus if gpus is None else gpus
        return RunOptions(
            command=command,
            name=own.get("name") or name,
            role="task" if name else "job",
            task=name,
            env={**task.env, **(given.get("env") or {})},
            secrets=secrets.resolve(self._context.project.root, required, task.optional_secrets) if resolved else {},
            timeout=task.timeout if timeout is None else timeout,
            grace=RunOptions.grace if grace is None else grace,
            keep_going=own.get("keep_going", False),
            torch_env=given.get("torch_env", True),
            literal=given.get("literal", False),
            isolate=bool(given.get("isolate") or given.get("queue") or given.get("from_job") or restarts),
            from_job=(own_folder(self._earlier) or self._earlier["id"]) if self._earlier else None,
            restarts=restarts,
            stall_timeout=seconds(own.get("stall_timeout")),
            hang_timeout=seconds(own.get("hang_timeout")),
            checkpoints=self._checkpoints(own.get("checkpoints", ()), task),
            checkpoints_optional=not (own.get("checkpoints") or task.checkpoints or restarts or self._earlier),
            gpus=claimed,
            gpus_optional=gpus is None and task.max_gpus > 0,
            per_node=int(own.get("queue", False) and not claimed),
            waits=given.get("queue", False) and bool(claimed or not is_need),
            force=given.get("force", False),
            terminal=own.get("terminal"),
            warm=warm_packages(given.get("warm"), task, self._context.config),
        )

    def _checkpoints(self, given: Sequence[str], task: Task) -> Sequence[str]:
        """A job that resumes keeps the earlier one's paths, unless its flags or its task name others."""
        inherited = self._earlier["checkpoints"] if self._earlier else ()
        paths = checkpoint_paths.locate(self._context, given) or task.checkpoints
        return checkpoint_paths.checked(self._context, paths or [*inherited, *self._context.config.checkpoints])

    def _nodes(self, default: str | None, options: RunOptions) -> Sequence[Node]:
        choice = selector(self._settings.get("nodes"))
        if choice is None and self._earlier:  # in their order there, which a spare may have changed
            earlier, by_name = self._catalog.find(self._earlier["id"]), {one.name: one for one in self._context.members}
            if gone := [node.name for node in earlier.nodes if node.name not in by_name]:
                cause = f"job {earlier.id} ran on {fold_names(gone)}, which the set no longer has"
                raise UsageError(cause, "Say where to resume it, with --nodes or --all.")
            return [by_name[node.name] for node in earlier.nodes]
        choice = (default or "0") if choice is None else choice
        if choice not in self._places:
            gpus = 0 if options.gpus_optional else options.gpus
            self._places[choice] = place(self._context, choice, gpus, options.env)
        return self._places[choice]

    def _announce_and_push(self, steps: Sequence[tuple[Sequence[Node], RunOptions]]) -> None:
        members = dict.fromkeys(node for ranks, options in steps for node in (*ranks, *self._spares(ranks, options)))
        self._announce(list(members), [options for _, options in steps])
        if self._settings.get("push") and len(steps) > 1:  # a single job brings its push along
            self._pushed = self._pusher.push(list(members | dict.fromkeys(self._context.config.spares))).snapshot

    def _announce(self, members: Sequence[Node], steps: Sequence[RunOptions]) -> None:
        asked = {name: value for options in steps for name, value in options.env.items()}
        warn_of_unexpanded(self._context.reporter, {**self._context.config.env, **asked})
        saved = {path for options in steps for path in options.checkpoints}
        checkpoint_paths.warn_of_pushed_files(self._context, sorted(saved))
        if names := dict.fromkeys(name for options in steps for name in options.secrets):
            where = fold_names(node.name for node in members)
            self._context.reporter.note(f"sending the secret{'s' * (len(names) > 1)} {', '.join(names)} to {where}")

    def _carrying(
        self, ranks: Sequence[Node], paths: Sequence[str], folder: str | None
    ) -> contextlib.AbstractContextManager[Sequence[str]]:
        """Bring checkpoints that nodes outside the job may hold. The value is the paths that were filled so."""
        others = set(self._earlier["members"] if self._earlier else (node.name for node in self._context.members))
        if folder and not self._earlier:  # a new isolated folder starts without outputs
            paths = [path for path in paths if is_within(path, self._context.config.shared)]
        if not paths or others <= {node.name for node in ranks}:
            return contextlib.nullcontext(())
        from spin.jobs.resume.gather import gathered

        from_job = self._earlier["id"] if self._earlier else None
        return gathered(self._context, self._catalog, from_job, ranks, list(paths), folder)

    def _launch(self, ranks: Sequence[Node], options: RunOptions, first: bool) -> Spec:
        if first and self._earlier:
            from spin.jobs.resume.outputs import warn_of_missing_outputs

            warn_of_missing_outputs(self._context, self._catalog, self._earlier["id"], ranks, options)
        members = Members(ranks, self._spares(ranks, options), self._context.reporter)
        launch = Launch(self._context, self._pusher, members, dataclasses.replace(options, snapshot=self._pushed))
        pushes = bool(self._settings.get("push"))
        return launch.run(push=pushes and not self._pushed, compare_project=first and not pushes)

    def _spares(self, ranks: Sequence[Node], options: RunOptions) -> list[Node]:
        return [node for node in self._context.config.spares if options.restarts and node not in ranks]

    @functools.cached_property
    def _catalog(self) -> Catalog:
        from spin.jobs.catalog import Catalog

        return Catalog(self._context)

    def _handle(self, spec: Spec, just_started: bool = True) -> Job:
        from spin.jobs.job import Job  # by now it was imported while the nodes worked

        return Job(self._context, spec, just_started=just_started)

    @functools.cached_property
    def _earlier(self) -> Spec | None:
        reference = self._settings.get("from_job")
        return self._catalog.specs[self._catalog.find_placed(reference).id] if reference else None
