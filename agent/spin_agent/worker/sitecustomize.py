"""Imported by every Python in a job, through PYTHONPATH. It runs the user's own sitecustomize, and starts hook.py.

On SIGURG, faulthandler appends the stack to a file. It does that from C, so it works in a process that is stuck holding
the GIL. SIGURG is otherwise ignored, so it harms no process that lacks the handler.

It also keeps an isolated job's imports inside the job's own copy. That is all it does with `worker_hook: false`.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_spin_worker"


def _dump_stack_on_signal() -> None:
    import _signal  # type: ignore[import-not-found]  # `signal` would import enum
    import faulthandler

    descriptor = os.open(os.environ["SPIN_STACKS"], os.O_WRONLY | os.O_APPEND)
    # Only the interrupted thread: walking the stacks of running ones can crash the interpreter.
    faulthandler.register(_signal.SIGURG, descriptor, all_threads=False)


def _isolate_imports() -> None:
    """Point sys.path at an isolated job's copy. An editable install's shared .pth file names the live workspace."""
    copy = os.environ["SPIN_WORKSPACE"]
    workspace, is_isolated, _ = copy.rpartition("/.spin/jobs/")
    if is_isolated:
        live = os.path.realpath(workspace) + "/"
        for index, folder in enumerate(sys.path):
            real = os.path.realpath(folder) + "/"
            twin = f"{copy}/{real[len(live) :]}".rstrip("/")
            if real.startswith(live) and os.path.isdir(twin) and not os.path.samefile(twin, folder):
                sys.path[index] = twin


def _load_hook() -> None:
    """Import this folder under a private name, so that its modules hide none of the user's."""
    if "SPIN_WORKERS" in os.environ:
        package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
        package.__path__ = [_HERE]
        setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
        try:
            __import__(f"{_PACKAGE}.hook")
        finally:
            sys.dont_write_bytecode = setting
        hook = sys.modules[f"{_PACKAGE}.hook"]
        if "SPIN_WARM" in os.environ:
            hook.load("warm.stand_in").start()  # which returns only for a cold start
        hook.check_launchers()


def _start_hook() -> None:
    sys.modules[f"{_PACKAGE}.hook"].start()


def _hand_over() -> None:
    """Import any sitecustomize that this one hides."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _run(*steps) -> None:  # type: ignore[no-untyped-def]  # `typing` is slow to import
    for step in steps:
        try:  # noqa: SIM105  (and so is contextlib)
            step()
        except Exception:
            pass


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
_run(_dump_stack_on_signal, _isolate_imports, _load_hook)
try:
    _hand_over()
finally:
    _run(_start_hook)  # last, so that the hook's parts find the user's excepthook in place
