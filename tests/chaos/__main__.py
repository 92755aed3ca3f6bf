"""Throw seeded faults at running jobs on real sshd, and count the misses of each target. Needs root."""

import argparse
import sys
import time
from statistics import median

from tests.chaos import campaign, endurance, trial
from tests.chaos.faults import FAULTS
from tests.chaos.outages import OUTAGES
from tests.chaos.results import table
from tests.cluster import NamespaceCluster


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=10, help="how many clusters run at once")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run only these of the jobs with restarts")
    parser.add_argument("--slice", type=int, nargs=2, default=(1, 1), metavar=("K", "N"), help="run the Kth of N parts")
    parser.add_argument("--warm", action="store_true", help="give the jobs with restarts warm starts")
    arguments = parser.parse_args()
    part, parts = arguments.slice
    if not 1 <= part <= parts:
        parser.error("--slice K N needs a K from 1 to N")
    if min(arguments.faults, arguments.parallel) < 1:
        parser.error("--faults and --parallel must be at least 1")
    if reason := NamespaceCluster.available():
        sys.exit(f"chaos cannot run here: {reason}")

    began, scenarios = time.monotonic(), campaign.draw(arguments.faults, arguments.seed, arguments.warm)
    scenarios = scenarios[part - 1 :: parts]
    if arguments.only:
        scenarios = [one for one in scenarios if isinstance(one, endurance.Scenario) and one.number in arguments.only]
    results = campaign.run(scenarios, arguments.parallel, lambda result: sys.stderr.write(f"{result}\n"))
    print("Jobs with restarts and checkpoints, which must go on")
    print(table([one for one in results if one.restarts], OUTAGES, endurance.TARGETS, "longest to a safe save"))
    if takeovers := [one.takeover for one in results if one.takeover]:
        print(f"{len(takeovers)} takeovers: median {median(takeovers):.1f} s, longest {max(takeovers):.1f} s")
    print("\nJobs without restarts, which must end and say why")
    print(table([one for one in results if not one.restarts], FAULTS, trial.TARGETS, "longest to end"))
    print(f"\nseed {arguments.seed}, {time.monotonic() - began:.0f} s")
    sys.exit(any(one.misses for one in results))


main()
