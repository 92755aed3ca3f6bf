"""One import that a parent does ahead of time, and all that it depended on and did."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import random
import sys
import tempfile
from types import FrameType
from typing import Any, Iterator, Mapping, Sequence

from . import after_fork, packages, variables
from .guards import Guard, Refuse

_MAPPING_MODULES = ("os", "collections.abc", "_collections_abc")  # whose frames lie between a reader and os.environ


class Step:
    def __init__(
        self, name: str, env: dict[str, str], secrets: list[str], changed: Sequence[str] = (), late: Sequence[str] = ()
    ) -> None:
        """`env` is what the program had when it made this import, and `changed` what it had set by then.

        `late` are those of them that may differ in another worker, at a point where that could not start again.
        """
        self.name = name
        self.modules: set[str] = set()
        self._missing: set[str] = set()  # top-level modules that it looked for in vain
        self.added_paths: list[str] = []
        self._env, self._secrets, self._changed, self._late = env, secrets, set(changed), set(late)
        self._read: set[str] = set()
        self._prefixes: tuple[str, ...] = ()  # of the packages that go through all variables, to find their own
        self._is_native = False
        self._wrote: dict[str, str | None] = {}
        self._printed: dict[int, bytes] = {}  # by descriptor
        self._draws = 0

    def load(self, earlier: Sequence[Step], refuse: Refuse) -> None:
        os.environ.clear()
        os.environ.update(self._env)
        modules, paths = set(sys.modules), set(sys.path)
        with Guard(refuse) as guard, self._capturing(1), self._capturing(2), self._tracing(refuse):
            try:
                if self.name in sys.modules or importlib.util.find_spec(self.name):
                    importlib.import_module(self.name)
            except BaseException as error:
                refuse(f"its import raised {error!r}")
        self._missing, self._draws = guard.missing, guard.draws
        self.modules = sys.modules.keys() - modules
        self.added_paths = [path for path in sys.path if path not in paths]
        names = {*self._env, *os.environ}
        self._wrote = {name: os.environ.get(name) for name in names if os.environ.get(name) != self._env.get(name)}
        self._is_native = any(path.endswith(".so") and packages.is_installed(path) for path in self.files())
        for name in sorted(filter(self._depends_on, {*self._late, *self._secrets})):
            if name in self._secrets:
                refuse(f"it reads {name} when it is imported")
            if not any(step._settles(name, self._env.get(name)) for step in earlier):
                refuse(f"it reads {name}, which the program sets as it runs")

    def replay(self) -> None:
        """In a worker: do what the import did besides loading modules."""
        for name, value in self._wrote.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        sys.path.extend(self.added_paths)
        for descriptor, text in self._printed.items():
            if text:
                os.write(descriptor, text)
        for _ in range(self._draws):
            random.getrandbits(32)
        after_fork.reread_rank(self.modules)

    def has_sought(self, name: str) -> bool:
        return name in self.modules or name in self._missing

    def files(self) -> list[str]:
        specs = (getattr(sys.modules.get(name), "__dict__", {}).get("__spec__") for name in self.modules)
        return list(filter(None, map(packages.location, specs)))

    def differing(self, env: Mapping[str, str], at_start: bool) -> str | None:
        """A variable that would make this import go otherwise. At a program's start, it has yet to set its own."""
        names = {name for name in {*env, *self._env} if env.get(name) != self._env.get(name)}
        return min(filter(self._depends_on, names - self._changed if at_start else names), default=None)

    def _depends_on(self, name: str) -> bool:
        is_native = self._is_native and variables.is_untraced(name) and name not in self._secrets
        return is_native or name in self._read or name.startswith(self._prefixes)

    def _settles(self, name: str, value: str | None) -> bool:
        """Whether every worker that has passed this import had that value then."""
        if name in self._wrote:
            return self._wrote[name] == value
        return self._depends_on(name) and self._env.get(name) == value

    @contextlib.contextmanager
    def _capturing(self, descriptor: int) -> Iterator[None]:
        before = tempfile.tempdir
        with tempfile.TemporaryFile() as file, open(os.dup(descriptor), "wb") as original:
            tempfile.tempdir = before  # which is a worker's to work out, from its own TMPDIR
            os.dup2(file.fileno(), descriptor)
            yield
            (sys.stdout if descriptor == 1 else sys.stderr).flush()
            os.dup2(original.fileno(), descriptor)
            file.seek(0)
            self._printed[descriptor] = file.read()

    @contextlib.contextmanager
    def _tracing(self, refuse: Refuse) -> Iterator[None]:
        kind: Any = type(os.environ)
        look_up, iterate = kind.__getitem__, kind.__iter__
        copying = set()  # the instructions that go through all variables, as dict(os.environ) does

        def traced_iterate(environ: object) -> Any:
            reader = _reader()
            copying.add((reader.f_code, reader.f_lasti))
            self._prefixes += (f"{reader.f_globals.get('__name__', '').partition('.')[0].upper()}_",)
            return iterate(environ)

        def traced_look_up(environ: object, key: str | bytes) -> Any:
            reader, name = _reader(), os.fsdecode(key)
            is_reread = name in ("RANK", "LOCAL_RANK") and reader.f_globals.get("__name__") in after_fork.RANK_READERS
            if not is_reread and (reader.f_code, reader.f_lasti) not in copying:
                self._read.add(name)
                if variables.is_private(name, self._secrets):
                    refuse(f"it reads {name} when it is imported")
            return look_up(environ, key)

        kind.__getitem__, kind.__iter__ = traced_look_up, traced_iterate
        yield
        kind.__getitem__, kind.__iter__ = look_up, iterate


def _reader() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _MAPPING_MODULES:
        frame = frame.f_back
    return frame
