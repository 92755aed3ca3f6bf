"""The keys of a set, and how each is read. A new key is a row in `KEYS` and a field of `SetConfig`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from spin.config import commands, scalars, schedulers
from spin.config.hosts import parse_jump
from spin.config.model import SetConfig
from spin.config.nodes import name_nodes, ports_like_counts, read_hostfile, read_nodes
from spin.config.spelling import suggest
from spin.config.value import Value

TRANSPORTS = ("openssh", "asyncssh", "local", "kubernetes", "slurm", "command")

T = TypeVar("T")
Settings = dict[str, Any]  # what the readers return, by key


class Key(NamedTuple):
    read: Callable[[Value], object]
    top_level: bool = False  # may also stand at the top of spin.yaml, as a default for every set


def _transport(value: Value) -> str:
    if (name := value.text()) not in TRANSPORTS:
        raise value.error(f"unknown transport {name!r}", suggest(name, TRANSPORTS))
    return name


def _program(value: Value) -> str:
    program = value.text()
    if not program.strip() or program.startswith("-") or not program.isprintable():
        raise value.error(f"{program!r} does not name a program", "Give a name or a path, like /usr/bin/python3.")
    return program


def _shell_text(value: Value) -> str | None:
    """Left empty in a set, it switches the top-level one off."""
    return None if value.content is None else value.text() or None


def _switch(value: Value) -> bool:
    return value.parse(scalars.parse_switch)


def _at_least(minimum: str, parser: Callable[[str], float]) -> Callable[[Value], float]:
    def read(value: Value) -> float:
        if (amount := value.parse(parser)) < parser(minimum):
            raise value.error(f"{value.text()!r} is too small", f"The minimum is {minimum}.")
        return amount

    return read


KEYS = {
    "nodes": Key(read_nodes),
    "hostfile": Key(read_hostfile),
    "spares": Key(read_nodes),
    "transport": Key(_transport),
    "identity": Key(lambda value: str(value.path())),
    "jump": Key(lambda value: value.parse(parse_jump)),
    "python": Key(_program),
    "workdir": Key(lambda value: value.parse(scalars.parse_workdir)),
    "peer_ports": Key(lambda value: value.parse(scalars.parse_port_range)),
    "selector": Key(schedulers.read_selector),
    "namespace": Key(schedulers.read_namespace),
    "context": Key(schedulers.read_context),
    "container": Key(schedulers.read_container),
    "job": Key(schedulers.read_job),
    "resource_id": Key(schedulers.read_resource_id),
    "command": Key(schedulers.read_command),
    "activate": Key(_shell_text, top_level=True),
    "setup": Key(commands.read_setup, top_level=True),
    "env": Key(commands.read_env, top_level=True),
    "secrets": Key(commands.read_secret_names, top_level=True),
    "tasks": Key(commands.read_tasks, top_level=True),
    "shared": Key(commands.read_paths, top_level=True),
    "on_end": Key(_shell_text, top_level=True),
    "lost_after": Key(_at_least("1s", scalars.parse_duration), top_level=True),
    "rejoin_within": Key(lambda value: value.parse(scalars.parse_duration), top_level=True),
    "start_at_boot": Key(_switch, top_level=True),
    "checkpoints": Key(commands.read_paths, top_level=True),
    "warm": Key(commands.read_warm, top_level=True),
    "worker_hook": Key(_switch, top_level=True),
    "metrics": Key(commands.read_metrics, top_level=True),
    "log_limit": Key(_at_least("64KB", scalars.parse_size), top_level=True),
}
RENAMED_KEYS = {"made": "resource_id"}  # the old names keep working


def with_current_names(fields: Mapping[str, T]) -> dict[str, T]:
    return {RENAMED_KEYS.get(key, key): value for key, value in fields.items()}


def read_settings(fields: Mapping[str, Value]) -> Settings:
    settings: Settings = {key: KEYS[key].read(value) for key, value in fields.items()}
    if "shared" in fields:
        folders = [item for item in fields["shared"].items() if item.text().endswith("/")]
        settings["shared_folders"] = commands.read_paths(Value(folders))
    if "lost_after" in fields:  # one that is given holds whether or not a spare is ready
        settings["silence_limit"] = settings["lost_after"]
    return settings


def build_set(name: str, definition: Value, defaults: Settings, source: Path | None) -> SetConfig:
    """The set's own keys, laid over the defaults. Mappings are merged key by key."""
    fields = definition.mapping(known=[*KEYS, *RENAMED_KEYS])
    for old, new in RENAMED_KEYS.items():
        if old in fields and new in fields:
            raise fields[old].key_error(f"`{old}` is the old name of `{new}`", "Keep one of the two.")
    fields = with_current_names(fields)
    if "nodes" in fields and "hostfile" in fields:
        raise fields["hostfile"].key_error(f"set {name!r} has both `nodes` and `hostfile`", "Keep one of the two.")
    settings = dict(defaults)
    for key, own in read_settings(fields).items():
        settings[key] = settings.get(key, {}) | own if isinstance(own, dict) else own

    schedulers.check_keys(settings.get("transport"), fields, definition)

    members = settings.pop("nodes", [])
    settings["warnings"] = ports_like_counts(settings.get("hostfile", []))
    members = settings.pop("hostfile", members)
    if not members and settings.get("transport") not in schedulers.DISCOVERING:
        raise definition.key_error(f"set {name!r} has no nodes", "List them under `nodes`, or name a `hostfile`.")
    nodes = name_nodes(members + settings.pop("spares", []))
    return SetConfig(name, nodes[: len(members)], nodes[len(members) :], source=source, **settings)
