"""How the library tells its caller what is going on. It never prints; `spinctl` supplies a Reporter that does."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Callable, Iterator


class Reporter:
    """Sends notes and warnings to the `spin` logger. Methods may be called from any thread."""

    def note(self, text: str) -> None:
        import logging

        logging.getLogger("spin").info("%s", text)

    def warn(self, text: str) -> None:
        import logging

        logging.getLogger("spin").warning("%s", text)

    def output(self, node: str, lines: bytes) -> None:
        """What `setup` prints on a node."""
        self.note(f"[{node}] {lines.decode(errors='replace').rstrip()}")

    @contextlib.contextmanager
    def progress(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Yield the function to call with each further number of bytes."""
        yield lambda _: None

    def ask_password(self, prompt: str) -> str | None:
        return None

    def at_exit(self, callback: Callable[[], None]) -> None:
        """Call this before the program ends, also after Ctrl-C."""
        atexit.register(callback)


def human_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def human_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"
