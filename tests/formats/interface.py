"""What scripts and programs can name, one line each. A release adds its lines to interface.txt, and removes none:

python -m tests.formats.interface > tests/formats/interface.txt

The JSON that commands print is the fields of these classes.
"""

import dataclasses
import inspect
import typing

import click

import spin
from spin.cli.app import spinctl
from spin.config.keys import KEYS, RENAMED_KEYS, TRANSPORTS
from spin.jobs.options import RunSettings


def lines():
    return sorted({*_commands(), *_configuration(), *_python()})


def _commands():
    top = click.Context(spinctl)
    for name in spinctl.list_commands(top):
        yield f"spinctl {name}"
        for option in spinctl.get_command(top, name).params:
            if isinstance(option, click.Option):
                value = "" if option.is_flag else " VALUE"
                yield from (f"spinctl {name} {flag}{value}" for flag in option.opts + option.secondary_opts)


def _configuration():
    yield from (f"set key {name}" for name in [*KEYS, *RENAMED_KEYS])
    yield from (f"top-level key {name}" for name, key in KEYS.items() if key.top_level)
    yield from (f"transport {name}" for name in TRANSPORTS)


def _python():
    yield from (f"run setting {name}" for name in RunSettings.__annotations__)
    for name in spin.__all__:
        public = getattr(spin, name)
        yield from _class(name, public) if inspect.isclass(public) else _function(name, public)


def _class(title, kind):
    yield f"class {title}"
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            is_method = inspect.isfunction(getattr(member, "__func__", member))
            label = f"{title}.{name}"
            yield from _function(label, getattr(kind, name)) if is_method else [label]
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind) or issubclass(kind, tuple):
        for name, hint in typing.get_type_hints(kind).items():
            yield f"{title}.{name}"
            for inner in _own_classes(hint):
                yield from _class(inner.__name__, inner)


def _own_classes(hint):
    if inspect.isclass(hint) and hint.__module__.startswith("spin"):
        yield hint
    for argument in typing.get_args(hint):
        yield from _own_classes(argument)


def _function(name, function):
    yield f"{name}()"
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters):
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.VAR_POSITIONAL):
            yield f"{name}(argument {position}: {'*' * (one.kind == one.VAR_POSITIONAL)}{one.name})"
        if one.default is not one.empty or one.kind == one.KEYWORD_ONLY:
            yield f"{name}({one.name}={'' if one.default is one.empty else repr(one.default)})"


if __name__ == "__main__":
    print("\n".join(lines()))
