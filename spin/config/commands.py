"""The keys that say what runs: `env`, `secrets`, `setup`, `tasks`, their paths, and `metrics`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spin.config import scalars
from spin.config.model import Setup, Task, Warm
from spin.config.value import Value


def read_env(value: Value) -> dict[str, str]:
    env = {}
    for name, setting in value.mapping().items():
        Value(name, setting.file, setting.key_line).parse(scalars.check_env_name)
        if setting.content is None:  # most often the tail of `{A: x,y}`
            raise setting.key_error(f"{name} has no value", 'Quote a value that holds a comma; write "" for none.')
        env[name] = setting.text()
    return env


def read_secret_names(value: Value) -> tuple[str, ...]:
    if isinstance(value.content, dict):
        raise value.error("secrets are listed by name alone", "Their values belong in your environment, or in .env.")
    for item in value.items():
        item.parse(scalars.check_env_name)
    return tuple(dict.fromkeys(item.text() for item in value.items()))


def read_setup(value: Value) -> Setup | None:
    """Left empty in a set, it switches the top-level one off."""
    if not value.content:
        return None
    fields = _with_run(value, ["run", "when"])
    when = fields["when"].items() if "when" in fields else []
    return Setup(fields["run"].text(), tuple(item.parse(scalars.parse_project_path) for item in when))


def read_tasks(value: Value) -> dict[str, Task]:
    tasks = {}
    for name, definition in value.mapping().items():
        Value(name, definition.file, definition.key_line).parse(lambda text: scalars.check_name(text, "task"))
        fields = _with_run(definition, list(_TASK_KEYS))
        if "gpus" in fields and "max_gpus" in fields:
            raise fields["max_gpus"].key_error(f"task {name!r} has both `gpus` and `max_gpus`", "Keep one of the two.")
        tasks[name] = Task(**{key: _TASK_KEYS[key](field) for key, field in fields.items()})
    return tasks


def read_paths(value: Value) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item.parse(scalars.parse_project_path) for item in value.items()))


def read_warm(value: Value) -> Warm:
    if not isinstance(value.content, list):
        return value.parse(scalars.parse_switch)
    return tuple(item.parse(scalars.check_module_name) for item in value.items()) or True


def read_metrics(value: Value) -> tuple[str, ...]:
    """A mapping of names to patterns, or a list of patterns with named groups. Each becomes `NAME=REGEX`."""
    from spin_agent.shared.metrics import compile_pattern, normalise

    named = value.mapping().items() if isinstance(value.content, dict) else [(None, item) for item in value.items()]
    patterns, example = [], r"""Write one like `bleu: 'BLEU4 = ([\d.]+)'`, in single quotes."""
    for name, item in named:
        if name is not None and not normalise(name):
            raise item.key_error(f"{name!r} cannot name a metric", "Use letters, digits and _.")
        patterns.append(f"{normalise(name or '')}={item.text()}")
        try:
            compile_pattern(patterns[-1])
        except ValueError as error:
            raise item.error(f"this pattern cannot be used: {error}", example) from None
    return tuple(patterns)


def _with_run(value: Value, known: list[str]) -> dict[str, Value]:
    """Plain text is short for `{run: text}`."""
    fields = {"run": value} if isinstance(value.content, str) else value.mapping(known)
    if "run" not in fields or not fields["run"].text().strip():
        raise value.key_error("there is nothing to run", "Add `run:` with a command.")
    return fields


def _count(value: Value) -> int:
    text = value.text()
    if not (text.isascii() and text.isdigit() and len(text) < 7):
        raise value.error(f"{text!r} is not a count", "Give a whole number, 0 or more.")
    return int(text)


def _limit(value: Value) -> float:
    if (seconds := value.parse(scalars.parse_duration)) <= 0:
        raise value.error("a timeout must be longer than 0", "Leave it out for no limit.")
    return seconds


_TASK_KEYS: dict[str, Callable[[Value], Any]] = {
    "run": Value.text,
    "nodes": lambda value: ",".join(item.text() for item in value.items()) or None,
    "needs": lambda value: tuple(item.text() for item in value.items()),
    "gpus": _count,
    "max_gpus": _count,
    "timeout": _limit,
    "restarts": _count,
    "checkpoints": read_paths,
    "warm": read_warm,
    "env": read_env,
    "secrets": read_secret_names,
    "optional_secrets": read_secret_names,
}
