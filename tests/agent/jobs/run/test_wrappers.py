"""Whether a script fails with its torchrun. Each answer is checked against what bash really does."""

import subprocess

import pytest

from spin_agent.jobs.run.wrappers import fails_with

TORCHRUN = ["/opt/venv/bin/python3", "/opt/venv/bin/torchrun", "a.py"]
FAILS = [
    "torchrun a.py",
    "export A=1\ncd . && torchrun \\\n  a.py > /dev/null 2>&1  # train\n\n",
    'echo "starting" torchrun\nA=1 torchrun a.py\nexit $?\necho more',
    "set -euo pipefail\ntorchrun a.py\necho more",
    "set -o pipefail\ntorchrun a.py | cat",
    "torchrun a.py || exit 2\necho more",
    "if true; then\n  torchrun a.py\nelse\n  torchrun b.py\nfi",
    "case a in a) torchrun a.py;; b) true;; esac",
    "set -e\nfor a in 1 2; do torchrun a.py; done\necho more",
]
GOES_ON = [
    "torchrun a.py\necho more",
    "torchrun a.py || echo more",
    "torchrun a.py | cat",
    "set -e\ntorchrun a.py && echo saved\necho more",
    "set -e\nif torchrun a.py; then true; fi",
    "set -e\nif true && torchrun a.py; then true; fi",
    "set -e\n! torchrun a.py",
    "set -e\nuntil torchrun a.py; do break; done",
    "set -e\ntorchrun a.py &\nwait",
    "set -e\nset +e\ntorchrun a.py\necho more",
    "if false; then set -e; fi\ntorchrun a.py\necho more",
    "torchrun a.py\nset -e",
    "trap 'echo more' EXIT\ntorchrun a.py",
    "set -e\ntrain() { torchrun a.py; }\ntrain || echo more",
    "set -e\n{ torchrun a.py; } || echo more",
    "(torchrun a.py || exit 1)\necho more",
    "set -e\necho $(torchrun a.py)",
    "set -e\nRUN=torchrun\n$RUN a.py || echo more\nif false; then torchrun b.py; fi",
    "for a in 1 2; do echo more; torchrun a.py; done",
    "torchrun a.py; code=$?; echo more; exit $code",
    "torchrun a.py || exit 0",
]


@pytest.mark.parametrize("script", FAILS + GOES_ON)
def test_only_a_script_that_ends_with_its_torchrun_is_said_to(script):
    done = subprocess.run(["bash", "-c", f"torchrun() {{ return 1; }}\n{script}"], capture_output=True, text=True)
    assert (done.returncode != 0 and "more" not in done.stdout) is (script in FAILS)
    assert fails_with(script, TORCHRUN) is (script in FAILS)


@pytest.mark.parametrize("script", ["./other.sh", "if torchrun a.py", ""])
def test_a_script_that_does_not_show_it_is_left_to_exit(script):
    assert not fails_with(script, TORCHRUN)
