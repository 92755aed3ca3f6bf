"""Time and memory must grow no faster than the work: each size is compared with a tenth of it."""

from dataclasses import replace
from typing import NamedTuple

from .. import peers, trees, usage
from ..lab import Lab
from ..output import check_lines
from ..registry import benchmark
from ..rows import Row, at_most, ratio_at_most
from ..sampling import Sample, interleave, peak_megabytes, seconds

NODES = 128
FILES = 100_000
LINES = 1000
IDLE_MEMORY = at_most(30)
FIRST_RUN = "first `run`, warm"  # it also tests the routes, and each node compiles and starts its fork server
RUN = "`run`, warm"
RUN_RATIO = ratio_at_most(5)
EDIT = "one-line edit, warm"
EDIT_AFTER_PAUSE = "one-line edit after a pause, warm"  # by then an agent has dropped a large ledger from its memory


class Visit(NamedTuple):
    """What one size cost."""

    steps: dict  # a description: its Sample
    agent_peak: float
    agent_idle: float
    rsync: Sample | None  # the one-line edit

    @classmethod
    def after(cls, lab, steps, rsync=None):
        trees.settle()
        agents = usage.agents(lab)
        return cls(steps, usage.peak_resident_megabytes(agents), usage.resident_megabytes(agents), rsync)


def against_a_tenth(settings, visit, size, noun):
    size = max(size // settings.shrink, 2)
    tenth = max(round(size / 10), 1)
    large, small = interleave(settings.repeats, lambda: visit(size), lambda: visit(tenth))
    work, against, linear = f"{size:,} {noun}, near", f"Spin, {tenth:,} {noun}", ratio_at_most(size / tenth)
    for step in large[0].steps:
        ours, theirs = ([each.steps[step] for each in visits] for visits in (large, small))
        row = Row(f"{work}: {step}", "s", seconds(ours), against, seconds(theirs), RUN_RATIO if step == RUN else linear)
        yield row
        if step in (EDIT, EDIT_AFTER_PAUSE):
            rsync = seconds(each.rsync for each in large)
            yield replace(row, against="rsync", theirs=rsync, target=ratio_at_most(1) if step == EDIT else None)
        memory = f"{work}: {step}: spinctl's peak memory"
        yield Row(memory, "MB", peak_megabytes(ours), against, peak_megabytes(theirs), linear)
    ours, theirs = ([each.agent_peak for each in visits] for visits in (large, small))
    yield Row(f"{work}: an agent's peak memory", "MB", ours, against, theirs, linear)
    yield Row(f"{work}: an idle agent afterwards", "MB", [each.agent_idle for each in large], target=IDLE_MEMORY)


@benchmark("nodes", repeats=1)
def nodes(settings):
    """Log in, push a tenth of torch's sources, run and read the logs, on 128 nodes and on 13."""
    lines = [b"%d\n" % number for number in range(1, LINES + 1)]

    def visit(count):
        with Lab.open(count, project=project) as lab:
            steps = {"`status`, cold": lab.time_spin("status"), "first push, warm": lab.time_spin("push")}
            trees.check_copies(project, lab.workspaces())
            for step in (FIRST_RUN, RUN):
                steps[step] = check_lines(lab.time_spin("run", "--all", "--", "seq", str(LINES)), lab.nodes, lines)
            steps["`logs`, warm"] = check_lines(lab.time_spin("logs"), lab.nodes, lines)
            return Visit.after(lab, steps)

    with trees.torch_sources(every=10) as project:
        yield from against_a_tenth(settings, visit, NODES, "nodes")


@benchmark("files", repeats=3)
def files(settings):
    """Push 100,000 small files to 2 nodes, and then an edit, beside rsync; and the same with 10,000."""

    def visit(count):
        with trees.small_files(count) as project, Lab.open(2, project=project) as lab:
            lab.connect()
            steps = {"first push, warm": lab.time_spin("push")}
            trees.check_copies(project, lab.workspaces())
            peers.time_rsync(lab)
            trees.settle()
            edited = trees.files_in(project)[0]
            lab.spin("push")
            steps[EDIT] = trees.edit_and(lambda: lab.time_spin("push"), project, edited, lab.workspaces())
            trees.settle()
            rsync = trees.edit_and(lambda: peers.time_rsync(lab), project, edited, peers.copies(lab))
            steps[EDIT_AFTER_PAUSE] = trees.edit_and(lambda: lab.time_spin("push"), project, edited, lab.workspaces())
            return Visit.after(lab, steps, rsync)

    yield from against_a_tenth(settings, visit, FILES, "files")


@benchmark("idle-agent", repeats=1)
def idle_agent(settings):
    """The memory that an agent keeps after a push of torch's sources and a job."""

    def measure():
        with Lab.open(2, project=project) as lab:
            lab.spin("run", "--push", "--all", "--", "true")
            trees.check_copies(project, lab.workspaces())
            return Visit.after(lab, {}).agent_idle

    with trees.torch_sources(every=settings.shrink) as project:
        (sizes,) = interleave(settings.repeats, measure)
    yield Row("an idle agent, after a push of torch's sources and a job", "MB", sizes, target=IDLE_MEMORY)
