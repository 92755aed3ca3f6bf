"""Starts the thread in reporter.py once this rank has a process group. Until then it costs nothing."""

from . import hook

ASK_ENTRIES, ASK_PROFILE = b"e", b"p"  # what the supervisor may send the thread; a profile comes with the entries


def start() -> None:
    hook.when_grouped(lambda: hook.load("reporter").start())
