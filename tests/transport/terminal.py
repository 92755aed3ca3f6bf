"""A person at a pseudo-terminal."""

import contextlib
import os
import pty
import termios
import threading

from tests.cluster import wait_until
from tests.world import SPINCTL


class Terminal:
    """Runs one spinctl command on `myset`, with the terminal as all three of its streams."""

    def __init__(self, world, command, *arguments, env=None, program=(SPINCTL,)):
        self._master, slave = pty.openpty()
        self._shown = bytearray()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        options = {"env": {"TERM": "xterm", **(env or {})}, "start_new_session": True, **streams}
        self.child = world.start_program([*program, command, "myset", *arguments], **options)
        os.close(slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self):
        return self._shown.decode(errors="replace")

    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def answer(self, prompt, line, count=1):
        wait_until(lambda: self.text.count(prompt) >= count, f"{prompt!r} on the terminal", timeout=120)
        os.write(self._master, f"{line}\n".encode())

    def finish(self, code=0):
        """Wait for the command, and return all that it showed."""
        assert self.child.wait(120) == code, self.text
        self._reader.join(120)
        os.close(self._master)
        return self.text

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._master, 1 << 16):
                self._shown += data
