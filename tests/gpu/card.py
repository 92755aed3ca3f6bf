"""The real nvidia-smi's own account of the first GPU."""

import subprocess


def ask(question):
    argv = ["nvidia-smi", "--id=0", question, "--format=csv,noheader,nounits"]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()


def holders():
    return ask("--query-compute-apps=pid")
