"""Plant seeded faults in DDP and FSDP2 jobs of 4 ranks on 2 nodes. Spin must name the rank, the kind and the line."""

import argparse
import collections
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from spin import SpinError
from tests.plants import trials


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.plants", description=__doc__)
    parser.add_argument("--plants", type=int, default=100)
    parser.add_argument("--healthy", type=int, default=20, help="jobs that must give no finding")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=3, help="how many forked jobs run at once")
    parser.add_argument("--unforked", type=int, default=17, metavar="N", help="every Nth job imports torch itself")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="run only these of the jobs")
    arguments = parser.parse_args()
    if min(arguments.parallel, arguments.unforked) < 1:
        parser.error("--parallel and --unforked must be at least 1")

    began = time.monotonic()
    plans = dict(enumerate(trials.draw(arguments.plants, arguments.healthy, arguments.seed, arguments.unforked)))
    plans = {number: plan for number, plan in plans.items() if number in (arguments.only or plans)}
    with trials.open_bench() as bench:

        def run(number):
            try:
                miss = trials.carry_out(bench, plans[number])
            except (SpinError, TimeoutError) as error:
                miss = str(error)
            print(f"{number:3} {plans[number]}: {f'MISSED: {miss}' if miss else 'ok'}", file=sys.stderr, flush=True)
            return number, miss

        with ThreadPoolExecutor(arguments.parallel) as pool:
            misses = dict(pool.map(run, [number for number, plan in plans.items() if plan.is_forked]))
        misses.update(run(number) for number, plan in plans.items() if not plan.is_forked)

    kinds = {number: trials.KINDS.get(plan.what, "healthy") for number, plan in plans.items()}
    jobs, missed = collections.Counter(kinds.values()), collections.Counter(kinds[n] for n in plans if misses[n])
    print("| jobs | count | right |\n|---|---|---|")
    for kind, count in jobs.items():
        print(f"| {kind} | {count} | {count - missed[kind]} |")
    print(f"\nseed {arguments.seed}, {time.monotonic() - began:.0f} s")
    false_findings, plants = missed.pop("healthy", 0), jobs.total() - jobs["healthy"]
    sys.exit(bool(false_findings) or missed.total() > 0.02 * plants)


main()
