"""Fuzz one parser with atheris (`pip install atheris`): python -m tests.fuzz NAME --seconds 180"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import fuzz


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("name", choices=fuzz.NAMES)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        run(options.name, options.seconds, options.scratch)
    with tempfile.TemporaryDirectory() as scratch:  # libFuzzer exits without cleaning up, so it gets a process
        return subprocess.call([sys.executable, "-m", "tests.fuzz", *sys.argv[1:], f"--scratch={scratch}"])


def run(name, seconds, scratch):
    try:
        import atheris
    except ImportError:
        sys.exit("fuzzing needs atheris: pip install atheris")
    with atheris.instrument_imports(include=["spin", "spin_agent"]):
        harness = fuzz.load(name)
    corpus, work = scratch / "corpus", scratch / "work"
    corpus.mkdir()
    work.mkdir()
    for number, seed in enumerate(harness.SEEDS):
        (corpus / str(number)).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-max_len=1024", "-timeout=5", "-rss_limit_mb=512"]
    findings = f"-artifact_prefix={os.path.join(tempfile.gettempdir(), name)}-"
    atheris.Setup([name, *limits, findings, "-print_final_stats=1", str(corpus)], harness.checker(work))
    atheris.Fuzz()


sys.exit(main())
