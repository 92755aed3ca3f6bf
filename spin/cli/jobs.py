"""Jobs that have started: jobs, wait, stop and stacks."""

from __future__ import annotations

import shlex

import click

from spin.cli import terminal
from spin.cli.options import command, job_argument, json_option, open_set, set_argument
from spin.cli.output import print_json, print_line, print_table
from spin.cli.report import announce_end, count_trials, duration, explain_failure, remarks, sweep_troubles, unsafe_saves
from spin.config import fold_names
from spin.errors import SpinError
from spin.jobs.conditions import Progress
from spin.jobs.info import JobInfo
from spin.reporter import human_time
from spin_agent.shared.verdict import describe_stacks


@command("jobs")
@set_argument
@job_argument
@json_option
def jobs(set_name: str, job: str | None, as_json: bool) -> None:
    """List the project's jobs and sweeps, or describe one.

    \b
      spinctl jobs myset
    """
    listing = open_set(set_name).jobs(job)
    if listing.unreachable:
        terminal.warn(f"{fold_names(listing.unreachable)} did not answer; `spinctl status {set_name}` says why")
    if as_json:
        print_json(listing if job is None else listing.jobs[0])
    elif job is None:
        print_table(["ID", "NAME", "OWNER", "STATE", "STARTED", "TIME", "NODES", "COMMAND"], map(_row, listing.jobs))
    else:
        _describe(listing.jobs[0])


def _row(info: JobInfo) -> list[str]:
    text = shlex.join(info.command)
    text = text if len(text) <= 60 else f"{text[:57]}..."
    remark = "; ".join(filter(None, [*remarks(info), _metrics(info, 2)]))
    return [
        info.id,
        info.name or "-",
        info.owner,
        f"failed ({info.exit_code})" if info.state == "failed" and not info.sweep else info.state,
        f"{info.started.astimezone():%m-%d %H:%M}",
        "-" if info.state == "unknown" else duration(info),
        fold_names(node.name for node in info.nodes) or "any",
        f"{text}  # {remark[:100]}" if remark else text,
    ]


def _metrics(info: JobInfo, most: int) -> str:
    shown = list(info.metrics.items())[:most]
    return ", ".join(f"{name} {'nan' if value is None else format(value, '.5g')}" for name, value in shown)


def _describe(info: JobInfo) -> None:
    git = (
        info.git
        and f"{str(info.git['commit'])[:10]} on {info.git['branch']}{', with changes' if info.git['dirty'] else ''}"
    )
    detail = info.waiting_for if info.exit_code is None else f"exit code {info.exit_code}"
    facts = {
        "sweep" if info.sweep else "job": f"{info.id} ({info.name})" if info.name else info.id,
        "state": f"{info.state}, {detail}" if detail else info.state,
        "trials": info.sweep and count_trials(info.sweep).partition(": ")[2],
        "metrics": _metrics(info, 8),
        "command": shlex.join(info.command),
        "env": " ".join(f"{name}={shlex.quote(value)}" for name, value in info.env.items()),
        "owner": info.owner,
        "started": f"{info.started.astimezone():%Y-%m-%d %H:%M:%S}",
        "time": None if info.state == "unknown" else duration(info),
        "attempt": info.attempt,
        **(_progress(info.progress) if info.progress else {}),
        "snapshot": info.snapshot,
        "git": git,
        "saves": info.checkpoints and f"{shlex.join(info.checkpoints)}: {info.saves or 'none yet'}",
    }
    for name, value in facts.items():
        if value:
            print_line(f"{name + ':':10}{value}")
    if warning := unsafe_saves(info):
        print_line(f"{'':10}{warning}")
    if info.saves and info.saves.conflicts:
        print_line(f"{'':10}each node keeps its own {', '.join(info.saves.conflicts)}")
    for line in sweep_troubles(info.sweep) if info.sweep else []:
        print_line(f"{'':10}{line}")
    if info.sweep or not info.nodes:
        return
    print()
    rows = [
        (node.rank, node.name, node.state, "-" if node.exit_code is None else node.exit_code) for node in info.nodes
    ]
    print_table(["RANK", "NODE", "STATE", "EXIT"], rows)
    for line in ["", *explain_failure(info)] if info.cause else []:
        print_line(line)


def _progress(progress: Progress) -> dict[str, str]:
    from spin_agent.shared.ranks.wording import name_time

    finding = progress.finding
    return {
        "pace": f"{name_time(progress.step)} a step" if progress.step else "",
        "output": "" if progress.quiet is None else f"{human_time(progress.quiet)} ago",
        "finding": f"{finding.kind}: {finding.message}" if finding else "",
    }


@command("wait")
@set_argument
@job_argument
@json_option
def wait(set_name: str, job: str | None, as_json: bool) -> int:
    """Block until a job or a sweep ends, and exit as it did.

    \b
      spinctl wait myset && spinctl pull myset --outputs
    """
    info = open_set(set_name).wait(job)
    if as_json:
        print_json(info)
    return announce_end(info, set_name)


@command("stop")
@set_argument
@job_argument
@click.option("--grace", metavar="T", help="Time between TERM and KILL.  [default: the job's own]")
@json_option
def stop(set_name: str, job: str | None, grace: str | None, as_json: bool) -> int:
    """Stop a job, a sweep or a chain of tasks everywhere, and wait until no process of it is left.

    \b
      spinctl stop myset --grace 5s
    """
    info = open_set(set_name).stop(job, grace=grace)
    if as_json:
        print_json(info)
    announce_end(info, set_name)
    return 0 if info.is_over else 1


@command("stacks")
@set_argument
@job_argument
@json_option
def stacks(set_name: str, job: str | None, as_json: bool) -> None:
    """Show where every Python worker is, the odd one first.

    \b
      spinctl stacks myset
    """
    found = open_set(set_name).job(job)
    result = found.stacks()
    if result.unreachable:
        terminal.warn(f"{fold_names(result.unreachable)} did not answer")
    if not result.groups:
        next_step = "It may have ended; and a Python started with -E, -I or -S cannot be asked."
        raise SpinError(f"job {found.id} has no Python process to ask", next_step)
    if as_json:
        print_json(result)
        return
    for line in describe_stacks(result.groups):
        print_line(line)
