"""Linux's notifications of changes to files."""

from __future__ import annotations

import errno
import os
import struct
from typing import NamedTuple

MODIFY, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x40000000
_IGNORED, _ONLY_FOLDERS, _EXCLUDE_UNLINKED = 0x8000, 0x1000000, 0x4000000
_WANTED = MODIFY | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | _ONLY_FOLDERS | _EXCLUDE_UNLINKED
_EVENT = struct.Struct("iIII")
_READ_SIZE = 1 << 16


class Event(NamedTuple):
    mask: int
    cookie: int  # the same for both halves of a rename
    path: str


class Inotify:
    """Raises OSError where the system has no inotify, or the user has used up its limits."""

    def __init__(self) -> None:
        try:
            import ctypes

            self._libc, self._errno = ctypes.CDLL(None, use_errno=True), ctypes.get_errno
            self.descriptor = self._checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        except (ImportError, AttributeError):
            raise OSError(errno.ENOSYS, "this system has no inotify") from None
        self._folders: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        """Watching a folder again under its new name replaces the old name."""
        self._folders[self._checked(self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), _WANTED))] = (
            folder
        )

    def read(self) -> list[tuple[int, int, int, str]]:
        """Return the queued events, for `resolve`."""
        events: list[tuple[int, int, int, str]] = []
        while True:
            try:
                data, offset = os.read(self.descriptor, _READ_SIZE), 0
            except BlockingIOError:
                return events
            while offset < len(data):
                watch, mask, cookie, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                events.append((watch, mask, cookie, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))))
            if len(data) < _READ_SIZE // 2:  # a busy writer must not keep this going
                return events

    def resolve(self, raw: tuple[int, int, int, str]) -> Event:
        """Find an event's path. Do so only once the earlier events are dealt with, since one may rename its folder."""
        watch, mask, cookie, name = raw
        if mask & _IGNORED:
            self._folders.pop(watch, None)
        return Event(mask, cookie, f"{self._folders[watch]}/{name}" if watch in self._folders else "")

    def close(self) -> None:
        os.close(self.descriptor)

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(self._errno(), os.strerror(self._errno()))
        return result
