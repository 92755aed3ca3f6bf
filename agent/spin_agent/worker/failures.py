"""Reporting how a rank or a launcher fails, whatever has become of its output. jobs/run/failures.py listens."""

from __future__ import annotations

import atexit
import faulthandler
import os
import stat
import sys

from . import hook
from .imports import harmlessly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDS_FOR_NULL = "SPIN_NULL_PIPE"  # so that a rank which inherits that pipe makes one of its own
_LONGEST_HOLD = 3.0

_is_installed = False
_reported: BaseException | None = None


def start() -> None:
    global _is_installed
    if hook.rank() is not None:
        harmlessly(_keep_errors)
        harmlessly(_dump_stack_on_crash)
    if not _is_installed:  # a forked child that becomes a rank has inherited these
        _is_installed = True
        _watch_exceptions()
        when_imported("torch.distributed.elastic.multiprocessing.api", _watch_workers)


def _watch_exceptions() -> None:
    """Report first, and then call the hook that was there. If the script replaces ours, report at exit."""
    previous = sys.excepthook

    def excepthook(kind: Any, error: Any, traceback: Any) -> None:
        if error is getattr(sys, "last_value", None):  # it is not, if the script calls the hook itself and goes on
            harmlessly(_report, error)
        previous(kind, error, traceback)

    if previous is sys.__excepthook__:  # libraries compare the two, to see whether the user has a hook
        sys.__excepthook__ = excepthook
    sys.excepthook = excepthook
    atexit.register(harmlessly, _report_at_exit)


def _report_at_exit() -> None:
    """pytest and consoles set `last_value` too, but only an exception that nothing caught has reached the top."""
    error = getattr(sys, "last_value", None)
    if error and error.__traceback__.tb_frame.f_globals["__name__"] in ("__main__", "runpy"):
        _report(error)


def _report(error: Any) -> None:
    global _reported
    if error is _reported or hasattr(sys, "ps1"):
        return
    _reported = error
    import traceback

    if type(error).__module__ == "torch.multiprocessing.spawn":  # it stands for the failure of a child
        pid = getattr(error, "error_pid", None) or error.pid  # its name in torch 2.1
        hook.send("child-failed", {"child": pid, "code": getattr(error, "exit_code", None), "traceback": str(error)})
    elif type(error).__name__ != "ChildFailedError":
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        hook.send("exception", {"traceback": "".join(lines)})


def _keep_errors() -> None:
    """Let the supervisor read stderr where it bypasses the log, since an abort is explained nowhere else."""
    status = os.fstat(2)
    if stat.S_ISREG(status.st_mode):
        hook.send("stderr-file", {"path": os.readlink("/proc/self/fd/2"), "start": status.st_size})
    elif os.path.samestat(status, os.stat(os.devnull)) or os.environ.get(_STANDS_FOR_NULL) == str(status.st_ino):
        reading, writing = os.pipe()  # `reading` stays open, or printing would fail once the supervisor has died
        if hook.send("stderr-pipe", {}, [reading]):
            os.dup2(writing, 2)
            os.environ[_STANDS_FOR_NULL] = str(os.fstat(2).st_ino)
        os.close(writing)


def _dump_stack_on_crash() -> None:
    if faulthandler.is_enabled() and not _is_installed:
        return
    descriptor = os.open(hook.private_path("crash"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    file = os.fstat(descriptor)

    def use_stderr() -> None:
        """The crash of a forked child, such as a data loader, is not the rank's."""
        if os.path.samestat(os.fstat(descriptor), file):
            os.dup2(2, descriptor, inheritable=False)

    os.register_at_fork(after_in_child=lambda: harmlessly(use_stderr))
    faulthandler.enable(descriptor, all_threads=True)  # NCCL aborts in a thread that has no Python


def _watch_workers(api: Any) -> None:
    """In torchrun, report the workers that have failed just before it ends the others, and those that fail after."""
    close = api.SubprocessContext.close

    def report_and_close(context: Any, *args: Any, **options: Any) -> None:
        harmlessly(_report_first_failures, context)
        close(context, *args, **options)
        harmlessly(lambda: hook.send("workers-ended", {"codes": _failures(context)}))

    api.SubprocessContext.close = report_and_close


def _report_first_failures(context: Any) -> None:
    """Wait until the supervisor has looked at the other workers, since one that hangs is about to be ended."""
    import select

    codes = _failures(context)
    if not codes or hasattr(context, "_spin_has_reported"):
        return
    context._spin_has_reported = True
    env = context.envs[0]
    restarts = int(env.get("TORCHELASTIC_RESTART_COUNT", 0)) < int(env.get("TORCHELASTIC_MAX_RESTARTS", 0))
    reading, writing = os.pipe()
    hook.send("workers-failed", {"codes": codes, "restarts": restarts}, [writing])
    os.close(writing)
    try:
        select.select([reading], [], [], _LONGEST_HOLD)
    finally:
        os.close(reading)


def _failures(context: Any) -> dict[int, int]:
    codes = {local: handler.proc.returncode for local, handler in context.subprocess_handlers.items()}
    return {int(context.envs[local]["RANK"]): code for local, code in codes.items() if code}
