"""The one place where errors become messages and exit codes."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable

from spin.cli import terminal
from spin.config import fold_names
from spin.errors import SpinError, flatten
from spin_agent.shared.errors import AgentError


def exit_code_of(command: Callable[[], int], debug: bool = False) -> int:
    """Run a command. With `debug`, an error comes with its traceback."""
    try:
        with terminal.at_exit:
            code = command()
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        return _report(error)
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()


def _report(error: Exception) -> int:
    if isinstance(error, OSError | AgentError):
        described = AgentError.of(error)
        error = SpinError(described.cause, described.next_step if isinstance(error, AgentError) else "")
    elif not isinstance(error, SpinError):
        error = SpinError(f"internal error: {error!r}", "This is a bug in Spin; --debug shows where.")
    for one in flatten(error):
        terminal.error(f"{fold_names(one.nodes)}: {one.explanation}" if one.nodes else one.explanation)
    return error.exit_code
