"""The command group, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import click

from spin.cli import terminal
from spin.config import fold_names
from spin.core.version import VERSION
from spin.errors import SpinError, flatten
from spin_agent.shared.errors import AgentError

# Which module holds each command, in the order of --help. A module is imported only when it is needed.
COMMANDS = {
    "start": ["demo", "init"],
    "sets": ["create", "list", "delete"],
    "files": ["push", "pull", "copy", "ls"],
    "run": ["run", "task"],
    "logs": ["logs"],
    "jobs": ["jobs", "wait", "stop", "stacks"],
    "nodes": ["status", "exec", "shell", "clean", "disconnect"],
    "doctor": ["doctor"],
    "monitor": ["top", "plot", "forward"],
    "completion": ["completion"],
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in COMMANDS.items():
            if cmd_name in names:
                members = vars(importlib.import_module(f"spin.cli.{module}")).values()
                return next(one for one in members if isinstance(one, click.Command) and one.name == cmd_name)
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, message="spinctl %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show a traceback with an error.")
def spinctl() -> None:
    """Turn any machines you can SSH into into one PyTorch training cluster.

    \b
      spinctl create myset gpu0 gpu1
      spinctl push myset
      spinctl run myset --all -- torchrun train.py
      spinctl logs myset --follow
    """


def run(argv: Sequence[str]) -> int:
    if instruction := os.environ.get("_SPINCTL_COMPLETE"):
        from spin.cli.completion import answer

        return answer(spinctl, instruction)
    try:
        with terminal.at_exit, spinctl.make_context("spinctl", list(argv)) as context:
            code = spinctl.invoke(context)
        sys.stdout.flush()
        return code or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (KeyboardInterrupt, click.Abort):
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        own_arguments = argv[: argv.index("--")] if "--" in argv else argv
        if "--debug" in own_arguments:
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
