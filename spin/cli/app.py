"""The command group."""

from __future__ import annotations

import importlib
import os
import signal
from collections.abc import Sequence

import click

from spin.cli.errors import exit_code_of
from spin.core.version import VERSION

# Which module holds each command, in the order of --help. A module is imported only when it is needed.
COMMANDS = {
    "start": ["demo", "init"],
    "sets": ["create", "list", "delete"],
    "files": ["push", "pull", "copy", "ls"],
    "run": ["run", "task"],
    "sweep": ["sweep"],
    "logs": ["logs"],
    "jobs": ["jobs", "wait", "stop", "stacks"],
    "ranks": ["ranks"],
    "debug": ["attach"],
    "nodes": ["status", "exec", "shell", "clean", "disconnect"],
    "doctor": ["doctor"],
    "results": ["results"],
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
    own_arguments = argv[: argv.index("--")] if "--" in argv else argv
    return exit_code_of(lambda: _invoke(argv), debug="--debug" in own_arguments)


def _invoke(argv: Sequence[str]) -> int:
    try:
        with spinctl.make_context("spinctl", list(argv)) as context:
            return spinctl.invoke(context) or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 128 + signal.SIGINT
