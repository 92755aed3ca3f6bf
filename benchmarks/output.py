"""The check that what the nodes printed reached the controller."""

from .sampling import WrongResult, check

SPIN_PREFIX = "[{}] "
PDSH_PREFIX = "{}: "


def check_lines(sample, nodes, lines, prefix=SPIN_PREFIX):
    """The output is these lines from each node, once and in order, and nothing else."""
    received = {prefix.format(node).rstrip().encode(): [] for node in nodes}
    with sample.stdout.open("rb") as output:
        for line in output:
            label, _, text = line.partition(b" ")
            if label not in received:
                raise WrongResult(f"a line from no node: {line[:100]!r}")
            received[label].append(text)
    for label, texts in received.items():
        check(len(texts) == len(lines), f"{label.decode()} {len(texts):,} lines arrived, not {len(lines):,}")
        check(texts == lines, f"{label.decode()} lines were changed, or out of order")
    return sample
