"""Run Spin and its peers in turn, and print a Markdown table. Exits with 1 if a target is missed or a check fails."""

import argparse
import signal
import sys
import time
import traceback
from pathlib import Path

from . import registry, report


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", metavar="NAME", nargs="*", help="a benchmark, or how its name begins; default: all")
    parser.add_argument("--repeats", metavar="N", type=positive, help="instead of each benchmark's own number")
    parser.add_argument(
        "--shrink", metavar="N", type=positive, default=1, help="make the large workloads N times smaller"
    )
    parser.add_argument("--list", action="store_true", help="name the benchmarks, and run none")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the results there, with every sample")
    arguments = parser.parse_args()
    try:
        return arguments, registry.select(arguments.names)
    except LookupError as error:
        parser.error(str(error))


def main():
    arguments, benchmarks = parse_arguments()
    if arguments.list:
        print(report.listing(benchmarks))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is taken down
    signal.signal(signal.SIGINT, signal.default_int_handler)  # after a script's `&`, commands would inherit it ignored
    results = report.Results(shrink=arguments.shrink)
    for benchmark in benchmarks:
        print(f"{benchmark.name} ... ", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        try:
            for row in benchmark.run(registry.Settings(arguments.repeats or benchmark.repeats, arguments.shrink)):
                results.rows.append((benchmark.name, row))
        except Exception as error:
            traceback.print_exc()
            results.failures[benchmark.name] = f"{type(error).__name__}: {error}"
        print(f"{time.monotonic() - began:.0f} s", file=sys.stderr)
        if arguments.json:  # after each, so that an interrupted run keeps what it has
            arguments.json.write_text(results.json())
    print(results.markdown())
    return 0 if results.all_met() else 1


if __name__ == "__main__":
    sys.exit(main())
