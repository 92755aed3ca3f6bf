"""Filling empty nodes. Every sample has a new cluster, so nothing is cached on either end.

Warm: the tool has logged in before, and Spin's agent is running. Cold: it has not, and the agent is not installed.
"""

from .. import peers, trees
from ..lab import FAR, NEAR, Lab
from ..registry import benchmark
from ..rows import Row, at_most, ratio_at_most
from ..sampling import interleave, megabytes_sent, seconds

NODES = 8
MANY_NODES = 32


def with_spin(project, link, *, warm, count=NODES):
    with Lab.open(count, link, project) as lab:
        if warm:
            lab.connect()
        sample = lab.time_spin("push")
        trees.check_copies(project, lab.workspaces())
    return sample


def with_peer(time_peer, project, link, *, warm):
    with Lab.open(NODES, link, project) as lab:
        if warm:
            peers.connect(lab)
        sample = time_peer(lab)
        trees.check_copies(project, peers.copies(lab))
    return sample


def compare(settings, time_peer, link, warm):
    with trees.torch_sources(every=settings.shrink) as project:
        ours, theirs = interleave(
            settings.repeats,
            lambda: with_spin(project, link, warm=warm),
            lambda: with_peer(time_peer, project, link, warm=warm),
        )
        files = len(trees.files_in(project))
    return f"first push of {files:,} files, {NODES} nodes, {link.name}, both {'warm' if warm else 'cold'}", ours, theirs


@benchmark("far-warm", repeats=3, link=FAR, warm=True, ratio=0.33, sent=at_most(13))
@benchmark("far-cold", repeats=3, link=FAR, warm=False, ratio=0.33, sent=at_most(13))
@benchmark("near-warm", repeats=3, link=NEAR, warm=True, ratio=1.1)
@benchmark("near-cold", repeats=1, link=NEAR, warm=False, ratio=1.1)
def against_rsync(settings, link, warm, ratio, sent=None):
    """torch's sources to 8 empty nodes, against parallel rsync."""
    work, ours, theirs = compare(settings, peers.time_rsync, link, warm)
    yield Row(work, "s", seconds(ours), "rsync", seconds(theirs), ratio_at_most(ratio))
    yield Row(f"{work}: sent", "MB", megabytes_sent(ours), "rsync", megabytes_sent(theirs), sent)


@benchmark("sftp", repeats=1)
def against_sftp(settings):
    """The same, far, against a threaded paramiko loop, which has no way to stay connected."""
    work, ours, theirs = compare(settings, peers.time_sftp, FAR, warm=False)
    yield Row(work, "s", seconds(ours), "paramiko", seconds(theirs))
    yield Row(f"{work}: sent", "MB", megabytes_sent(ours), "paramiko", megabytes_sent(theirs))


@benchmark("32-nodes", repeats=1)
def more_nodes(settings):
    """Bytes sent to fill 32 nodes, against those for 8."""
    with trees.torch_sources(every=settings.shrink) as project:
        many, few = interleave(
            settings.repeats,
            lambda: with_spin(project, FAR, warm=True, count=MANY_NODES),
            lambda: with_spin(project, FAR, warm=True),
        )
    work, against = f"first push, {MANY_NODES} nodes, far, warm: sent", f"Spin, {NODES} nodes"
    yield Row(work, "MB", megabytes_sent(many), against, megabytes_sent(few), ratio_at_most(1.3))
