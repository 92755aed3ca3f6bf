"""Telling installed packages, which a parent may load, from the project's code and editable installs."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Collection

_STANDARD = os.path.dirname(os.__file__)


def is_installed(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


def is_standard(path: str) -> bool:
    return f"{path}/".startswith(f"{_STANDARD}/") and not is_installed(path)


def location(spec: object) -> str | None:
    """The file of a module's spec, or the folder of a namespace package. None if it is built in."""
    if getattr(spec, "has_location", False):
        return str(getattr(spec, "origin", ""))
    return next(iter(getattr(spec, "submodule_search_locations", None) or ()), None)


def is_among(module: str, names: Collection[str]) -> bool:
    """Whether a module is one of these, or lies inside one."""
    return f"{module}.".startswith(tuple(f"{name}." for name in names))


def shadowing(is_sought: Callable[[str], bool], folders: Collection[str]) -> str | None:
    """A file in one of these folders of sys.path that an import of a sought name would find now."""
    from _frozen_importlib_external import PathFinder

    for folder in filter(os.path.isdir, map(os.path.abspath, folders)):
        for name in filter(is_sought, {entry.partition(".")[0] for entry in os.listdir(folder)}):
            spec = PathFinder.find_spec(name)
            if spec and spec.origin and os.path.abspath(spec.origin).startswith(f"{folder}/"):
                return spec.origin
    return None
