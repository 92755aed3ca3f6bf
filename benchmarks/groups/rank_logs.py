"""Hearing what many ranks print."""

import collections

from .. import peers
from ..lab import Lab
from ..registry import benchmark
from ..rows import Row, ratio_at_most
from ..sampling import check, interleave, seconds

NODES, RANKS = 4, 4
LINES = 250_000

# Under pdsh a node's ranks share one pipe, so each write is whole lines that a pipe keeps together.
RANK = """
import os
with open("/srv/lines" + os.environ["LOCAL_RANK"], "rb") as file:
    while lines := file.readlines(4000):
        os.write(1, b"".join(lines))
"""
LAUNCHER = f"""
for local in $(seq 0 {RANKS - 1}); do
    RANK=$((SPIN_NODE_RANK * {RANKS} + local)) LOCAL_RANK=$local python3 /srv/rank.py &
done
wait
"""


@benchmark("throughput", repeats=1)  # pdsh is slow at this
def throughput(settings):
    """A quarter of a million lines from each of 16 ranks on 4 nodes, against pdsh."""
    steps = range(LINES // settings.shrink)
    lines = [[b"%d step %d loss %.4f\n" % (local, step, 10 / (step + 1)) for step in steps] for local in range(RANKS)]
    talk = ["sh", "/srv/launch.sh"]
    with Lab.open(NODES) as lab:
        for node in lab.nodes:
            (lab.home(node) / "rank.py").write_text(RANK)
            (lab.home(node) / "launch.sh").write_text(LAUNCHER)
            for local, own in enumerate(lines):
                (lab.home(node) / f"lines{local}").write_bytes(b"".join(own))
        lab.spin("push")
        peers.connect(lab)
        ranks = [(node, local) for node in lab.nodes for local in range(RANKS)]
        by_spin = {(f"[{node} rank {rank}]", local): lines[local] for rank, (node, local) in enumerate(ranks)}
        by_pdsh = {(f"{node}:", local): lines[local] for node, local in ranks}
        ours, theirs = interleave(
            settings.repeats,
            lambda: check_ranks(lab.time_spin("run", "--all", "--show-ranks", "--", *talk), by_spin),
            lambda: check_ranks(peers.time_pdsh(lab, *talk, warm=True), by_pdsh),
        )
    work = f"{len(steps):,} lines from each of {len(ranks)} ranks on {NODES} nodes, labelled, near, both warm"
    yield Row(work, "s", seconds(ours), "pdsh", seconds(theirs), ratio_at_most(1))


def check_ranks(sample, expected):
    """`expected` has the lines by (label, local rank). Each must arrive once, in order, and under its own label."""
    received = collections.defaultdict(list)
    with sample.stdout.open("rb") as output:
        for line in output:
            head, step, rest = line.partition(b" step ")
            label, _, local = head.rpartition(b" ")
            check(local.isdigit(), f"a line from no rank: {line[:100]!r}")
            received[label.decode(), int(local)].append(local + step + rest)
    check(received == expected, "lines were lost, changed, mislabelled or out of order")
    return sample
