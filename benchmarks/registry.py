"""Which benchmarks there are. Each is named `group/name`, where the group is its module in `groups/`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from . import groups


class Settings(NamedTuple):
    repeats: int
    shrink: int  # large workloads divide their size by this


class Benchmark(NamedTuple):
    name: str
    summary: str
    repeats: int
    run: Callable


_registered = []


def benchmark(name, *, repeats, **arguments):
    """Register a function of (settings, **arguments) that yields rows. Stack several for variants of one."""

    def register(function):
        group = function.__module__.rpartition(".")[2].replace("_", "-")
        summary = function.__doc__.splitlines()[0]
        _registered.append(Benchmark(f"{group}/{name}", summary, repeats, functools.partial(function, **arguments)))
        return function

    return register


def select(prefixes):
    """The benchmarks whose names begin with one of these; with none, all."""
    for module in pkgutil.iter_modules(groups.__path__):
        importlib.import_module(f"{groups.__name__}.{module.name}")
    for prefix in prefixes:
        if not any(each.name.startswith(prefix) for each in _registered):
            raise LookupError(f"no benchmark's name begins with {prefix!r}; --list names them")
    chosen = [each for each in _registered if each.name.startswith(tuple(prefixes) or "")]
    return sorted(chosen, key=lambda each: each.name)
