"""Running the program in a fork, as the interpreter would have run it."""

from __future__ import annotations

import importlib.machinery
import opcode
import os
import signal
import sys
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from . import after_fork, packages, rendezvous, wire
from .learning import Observer
from .steps import Step

if TYPE_CHECKING:
    from .messages import Work

_HOOK_FOLDER = os.path.dirname(os.path.dirname(__file__))
_watch: _Watch | None = None
_launchers_code: int | None = None


class _WatchedSpec(importlib.machinery.ModuleSpec):
    """Python reads a spec's `_initializing` whenever a module that is loaded already is imported again."""

    @property
    def _initializing(self) -> bool:
        caller = sys._getframe(1)
        is_import = caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_NAME"]
        if _watch and (is_import or caller.f_code.co_name == "_find_and_load"):
            self.__class__ = importlib.machinery.ModuleSpec  # type: ignore[assignment]
            _watch.on_import(self.name)
        return False

    @_initializing.setter
    def _initializing(self, value: bool) -> None:
        pass


def prepare(step: Step) -> None:
    """In the parent: have the program's imports of this step's modules noticed."""
    for name in step.modules:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        if type(spec) is importlib.machinery.ModuleSpec and packages.is_installed(packages.location(spec) or ""):
            spec.__class__ = _WatchedSpec


class _Watch:
    """When the program comes to an import, checks that it would go as in the parent, and repeats its effects."""

    def __init__(self, work: Work, steps: list[Step], observer: Observer) -> None:
        self._work, self._ahead, self._observer = work, list(steps), observer
        self._known_paths = {*sys.path, *(path for step in steps for path in step.added_paths)}

    def on_import(self, module: str) -> None:
        count = next((at + 1 for at, step in enumerate(self._ahead) if module in step.modules), 0)
        reached, self._ahead = self._ahead[:count], self._ahead[count:]
        for step in reached:
            if name := step.differing(os.environ, at_start=False):
                self._start_again(f"the program sets {name} anew before it imports {step.name}")
            added = [folder for folder in sys.path if folder not in self._known_paths]
            if file := packages.shadowing(step.has_sought, added):
                self._start_again(f"the program has put {file} ahead of the installed module")
            step.replay()

    def _start_again(self, reason: str) -> NoReturn:
        work = self._work
        self._observer.tell("mismatch")
        if not self._observer.can_start_again():
            os.write(2, os.fsencode(f"spin: {reason}, too late for a warm start to follow. Run it again.\n"))
            os._exit(125)
        os.write(2, os.fsencode(f"spin: starting again, cold: {reason}\n"))
        os.chdir(work["process"]["cwd"])
        os.execve(sys.executable, work["command"].split(b"\0")[:-1], {**work["env"], wire.FORKED: work["forked"]})


def take_path(work: Work) -> None:
    os.chdir(work["process"]["cwd"])
    sys.path[:] = work["path"]
    sys.path_importer_cache.pop("", None)
    if not getattr(sys.flags, "safe_path", False):
        script_folder = os.path.dirname(os.path.realpath(work["process"]["target"]))
        sys.path.insert(0, {"-c": "", "-m": work["process"]["cwd"], "file": script_folder}[work["process"]["kind"]])


def run(work: Work, steps: list[Step]) -> None:
    global _watch, _launchers_code
    _become(work)
    after_fork.reset_libraries()
    _customize(work)
    rendezvous.start()
    sys.meta_path.insert(0, observer := Observer(work["offer"]))
    _watch = _Watch(work, steps, observer)
    code: object = None
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, work["blocked"])
        main, kind, target = vars(sys.modules["__main__"]), work["process"]["kind"], work["process"]["target"]
        if kind == "-m":
            import runpy

            runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # what the interpreter calls
        elif kind == "-c":
            exec(compile(target, "<string>", "exec", dont_inherit=True), main)
        else:
            path = os.path.join(work["process"]["cwd"], target) if sys.version_info >= (3, 9) else target
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            main.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main)
        code = 0
    except SystemExit as error:
        code = error.code or 0
        raise
    except BaseException as error:
        code = 1 if isinstance(error, Exception) else None
        _report_from(error.__traceback__ and error.__traceback__.tb_next)
        raise
    finally:
        if work["process"]["is_launcher"] and isinstance(code, int):
            _launchers_code = code


def end_launcher() -> None:
    """The last exit handler. Taking torch apart would hold up a restart, and a launcher has no user's objects."""
    if _launchers_code is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_launchers_code)


def _become(work: Work) -> None:
    os.environ.clear()
    os.environ.update(work["env"])
    os.umask(work["umask"])
    for number in work["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    sys.argv[:] = work["argv"]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = os.fsdecode(work["command"]).split("\0")[:-1]


def _customize(work: Work) -> None:
    """Run Spin's sitecustomize, and through it the user's. Like the interpreter, do so without the script's folder."""
    script_folder = sys.path[: len(sys.path) - len(work["path"])]
    sys.path[:] = [_HOOK_FOLDER, *work["path"]]
    del sys.modules["sitecustomize"]
    sys.modules["site"].execsitecustomize()
    sys.path[:0] = script_folder


def _report_from(traceback: TracebackType | None) -> None:
    """Leave this module's frames out of what the interpreter is about to report."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook, sys.last_traceback = hook, traceback
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = report
