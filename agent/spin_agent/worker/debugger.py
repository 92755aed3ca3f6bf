"""A pdb that is driven over a private socket. It stays paused while clients come and go."""

from __future__ import annotations

import contextlib
import os
import pdb
import selectors
import socket
import sys
import threading
from types import FrameType
from typing import Any, Callable

from . import hook, identity, link

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_WARM_START = "/spin_agent/worker/warm/worker.py"


class _Console:
    """pdb's stdin and stdout. What is written while no client is attached is dropped."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.turn = threading.RLock()  # threads that reach a breakpoint are debugged one at a time
        self.greet: Callable[[], object] = lambda: None
        self._client: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._unread = b""
        self._link: link.Link | None = None

    def listen(self) -> None:
        if self._listener is None:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(hook.private_path("pdb"))
            self._listener.listen()

    def close(self) -> None:
        self._hang_up()
        if self._listener:
            self._listener.close()
            self._listener = None
            os.unlink(hook.private_path("pdb"))

    def tell(self, kind: str, fields: dict[str, Any]) -> None:
        """A process that is no rank, such as a data loader, registers here as one that holds none."""
        if self._link is None and hook.send(kind, fields):
            return
        if self._link is None:
            self._link = link.Link(os.environ[link.FOLDER])
            guess = identity.Identity("alone", _likely_rank(), None, None, is_launcher=True)
            self._link.send("register", {**vars(guess), "pid": self.pid, "has_group": False, "above": None})
        self._link.send(kind, fields)

    def is_attached(self) -> bool:
        """A client may have left while the program ran."""
        try:
            return bool(self._unread or (self._client and self._client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def readline(self) -> str:
        """Wait for a whole line. A new client takes over, since the old one may be a laptop that has gone to sleep."""
        self.listen()
        while b"\n" not in self._unread:
            with selectors.DefaultSelector() as selector:
                for sock in filter(None, (self._listener, self._client)):
                    selector.register(sock, selectors.EVENT_READ)
                ready = [key.fileobj for key, _ in selector.select()]
            if self._listener and self._listener in ready:
                self.write("\nspin: another client has attached\n")
                self._hang_up()
                self._client = self._listener.accept()[0]
                self._client.settimeout(None)
                self.greet()
            elif data := self._receive():
                self._unread += data
            elif self._unread:
                self._unread += b"\n"
            else:
                self._hang_up()
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace") + "\n"

    def write(self, text: str) -> int:
        if self._client:
            with contextlib.suppress(OSError):
                self._client.sendall(text.encode(errors="backslashreplace"), _NO_SIGPIPE)
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def _receive(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._client.recv(1 << 16) if self._client else b""
        return b""

    def _hang_up(self) -> None:
        client, self._client, self._unread = self._client, None, b""
        if client:
            with client, contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)  # a forked child may have it too


_console = _Console()


class Debugger(pdb.Pdb):
    def __init__(self) -> None:
        global _console
        if _console.pid != os.getpid():
            _console = _Console()
        self._console = _console
        console: Any = _console
        super().__init__(stdin=console, stdout=console, nosigint=True)
        self._called_at: tuple[str, int, str] | None = None
        self._header: list[str] = []
        self._has_stopped = False

    def message(self, msg: str, end: str = "\n") -> None:
        if not self._has_stopped:
            self._header.append(f"{msg}{end}")
        self._console.write(f"{msg}{end}")

    def set_trace(self, frame: FrameType | None = None, **options: Any) -> None:
        frame = frame or sys._getframe(1)
        self._called_at = _place(frame)  # before Python 3.13, pdb stops only at the next line
        super().set_trace(frame, **options)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """Leave out the frames that started a warm worker."""
        stack, index = super().get_stack(f, t)
        warm = [at for at, (frame, _) in enumerate(stack[:index]) if frame.f_code.co_filename.endswith(_WARM_START)]
        first = max(warm, default=-1) + 1
        return stack[first:], index - first

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        console = self._console
        if console.pid != os.getpid():  # a child that was forked while its parent was being stepped through
            self.clear_all_breaks()
            self.set_continue()
            return
        with console.turn:
            self._has_stopped = True
            file, line, function = self._called_at or _place(frame or traceback.tb_frame)
            self._called_at = None
            console.listen()
            console.greet = self._greet
            claim = identity.Claim.inherited(os.environ, console.pid)
            fields = {"file": file, "line": line, "function": function, "owner": claim and claim.pid}
            console.tell("paused", {**fields, "attached": console.is_attached()})
            try:
                super().interaction(frame, traceback)
            finally:
                console.tell("resumed", {})
                if self.quitting or (self.stoplineno == -1 and self.returnframe is None and not self.breaks):
                    console.close()

    def _greet(self) -> None:
        self._console.write("".join(self._header))
        self.print_stack_entry(self.stack[self.curindex])
        self._console.write(self.prompt)


def _place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def _likely_rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else int(os.environ["SPIN_NODE_RANK"])
