"""Prints docs/commands.md, from the commands' own help."""

import click

from spin.cli.app import spinctl


def render():
    top = click.Context(spinctl, info_name="spinctl", terminal_width=110)
    parts = ["# Commands\n\nGenerated from `spinctl COMMAND --help` by `make reference`.\n"]
    for name in spinctl.list_commands(top):
        command = spinctl.get_command(top, name)
        parts.append(f"## {name}\n\n```text\n{command.get_help(click.Context(command, top, name))}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(render(), end="")
