"""Lets the test see how far a script has come, and hold it there. It touches no checkpoint that the script would not.

The two talk through files in the folder $PROBE, which is outside every node's disk.
"""

import fnmatch
import hashlib
import os
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(os.environ["PROBE"])
STEPS, SAVE_EVERY = 12, 3
_NAME = f"{os.environ['SPIN_ATTEMPT']}-{os.environ['NODE_RANK']}"
_step = 0


def step(number):
    """Call this before each step, with the number of steps done."""
    global _step
    _step = number
    with open(FOLDER / f"steps-{_NAME}", "a") as file:
        print(number, file=file)
    while (FOLDER / f"hold-{number}").exists():
        time.sleep(0.05)


def finish(weights):
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode() + tensor.detach().contiguous().numpy().tobytes())
    (FOLDER / f"weights-{os.environ['NODE_RANK']}").write_text(digest.hexdigest())


def _stop_in_a_save(event, arguments):
    """If the test has asked for it, open a file as the script is about to, and go no further."""
    if event != "open" or not isinstance(arguments[0], str | Path) or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    request = FOLDER / f"tear-{_step}"
    if request.exists() and fnmatch.fnmatch(os.path.abspath(arguments[0]), request.read_text()):
        request.unlink()
        os.open(arguments[0], arguments[2])
        (FOLDER / "torn").touch()
        threading.Event().wait()


(FOLDER / f"pid-{_NAME}").write_text(str(os.getpid()))
sys.addaudithook(_stop_in_a_save)
