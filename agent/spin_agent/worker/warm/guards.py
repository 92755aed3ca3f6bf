"""What an import must not do in a parent, because no fork could share the result."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
from typing import Any, Callable, NoReturn

from . import packages

FIRST_OWN_DESCRIPTOR = 100  # the parent keeps its sockets from here up, out of the way of a job's descriptors
GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")
_CUDA_INITIALISERS = ("_cuda_init", "_cuda_getDeviceCount")  # in torch._C, if it was built for CUDA or ROCm
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
_MOST_DRAWS = 2000

Refuse = Callable[[str], NoReturn]  # takes the reason, and ends the process: an import cannot be undone


class Guard:
    """While an import runs, this finder keeps the user's own code out, and torch from initialising CUDA."""

    def __init__(self, refuse: Refuse) -> None:
        self.missing: set[str] = set()  # top-level modules that were looked for in vain
        self.draws = 0  # 32-bit words taken from Python's `random`
        self._refuse = refuse
        self._initialisers: dict[str, object] = {}
        self._random = random.Random()

    def __enter__(self) -> Guard:
        self._random.setstate(random.getstate())
        self._block_cuda()
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        for name, function in self._initialisers.items():
            setattr(sys.modules["torch._C"], name, function)
        state = random.getstate()
        while self._random.getstate() != state and self.draws < _MOST_DRAWS:
            self._random.getrandbits(32)
            self.draws += 1
        if self.draws == _MOST_DRAWS or _has_used_numpys_generator() or _has_used_torchs_generator():
            self._refuse("it uses the global random state when it is imported")
        if harm := _open_resource() or _running_thread():
            self._refuse(f"it {harm} when it is imported")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._block_cuda()  # torch may have come with this import
        if path is not None:
            return
        specs = (one.find_spec(name, None) for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None:
            self.missing.add(name)
        is_import, file = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked", packages.location(spec)
        if is_import and file and not (packages.is_installed(file) or packages.is_standard(file)):
            self._refuse(f"it imports {file}, which is not an installed package")

    def _block_cuda(self) -> None:
        native = getattr(sys.modules.get("torch._C"), "__dict__", {})
        for name in _CUDA_INITIALISERS:
            if name in native and name not in self._initialisers:
                self._initialisers[name] = native[name]
                native[name] = lambda: self._refuse("it initialises CUDA when it is imported")


def _has_used_numpys_generator() -> bool:
    """Seeded from entropy, the first word of its state is fixed. A seed or a draw replaces that."""
    return "numpy.random" in sys.modules and sys.modules["numpy.random"].get_state()[1][0] != 1 << 31


def _has_used_torchs_generator() -> bool:
    """Its own seeds have 64 bits, and those of programs are small."""
    if not (generator := getattr(sys.modules.get("torch"), "default_generator", None)):
        return False
    unused = type(generator)().manual_seed(generator.initial_seed())
    return bool(generator.initial_seed() < 1 << 32 or unused.get_state().tolist() != generator.get_state().tolist())


def _open_resource() -> str | None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            file = os.readlink(f"/proc/self/fd/{descriptor}")
            if file.startswith(GPU_DEVICES):
                return "opens the GPU"
            if 2 < descriptor < FIRST_OWN_DESCRIPTOR and file.startswith(("socket:", "pipe:")):
                return "opens a connection"
    return None


def _running_thread() -> str | None:
    if len(os.listdir("/proc/self/task")) > 1 and threading.active_count() == 1:
        if (child := os.fork()) == 0:  # OpenBLAS ends its threads before a fork, and starts them again when needed
            os._exit(0)
        os.waitpid(child, 0)
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() not in _FORK_SAFE_THREADS:
                return "starts a thread"
    return None
