"""`make test-gpu`, for a machine that is borrowed for minutes and may have no network.

The Python that runs this is used as it is if it has what the tests import. Otherwise they run in .venv.
"""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = [
    *("click", "rich", "yaml", "psutil", "pytest", "pytest_timeout", "xdist"),
    *("torch", "numpy", "requests", "sentencepiece", "tiktoken", "safetensors", "huggingface_hub"),
]
# Named, because the other files import more. The launcher's tests look at who holds the GPU, so they run alone.
EXAMPLES = [f"tests/examples/test_{name}.py" for name in ("bfloat16", "workloads", "run", "model")]
EXAMPLES += ["tests/examples/test_parallel.py", "tests/examples/test_slow_links.py"]
SUITES = [["tests/gpu"], ["--numprocesses=6", "--maxschedchunk=1", *EXAMPLES]]
TOTAL_SECONDS, TEST_SECONDS = 460, 120


def require_gpu():
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        why = "there is no nvidia-smi"
    except (OSError, subprocess.TimeoutExpired) as error:
        why = str(error)
    else:
        if listed.returncode == 0 and "GPU 0:" in listed.stdout:
            return
        why = "nvidia-smi says: " + (" ".join((listed.stdout + listed.stderr).split()) or "nothing")
    sys.exit(f"These tests need an NVIDIA GPU, and {why}. `make test` needs none.")


def require_modules():
    if not (missing := [name for name in MODULES if not importlib.util.find_spec(name)]):
        return
    lacks, venv = f"{sys.executable} lacks {', '.join(missing)}", ROOT / ".venv"
    if Path(sys.prefix).resolve() == venv.resolve():
        sys.exit(f"{lacks}. Remove .venv, and try again.")
    print(f"{lacks}, so the tests run in .venv. With no network, give PYTHON= one that has them.", flush=True)
    if code := subprocess.call(["make", ".venv/.dev"]):
        sys.exit(code)
    os.execv(venv / "bin/python", [venv / "bin/python", __file__])


def require_cuda():
    tried = subprocess.run([sys.executable, "-c", "import torch; torch.cuda.init()"], capture_output=True, text=True)
    if tried.returncode:
        why = tried.stderr.strip().rpartition("\n")[2]
        sys.exit(f"The torch of {sys.executable} cannot use the GPU ({why}). Give PYTHON= one that suits the driver.")


def run_suites():
    deadline, failed = time.monotonic() + TOTAL_SECONDS, False
    paths = [
        str(ROOT),
        str(ROOT / "agent"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]  # Spin need not be installed
    env = dict(os.environ, PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1")
    for position, suite in enumerate(SUITES):
        # No test starts so late that it could overrun, and a slow suite leaves the next one a third of the time.
        starting = (deadline - time.monotonic() - TEST_SECONDS) * (1 if position else 2 / 3)
        limits = [f"--timeout={TEST_SECONDS}", f"--session-timeout={max(starting, 1):.0f}"]
        pytest = [sys.executable, "-m", "pytest", "-m", "gpu and not slow", "--durations=5", *limits]
        failed |= subprocess.call([*pytest, *suite], env=env) != 0
    return failed


if __name__ == "__main__":
    os.chdir(ROOT)
    require_gpu()
    require_modules()
    require_cuda()
    sys.exit(run_suites())
