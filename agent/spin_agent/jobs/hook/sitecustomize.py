"""Imported by every Python in a job, through PYTHONPATH: on SIGURG, append the stack to a file.

faulthandler does that from C, so it works in a process that is stuck holding the GIL. SIGURG is otherwise ignored, so
it harms no process that lacks the handler.

It also keeps an isolated job's imports inside the job's own copy.
"""

import os
import sys


def _register() -> None:
    import _signal  # type: ignore[import-not-found]  # `signal` would import enum
    import faulthandler

    descriptor = os.open(os.environ["SPIN_STACKS"], os.O_WRONLY | os.O_APPEND)
    # Only the interrupted thread: walking the stacks of running ones can crash the interpreter.
    faulthandler.register(_signal.SIGURG, descriptor, all_threads=False)


def _isolate_imports() -> None:
    """An editable install names the live workspace, in a .pth file of the environment that all jobs share."""
    copy = os.environ["SPIN_WORKSPACE"]
    workspace, is_isolated, _ = copy.rpartition("/.spin/jobs/")
    if is_isolated:
        live = os.path.realpath(workspace) + "/"
        for index, folder in enumerate(sys.path):
            real = os.path.realpath(folder) + "/"
            twin = f"{copy}/{real[len(live) :]}".rstrip("/")
            if real.startswith(live) and os.path.isdir(twin) and not os.path.samefile(twin, folder):
                sys.path[index] = twin


def _hand_over() -> None:
    """Step out of the way, and import the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


for _step in (_register, _isolate_imports):
    try:  # noqa: SIM105  (importing contextlib would slow every Python's start)
        _step()
    except (ImportError, KeyError, OSError):
        pass
_hand_over()
