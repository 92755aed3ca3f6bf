"""Throw seeded faults at running 4-node jobs on real sshd, and count the misses of each target. Needs root."""

import argparse
import sys
import time

from tests.chaos import campaign
from tests.cluster import NamespaceCluster


def report(result):
    scenario = result.scenario
    job = f"{'DDP' if scenario.ddp else 'plain'}, {'attached' if scenario.attached else 'detached'}"
    outcome = "; ".join(f"MISSED {target}: {why}" for target, why in result.misses.items())
    outcome = outcome or f"ok, over after {result.seconds:.1f} s"
    sys.stderr.write(f"{scenario.number:3} {scenario.fault}, {scenario.victim} ({job}): {outcome}\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="every tenth is against real DDP")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=6, help="how many clusters run at once")
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.parallel) < 1:
        parser.error("--faults and --parallel must be at least 1")
    if reason := NamespaceCluster.available():
        sys.exit(f"chaos cannot run here: {reason}")

    began = time.monotonic()
    results = campaign.run(campaign.draw(arguments.faults, arguments.seed), arguments.parallel, report)
    print(campaign.table(results))
    lines, in_flight = sum(one.lines for one in results), sum(one.in_flight for one in results)
    print(f"\n{lines} lines were printed; {in_flight} were still in a pipe when their node crashed")
    print(f"seed {arguments.seed}, {time.monotonic() - began:.0f} s")
    sys.exit(any(one.misses for one in results))


main()
