"""`completion`, and the answers to the script that it prints."""

from __future__ import annotations

import contextlib

import click
from click.shell_completion import get_completion_class, shell_complete

from spin.cli.options import command

_VARIABLE = "_SPINCTL_COMPLETE"


@command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes sets, jobs and tasks on Tab.

    \b
      spinctl completion bash >> ~/.bashrc
      spinctl completion zsh >> ~/.zshrc
      spinctl completion fish > ~/.config/fish/completions/spinctl.fish
    """
    kind = get_completion_class(shell)
    assert kind is not None
    print(kind(context.find_root().command, {}, "spinctl", _VARIABLE).source())


def answer(group: click.Command, instruction: str) -> int:
    """An error would land in the middle of the user's line, and the command itself will report it."""
    with contextlib.suppress(Exception):
        shell_complete(group, {}, "spinctl", _VARIABLE, instruction)
    return 0
