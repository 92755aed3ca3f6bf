"""ssh's prompts, for a passphrase, a password or a one-time code, on the user's terminal.

ssh runs this file as SSH_ASKPASS. It first calls the controller's `Prompts`, which lets one ssh ask at a time and
remembers a key's passphrase, in memory, for the other nodes. The asking is done here, by a process that can still give
the terminal its echo back when the controller has been killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import sys
import termios
import threading
from collections.abc import Iterator


class Prompts:
    def __init__(self, path: str) -> None:
        self.path = path
        self._listener: socket.socket | None = None
        self._logins = 0
        self._lock = threading.Lock()
        self._passphrases: dict[str, str] = {}
        self._answered: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """The socket is there only while some login is going on."""
        with self._lock:
            if self._listener is None:
                self._listener = socket.create_server(self.path, family=socket.AF_UNIX)
                threading.Thread(target=self._serve, args=[self._listener], daemon=True).start()
            listener = self._listener
            self._logins += 1
        try:
            yield
        finally:
            with self._lock:
                self._logins -= 1
                if not self._logins:
                    self._listener = None
                    with listener, contextlib.suppress(OSError):
                        os.unlink(self.path)
                        listener.shutdown(socket.SHUT_RDWR)  # wakes the thread

    def _serve(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller, contextlib.suppress(OSError, ValueError):
                    self._converse(caller)

    def _converse(self, caller: socket.socket) -> None:
        ssh, prompt = _receive(caller)
        if (int(ssh), prompt) in self._answered:  # so the answer was wrong
            self._passphrases.pop(prompt, None)
        self._answered.add((int(ssh), prompt))
        _send(caller, self._passphrases.get(prompt, ""))
        [answer] = _receive(caller)
        if prompt.startswith("Enter passphrase for key"):  # a server's own prompts start with (user@host)
            self._passphrases[prompt] = answer


def _send(sock: socket.socket, *words: str) -> None:
    sock.sendall(json.dumps(words).encode() + b"\n")


def _receive(sock: socket.socket) -> list[str]:
    with sock.makefile("rb") as lines:
        return list(json.loads(lines.readline()))


def _ask(terminal_path: str, prompt: str, controller: socket.socket) -> str:
    terminal = os.open(terminal_path, os.O_RDWR | os.O_NOCTTY)
    before = termios.tcgetattr(terminal)
    silent = termios.tcgetattr(terminal)
    silent[3] &= ~termios.ECHO
    termios.tcsetattr(terminal, termios.TCSAFLUSH, silent)
    try:
        os.write(terminal, os.fsencode(prompt))
        if controller.fileno() in select.select([terminal, controller.fileno()], [], [])[0]:
            sys.exit(1)  # it has gone, and the terminal is the shell's again
        return os.fsdecode(os.read(terminal, 4096))
    finally:
        termios.tcsetattr(terminal, termios.TCSANOW, before)
        os.write(terminal, b"\n")


def main(socket_path: str, terminal_path: str, prompt: str) -> None:
    with socket.socket(socket.AF_UNIX) as controller:
        controller.connect(socket_path)
        _send(controller, str(os.getppid()), prompt)
        answer = _receive(controller)[0] or _ask(terminal_path, prompt, controller)
        _send(controller, answer)
        os.write(1, os.fsencode(answer))


if __name__ == "__main__":
    main(os.environ["SPIN_PROMPTS"], os.environ["SPIN_TERMINAL"], " ".join(sys.argv[1:]))
