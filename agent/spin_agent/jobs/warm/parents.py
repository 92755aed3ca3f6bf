"""The agent's hold on one parent: starting it, giving it imports one at a time, and ending it."""

from __future__ import annotations

import contextlib
import os
import queue
import resource
import shutil
import socket
import subprocess
import sys
import time

from spin_agent.shared import records
from spin_agent.shared.rpc import in_background, listen_privately
from spin_agent.worker.warm import packages, wire
from spin_agent.worker.warm.messages import Import, Interpreter

IDLE_LIMIT = 1800.0
_TO_EXIT = 3.0
# It binds no name, since this `__main__` becomes the program's.
_BOOT = (
    "__import__('_spin_worker.warm.parent').warm.worker.run(*__import__('_spin_worker').warm.parent.Parent().serve())"
)


class ParentProcess:
    def __init__(self, path: str, interpreter: Interpreter, env: dict[str, str]) -> None:
        self.path = path  # of its socket
        self.jobs: set[str] = set()  # running jobs that may call on it
        self.last_used = time.monotonic()
        self.left_out: dict[str, str] = {}  # the modules that it has refused, and why
        self.is_closed = False
        self._interpreter, self._env = interpreter, env
        self._steps: dict[str, Import] = {}
        self._loaded: set[str] = set()
        self._to_load: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._listener = listen_privately(path)  # held here, so that callers wait while the process is replaced
        try:
            self._start()
            self._thread = in_background(self._feed)
        except BaseException:
            self._stop_listening()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def packages(self) -> list[str]:
        return list(dict.fromkeys(name.partition(".")[0] for name in self._wanted()))

    @property
    def is_loading(self) -> bool:
        return not self._loaded.issuperset(self._wanted())

    def memory(self) -> int:
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
        return 0

    def load(self, step: Import) -> None:
        if self._steps.setdefault(step["name"], step) is step:
            self._to_load.put(step["name"])

    def close(self) -> None:
        self.is_closed = True
        self._to_load.put("")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        self._thread.join()

    def _wanted(self) -> list[str]:
        return [name for name in list(self._steps) if not packages.is_among(name, list(self.left_out))]

    def _start(self) -> None:
        interpreter = self._interpreter
        self._socket, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno(), self._listener.fileno()]
            self._process = process = subprocess.Popen(
                [interpreter["executable"], *interpreter["options"], "-c", _BOOT, *map(str, descriptors)],
                env={**self._env, "PYTHONPATH": os.path.dirname(wire.__file__)},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # Python looks at its streams only when it starts, and a job's are pipes
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_STACK, interpreter["stack"]),
            )
        in_background(self._log, process)
        wire.send(self._socket, interpreter)

    def _log(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout, contextlib.suppress(OSError):
            shutil.copyfileobj(process.stdout, sys.stderr.buffer)

    def _feed(self) -> None:
        try:
            while not self.is_closed and self._process.poll() is None and not self._has_idled():
                with contextlib.suppress(queue.Empty):
                    if (name := self._to_load.get(timeout=1)) in self._wanted() and name not in self._loaded:
                        self._load(name)
        finally:
            self.is_closed = True
            self._stop_listening()
            self._end()

    def _load(self, name: str) -> None:
        try:
            wire.send(self._socket, self._steps[name])
            refusal: str | None = wire.receive(self._socket)
        except OSError:
            refusal = "the process that imported it died"
        if not refusal:
            self._loaded.add(name)
        elif not self.is_closed:  # an import cannot be undone, so begin again without it
            self.left_out[name] = refusal
            self._end()
            self._loaded.clear()
            self._to_load = queue.SimpleQueue()
            for wanted in self._wanted():
                self._to_load.put(wanted)
            self._start()

    def _has_idled(self) -> bool:
        return not self.jobs and time.monotonic() > self.last_used + IDLE_LIMIT

    def _end(self) -> None:
        self._socket.close()
        try:
            self._process.wait(_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _stop_listening(self) -> None:
        self._listener.close()
        records.remove(self.path)
