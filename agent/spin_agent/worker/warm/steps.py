"""One import that a parent does ahead of time, and all that it depended on and did."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import threading
from typing import Any, Callable, Iterator, Mapping, NoReturn

from . import packages, variables

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)


class Step:
    def __init__(self, name: str, env: dict[str, str], changed: list[str], secrets: list[str]) -> None:
        """`env` is what the program had when it made this import, and `changed` what it had set by then."""
        self.name = name
        self.modules: list[str] = []
        self.missing: set[str] = set()  # top-level modules that it looked for in vain
        self.wrote: dict[str, str | None] = {}
        self.printed: dict[int, bytes] = {}  # by descriptor
        self.added_paths: list[str] = []
        self._env, self._changed, self._secrets = env, set(changed), secrets
        self._read: set[str] = set()
        self._is_native = False

    def load(self, refuse: Callable[[str], NoReturn]) -> None:
        """`refuse` is called if no fork may have this import. It ends the process: an import cannot be undone."""
        os.environ.clear()
        os.environ.update(self._env)
        modules, paths = set(sys.modules), set(sys.path)
        with self._capturing(1), self._capturing(2), self._tracing(refuse), _Guard(self.missing, refuse):
            try:
                if self.name in sys.modules or importlib.util.find_spec(self.name):
                    importlib.import_module(self.name)
            except BaseException as error:
                refuse(f"its import raised {error!r}")
        if harm := _harm_to_forks():
            refuse(harm)
        self.modules = [name for name in sys.modules if name not in modules]
        self.added_paths = [path for path in sys.path if path not in paths]
        names = {*self._env, *os.environ}
        self.wrote = {name: os.environ.get(name) for name in names if os.environ.get(name) != self._env.get(name)}
        self._is_native = any(path.endswith(".so") for path in self.files())

    def files(self) -> list[str]:
        specs = (
            vars(sys.modules[name]).get("__spec__") for name in self.modules if hasattr(sys.modules[name], "__dict__")
        )
        return list(filter(None, map(packages.location, specs)))

    def differing(self, env: Mapping[str, str], at_start: bool) -> str | None:
        """A variable that would make this import go otherwise. At a program's start, it has yet to set its own."""
        names = set(self._read)
        if self._is_native:
            names.update(filter(variables.is_untraced, {*env, *self._env}))
        if at_start:
            names -= self._changed
        return min((name for name in names if env.get(name) != self._env.get(name)), default=None)

    @contextlib.contextmanager
    def _capturing(self, descriptor: int) -> Iterator[None]:
        with open(os.memfd_create("output"), "rb") as file, open(os.dup(descriptor), "wb") as original:
            os.dup2(file.fileno(), descriptor)
            yield
            (sys.stdout if descriptor == 1 else sys.stderr).flush()
            os.dup2(original.fileno(), descriptor)
            file.seek(0)
            self.printed[descriptor] = file.read()

    @contextlib.contextmanager
    def _tracing(self, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
        kind: Any = type(os.environ)
        look_up = kind.__getitem__

        def traced(environ: object, name: str | bytes) -> Any:
            if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # going through all of them
                self._read.add(text := os.fsdecode(name))
                if variables.is_private(text, self._secrets):
                    refuse(f"it reads {text} when it is imported")
            return look_up(environ, name)

        kind.__getitem__ = traced
        yield
        kind.__getitem__ = look_up


class _Guard:
    """A finder that keeps the user's own code out of the parent."""

    def __init__(self, missing: set[str], refuse: Callable[[str], NoReturn]) -> None:
        self._missing, self._refuse = missing, refuse

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if path is not None:
            return
        specs = (one.find_spec(name, None) for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None:
            self._missing.add(name)
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if (
            is_import
            and (file := packages.location(spec))
            and not (packages.is_installed(file) or packages.is_standard(file))
        ):
            self._refuse(f"it imports {file}, which is not an installed package")


def _harm_to_forks() -> str | None:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            file = os.readlink(f"/proc/self/fd/{descriptor}")
            if file.startswith(_GPU_DEVICES):
                return "it opens the GPU when it is imported"
            if int(descriptor) > 2 and file.startswith(("socket:", "pipe:")) and not _is_spins(int(descriptor)):
                return "it opens a connection when it is imported"
    if len(os.listdir("/proc/self/task")) > 1 and threading.active_count() == 1:
        if (child := os.fork()) == 0:  # OpenBLAS ends its threads before a fork, and starts them again when needed
            os._exit(0)
        os.waitpid(child, 0)
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() not in _FORK_SAFE_THREADS:
                return "it starts a thread when it is imported"
    return None


def _is_spins(descriptor: int) -> bool:
    return descriptor >= FIRST_OWN_DESCRIPTOR


FIRST_OWN_DESCRIPTOR = 100  # the parent keeps its sockets from here up, out of the way of a job's descriptors
