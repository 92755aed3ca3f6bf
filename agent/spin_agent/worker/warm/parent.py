"""A parent: it imports what the pool tells it to, and forks for each stand-in that calls. It ends with the pool."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gc
import os
import select
import signal
import socket
import stat
import sys
from typing import TYPE_CHECKING, Callable, NoReturn

from . import packages, reaper, wire, worker
from .guards import FIRST_OWN_DESCRIPTOR
from .steps import Step

if TYPE_CHECKING:
    from .messages import Interpreter, Refusal, Work


class Parent:
    def __init__(self) -> None:
        self._pool = _take(int(sys.argv[1]))
        self._listener = _take(int(sys.argv[2]))
        interpreter: Interpreter = wire.receive(self._pool)
        sys.path[:] = self._path = interpreter["path"]
        del sys.argv[1:]
        os.sched_setaffinity(0, interpreter["processors"])
        for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python itself ignores those two
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        atexit.register(worker.end_launcher)  # before any import, so that it runs after their handlers
        self._steps: list[Step] = []
        self._files = {sys.executable: _identity(sys.executable)}
        self._listings = {folder: _listing(folder) for folder in self._path if packages.is_installed(folder)}

    def serve(self) -> tuple[Work, list[Step]]:
        """Returns only in a worker."""
        while True:
            ready, _, _ = select.select([self._pool, self._listener], [], [], 1)
            _collect_reapers()
            if self._pool in ready:
                self._load()
            elif ready and (work := self._answer(self._listener.accept()[0])):
                return work, self._steps

    def _load(self) -> None:
        try:
            step = Step(**wire.receive(self._pool))
        except ConnectionError:
            sys.exit()
        step.load(self._steps, self._refuse)
        self._steps.append(step)
        self._files.update(
            (path, _identity(path)) for path in [*step.files(), *_libraries()] if path not in self._files
        )
        worker.prepare(step)
        gc.freeze()  # otherwise a fork's garbage collection would touch, and so copy, every page
        wire.send(self._pool, None)

    def _refuse(self, reason: str) -> NoReturn:
        wire.send(self._pool, reason)
        os._exit(1)

    def _answer(self, stand_in: socket.socket) -> Work | None:
        if os.fork():
            stand_in.close()
            return None
        try:
            self._pool.close()
            self._listener.close()
            work: Work = wire.receive(stand_in)
            worker.take_path(work)
            refusal = self._refusal(work)
            wire.send(stand_in, refusal)
            if not refusal:
                reaper.fork_worker(stand_in, work)
                return work
        except BaseException as error:
            if not isinstance(error, ConnectionError):
                sys.excepthook(*sys.exc_info())
        os._exit(0)

    def _refusal(self, work: Work) -> Refusal | None:
        def sought(name: str) -> bool:
            is_loaded = name in sys.modules or any(step.has_sought(name) for step in self._steps)
            return is_loaded and name not in work["modules"]

        if change := self._change(work["env"], sought):
            return {"reason": change, "is_outdated": True}
        if file := packages.shadowing(sought, [folder for folder in sys.path if folder not in self._path]):
            return {"reason": f"{file} has the name of an installed module", "is_outdated": False}
        obstacle = reaper.obstacle(work)
        return {"reason": obstacle, "is_outdated": False} if obstacle else None

    def _change(self, env: dict[str, str], sought: Callable[[str], bool]) -> str | None:
        for step in self._steps:
            if name := step.differing(env, at_start=True):
                return f"{name} has changed, and {step.name} reads it when it is imported"
        if any(_listing(folder) != names for folder, names in self._listings.items()):
            return "a package was installed or removed"
        others = [folder for folder in self._path if not (folder in self._listings or packages.is_standard(folder))]
        if file := packages.shadowing(sought, others):
            return f"{file} is new"
        return next((f"{path} has changed" for path, then in self._files.items() if _identity(path) != then), None)


def _take(descriptor: int) -> socket.socket:
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_OWN_DESCRIPTOR)
    os.close(descriptor)
    return socket.socket(fileno=moved)


def _collect_reapers() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _identity(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns) if not stat.S_ISDIR(found.st_mode) else None


def _listing(folder: str) -> set[str]:
    return set(os.listdir(folder)) - {"__pycache__"} if os.path.isdir(folder) else set()


def _libraries() -> set[str]:
    with open("/proc/self/maps", "rb") as maps:
        return {os.fsdecode(line[line.index(b"/") : -1]) for line in maps if b".so" in line and b"/" in line}
