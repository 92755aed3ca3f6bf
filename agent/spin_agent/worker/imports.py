"""Calling back when the user's program imports a module, so that the hook need not import torch itself."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any, Callable

_awaited: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback(module)` once the module has been imported, which may be now."""
    if name in sys.modules:
        harmlessly(callback, sys.modules[name])
        return
    if not _awaited:
        sys.meta_path.insert(0, _Finder())
    _awaited.setdefault(name, []).append(callback)


def harmlessly(function: Callable[..., object], *args: object) -> None:
    """Call a part of the hook. The user's program must run even if it fails, as on a torch with other internals."""
    try:  # noqa: SIM105  (contextlib is slow to import)
        function(*args)
    except Exception:
        pass


class _Finder:
    """Gives the awaited modules a loader that calls back. Other imports cost one look-up."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _awaited:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        class Loader(SourceFileLoader):
            def exec_module(self, module: Any) -> None:
                super().exec_module(module)
                for callback in _awaited[name]:
                    harmlessly(callback, module)

        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = Loader(name, spec.origin)
        return spec
