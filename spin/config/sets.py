"""Finding a set by name: the project's first, then the user's. `local` always exists."""

from __future__ import annotations

import os
from collections.abc import Sequence

from spin.config import set_file
from spin.config.keys import build_set
from spin.config.model import Project, SetConfig
from spin.config.nodes import read_nodes
from spin.config.project_file import FILENAME, ProjectFile
from spin.config.scalars import check_name
from spin.config.spelling import nearest
from spin.config.value import Value
from spin.errors import UsageError

LOCAL = "local"


def load_set(name: str, project: Project | None) -> SetConfig:
    spin_yaml = ProjectFile(project.root if project else None)
    if name not in _names(spin_yaml):
        raise _unknown_set(name, spin_yaml, project)
    return _load(name, spin_yaml)


def list_sets(project: Project | None) -> list[SetConfig]:
    spin_yaml = ProjectFile(project.root if project else None)
    return [_load(name, spin_yaml) for name in _names(spin_yaml)]


def set_names(project: Project | None) -> list[str]:
    return _names(ProjectFile(project.root if project else None))


def create_set(
    name: str,
    hosts: Sequence[str],
    *,
    identity: str | os.PathLike[str] | None = None,
    jump: str | None = None,
    workdir: str | None = None,
    transport: str | None = None,
) -> SetConfig:
    """Save one of the user's sets. Creating the same set again changes nothing."""
    if check_name(name, "set") == LOCAL:
        raise UsageError(f"the set {LOCAL!r} is built in", "Choose another name.")
    if identity is not None:
        identity = os.path.abspath(Value(os.fspath(identity)).path())
        if not os.path.isfile(identity):
            raise UsageError(f"there is no key file at {identity}", "Give the path of your private key.")
    given = {"transport": transport, "identity": identity, "jump": jump, "workdir": workdir}
    options = {key: text for key, text in given.items() if text is not None}
    nodes = [hosts] if isinstance(hosts, str) else list(hosts)

    path = set_file.path_for(name)
    fields = {"nodes": Value([Value(host) for host in nodes])} | {key: Value(text) for key, text in options.items()}
    config = build_set(name, Value(fields), {}, path)
    if not os.path.lexists(path):
        set_file.write(name, {"nodes": nodes, **options})
    elif build_set(name, set_file.read(name), {}, path) != config:
        raise UsageError(
            f"a different set named {name!r} exists", f"Run `spinctl delete {name}` first, or edit {path}."
        )
    return config


def delete_set(name: str, project: Project | None) -> None:
    """Forget one of the user's sets, even one that no longer parses."""
    if name in set_file.names():
        set_file.remove(name)
        return
    spin_yaml = ProjectFile(project.root if project else None)
    if name == LOCAL:
        raise UsageError(f"the set {LOCAL!r} is built in and cannot be deleted")
    if name in spin_yaml.sets:
        raise spin_yaml.sets[name].key_error(f"set {name!r} belongs to the project", "Remove it from that file.")
    raise _unknown_set(name, spin_yaml, project)


def _names(spin_yaml: ProjectFile) -> list[str]:
    return list(dict.fromkeys([*spin_yaml.sets, *set_file.names(), LOCAL]))


def _load(name: str, spin_yaml: ProjectFile) -> SetConfig:
    if name == LOCAL:
        return _load_local(spin_yaml)
    definition = spin_yaml.sets.get(name) or set_file.read(name)
    return build_set(name, definition, spin_yaml.defaults, definition.file)


def _load_local(spin_yaml: ProjectFile) -> SetConfig:
    """A project may adjust `local`, but not point it at other machines."""
    definition = spin_yaml.sets.get(LOCAL) or Value(None)
    if (transport := definition.mapping().get("transport")) and transport.text() != LOCAL:
        raise transport.error(f"the set {LOCAL!r} always runs on this machine", "Give this set another name.")
    # The top-level `activate` and `setup` are written for the nodes; these run in spinctl's own environment.
    built_in = {"nodes": read_nodes(Value("local[0-1]")), "transport": LOCAL, "activate": None, "setup": None}
    return build_set(LOCAL, definition, spin_yaml.defaults | built_in, definition.file)


def _unknown_set(name: str, spin_yaml: ProjectFile, project: Project | None) -> UsageError:
    known = _names(spin_yaml)
    if match := nearest(name, known):
        advice = f"Did you mean {match!r}?"
    elif project and (project.root / "spin.yml").exists():
        advice = f"Spin reads {FILENAME}, not spin.yml: rename it."
    else:
        advice = "Make one with `spinctl create SET HOST...`."
    return UsageError(f"there is no set named {name!r} (known: {', '.join(known)})", advice)
