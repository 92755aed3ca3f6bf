"""What libraries settle for one process when they are imported, and a fork must settle again.

Python's `random` and `tempfile` see to that themselves.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any, Callable


def renew() -> None:
    for name, function in _RENEWALS.items():
        if name in sys.modules:
            function(sys.modules[name])


def _multiprocessing(process: Any) -> None:
    process.ORIGINAL_DIR = os.getcwd()
    process.current_process().authkey = os.urandom(32)


def _logging(logging: Any) -> None:
    logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()


def _finalizers(weakref: Any) -> None:
    """A temporary folder that an import made is the parent's, and other forks need it too."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False


def _dynamo(config: Any) -> None:
    if "TORCH_COMPILE_DEBUG_DIR" not in os.environ:
        config.debug_dir_root = os.path.join(os.getcwd(), "torch_compile_debug")


_RENEWALS: dict[str, Callable[[Any], object]] = {
    "multiprocessing.process": _multiprocessing,
    "logging": _logging,
    "weakref": _finalizers,
    "numpy.random": lambda random: random.seed(),
    "torch": lambda torch: torch.default_generator.seed(),  # torch.seed() would also queue a seed for CUDA
    "torch._dynamo.config": _dynamo,
}
