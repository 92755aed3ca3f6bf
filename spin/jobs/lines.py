"""Cutting one stream of output into lines, as a terminal would end up showing them. No I/O, no clock."""

from __future__ import annotations

_LONGEST_LINE = 64 << 20
_PREVIEW_SIZE = 2048
_FIRST_PREVIEW, _SLOWEST_PREVIEW = 0.4, 10.0


class LineCutter:
    """A carriage return starts its line again. An unfinished line is previewed, less and less often."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._previewed = b""
        self._interval = _FIRST_PREVIEW
        self._preview_at = 0.0

    def feed(self, data: bytes, now: float) -> bytes:
        """Return the lines that `data` completes, each with its newline."""
        head, newline, rest = data.rpartition(b"\n")
        whole = b""
        if newline or not self._pending:
            self._interval, self._preview_at = _FIRST_PREVIEW, now + _FIRST_PREVIEW
        if newline:
            whole = b"".join([self._pending, head, newline])
            self._pending.clear()
            self._previewed = b""
            if b"\r" in whole:
                whole = b"\n".join(map(_last_state, whole.split(b"\n")))
        self._pending += rest
        if b"\r" in rest:
            del self._pending[: self._pending.rstrip(b"\r").rfind(b"\r") + 1]
        return whole + (self.finish() if len(self._pending) > _LONGEST_LINE else b"")

    def finish(self) -> bytes:
        """End the unfinished line, if there is one."""
        return self.feed(b"\n", 0.0) if self._pending else b""

    def preview(self, now: float) -> bytes:
        if now < self._preview_at or not self.has_news():
            return b""
        self._previewed = self._state()
        self._interval = min(2 * self._interval, _SLOWEST_PREVIEW)
        self._preview_at = now + self._interval
        return self._previewed + b"\n"

    def has_news(self) -> bool:
        return len(self._pending) <= _PREVIEW_SIZE and self._state() not in (b"", self._previewed)

    def _state(self) -> bytes:
        return _last_state(bytes(self._pending))


class VerbatimCutter(LineCutter):
    """Keeps every byte, and only holds back an unfinished line, so that another stream's lines cannot land in it."""

    def feed(self, data: bytes, now: float) -> bytes:
        self._pending += data
        end = len(self._pending) if len(self._pending) > _LONGEST_LINE else 0
        if b"\n" in data:
            end = self._pending.rfind(b"\n") + 1
        whole = bytes(self._pending[:end])
        del self._pending[:end]
        return whole

    def has_news(self) -> bool:
        return False


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]
