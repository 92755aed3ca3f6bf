"""Registering a rank with its supervisor, and starting the hook's parts in it.

A part is a module of this folder with a function `start()`, which is called once in each rank, or launcher. A
forked child inherits what the parts have installed but is no rank, so they check `rank()` when they are called.
"""

from __future__ import annotations

import os
import sys

from . import identity, link
from .imports import harmlessly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Sequence

PARTS = ("failures", "output", "import_time", "collectives")
LAUNCHER_PARTS = ("failures", "torchrun_tee")
C10D = "torch.distributed.distributed_c10d"

_me: identity.Identity | None = None
_above: identity.Claim | None = None
_link: link.Link | None = None
_folder = os.environ.get(link.FOLDER, "")
_started: set[str] = set()
_group_callbacks: list[Callable[[], object]] = []


def rank() -> int | None:
    """This process's global rank, or None if it is no rank."""
    return _me.rank if _me and not _me.is_launcher else None


def is_alone() -> bool:
    """Whether this is a script that no launcher started, and that has no process group so far."""
    return _me is not None and _me.source == "alone"


def send(kind: str, fields: dict[str, Any], descriptors: Sequence[int] = ()) -> bool:
    """Send plain data to the supervisor. Return False if this process has not registered, or on failure."""
    return _link is not None and _link.send(kind, fields, descriptors)


def when_grouped(callback: Callable[[], object]) -> None:
    """Call back each time that this rank has made its default process group."""
    _group_callbacks.append(callback)


def private_path(name: str) -> str:
    """A place for a socket or a file of this process. Only the user can reach it, and it goes with the attempt."""
    return f"{_folder}/{os.getpid()}.{name}"


def load(name: str) -> Any:
    """Import a module of this folder. Its bytecode is cached even if the user wants none for their own code."""
    module = f"{__package__}.{name}"
    if module not in sys.modules:
        setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
        try:
            __import__(module)
        finally:
            sys.dont_write_bytecode = setting
    return sys.modules[module]


def check_launchers() -> None:
    env = os.environ
    if "SPIN_LAUNCH_CHECKS" in env:
        when_imported("torch.distributed.launcher.api", lambda module: load("launch_checks").watch_launcher(module))
        when_imported(C10D, lambda module: load("launch_checks").watch_groups(module))
        if env["SPIN_NODE_RANK"] == "1" and ("CROSS_SIZE" in env or "ACCELERATE_DYNAMO_MODE" in env):
            load("launch_checks").check_worker(env)


def start() -> None:
    """Register this process if it is a rank, now or when it makes a process group."""
    global _above
    _above = identity.Claim.inherited(os.environ, os.getpid())
    os.register_at_fork(after_in_child=lambda: harmlessly(_forget))
    when_imported(C10D, _watch_groups)
    when_imported("pdb", lambda module: load("breakpoints").watch(module))  # in a rank's helpers too
    when_imported("torch.distributed", lambda module: load("breakpoints").watch_torch(module))
    _register(identity.at_start(os.environ, identity.own_arguments(), _above), has_group=False)


def _register(me: identity.Identity | None, has_group: bool) -> None:
    global _me, _link
    if me is None:
        return
    _link = _link or link.Link(_folder)
    _me = me
    if not me.is_launcher:
        _claim(has_group)
    send("register", {**vars(me), "pid": os.getpid(), "has_group": has_group, "above": _above and _above.pid})
    for part in LAUNCHER_PARTS if me.is_launcher else PARTS:
        if part not in _started:
            _started.add(part)
            harmlessly(lambda name: load(name).start(), part)


def _claim(has_group: bool) -> None:
    os.environ[identity.CLAIM] = str(identity.Claim(os.getpid(), has_group, identity.rank_variables(os.environ)))


def _forget() -> None:
    """A forked child is no rank, and must not keep its parent's connection open."""
    global _me, _link, _above
    inherited, _me, _link = _link, None, None
    _started.clear()
    _group_callbacks.clear()
    if inherited:
        inherited.close()
    _above = identity.Claim.inherited(os.environ, os.getpid())


def _watch_groups(c10d: Any) -> None:
    """Wrap two steps of init_process_group. Both return at once, so the wrappers stay out of stack traces."""
    import functools

    rendezvous = c10d.rendezvous

    @functools.wraps(rendezvous)
    def before_waiting(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        harmlessly(_joining, rank, world_size)
        return rendezvous(url, rank, world_size, **options)

    c10d.rendezvous = before_waiting
    update = c10d._update_default_pg

    @functools.wraps(update)
    def once_made(group: Any) -> None:
        update(group)
        harmlessly(_joined, group)

    c10d._update_default_pg = once_made


def _joining(rank: int, size: int) -> None:
    env = os.environ
    rank, size = int(env["RANK"] if rank < 0 else rank), int(env["WORLD_SIZE"] if size < 0 else size)
    _register(identity.in_group(env, _me, _above, rank, size), has_group=True)


def _joined(group: Any) -> None:
    if group is not None:
        _joining(group.rank(), group.size())
        for callback in _group_callbacks:
            harmlessly(callback)
    elif _me:
        _claim(has_group=False)
