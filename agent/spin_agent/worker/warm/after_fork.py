"""What libraries settle for one process when they are imported, and a fork must settle again.

Python's `random` and `tempfile` see to that themselves.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any, Callable, Collection


def reset_libraries() -> None:
    for name, reset in _RESETS.items():
        if name in sys.modules:
            reset(sys.modules[name])
    reread_rank(sys.modules)


def reread_rank(modules: Collection[str]) -> None:
    for name, read in RANK_READERS.items():
        if name in modules:
            sys.modules[name].rank_zero_only.rank = read(sys.modules[name])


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


_RESETS: dict[str, Callable[[Any], object]] = {
    "multiprocessing.process": _multiprocessing,
    "logging": _logging,
    "weakref": _finalizers,
    "numpy.random": lambda random: random.seed(),
    "torch.random": lambda random: random.default_generator.seed(),  # torch.seed() would also queue a seed for CUDA
    "torch._dynamo.config": _dynamo,
}
# No other module that reads its rank as it is imported may be loaded ahead.
RANK_READERS: dict[str, Callable[[Any], int]] = {
    "lightning.fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "lightning_fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "torchmetrics.utilities.prints": lambda _: int(os.environ.get("LOCAL_RANK", 0)),
}
