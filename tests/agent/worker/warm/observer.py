"""Prints all that a program can see of how it was started."""

import atexit
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

VARYING = ("SPIN_", "PET_", "MASTER_PORT", "TORCHELASTIC_")


def square(number):
    return number * number


if __name__ == "__main__":
    print("before the import:", os.environ.get("HEAVY_LOADED"))
    import heavy

    print("warm:", heavy.imported_by != os.getpid())
    print(sorted(globals()), __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
    print(sys.argv, getattr(sys, "orig_argv", None), sys.path, sys.executable, sys.flags, os.getcwd())
    print(sorted(item for item in os.environ.items() if not item[0].startswith(VARYING)))
    print(Path("/proc/self/cmdline").read_bytes(), Path("/proc/self/comm").read_bytes())
    print([resource.getrlimit(limit) for limit in range(16)], os.umask(0), os.nice(0), os.sched_getaffinity(0))
    print([(number, signal.getsignal(number)) for number in signal.valid_signals()])
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []), os.getpgrp() == os.getpid())
    print([(stream.encoding, stream.errors, stream.line_buffering) for stream in (sys.stdin, sys.stdout, sys.stderr)])
    print(repr(sys.stdin.read()), os.read(7, 100), getattr(sys, "customized", None))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(square, range(4)))
    atexit.register(print, "at exit")
