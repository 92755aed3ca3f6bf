"""Noticing SIGTERM, even while the main thread is stuck waiting for a peer that is gone."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

EXIT_CODE = 128 + signal.SIGTERM


class Terminated(Exception):
    """All ranks have stopped, and saved, because one of them got TERM."""


@contextmanager
def deferred(rescue: Callable[[], None], patience: float) -> Iterator[threading.Event]:
    """Turn TERM into an event that the block can act on. If it goes on for `patience` seconds, `rescue` and exit.

    Python runs signal handlers on the main thread, between bytecodes, and a blocked collective never gets there. But
    the interpreter writes each signal's number to its wake-up descriptor at once, where another thread can read it.
    """
    received, finished = threading.Event(), threading.Event()
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)

    def watch() -> None:
        while numbers := os.read(read_end, 64):
            if signal.SIGTERM in numbers:
                received.set()
                if not finished.wait(patience):
                    try:
                        rescue()
                    finally:
                        os._exit(EXIT_CODE)

    watcher = threading.Thread(target=watch, name="sigterm", daemon=True)
    watcher.start()
    previous_descriptor = signal.set_wakeup_fd(write_end)
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield received
    finally:
        finished.set()
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_descriptor)
        os.close(write_end)
        watcher.join()
        os.close(read_end)
