"""Starting one attempt's processes on this node, logging their output, and ending all of them."""

from __future__ import annotations

import contextlib
import os
import queue
import subprocess
import threading
import time
from typing import Callable, Iterable, Mapping

from spin_agent.jobs.output import streams
from spin_agent.jobs.output.log import LogWriter
from spin_agent.jobs.output.masking import Masker
from spin_agent.jobs.run import launcher_watch, warm_hint
from spin_agent.jobs.run.breakpoints import Breakpoints
from spin_agent.jobs.run.capture import UNSTORED, Capture
from spin_agent.jobs.run.environment import Command
from spin_agent.jobs.run.failures import LAST_WORDS, Failures, last_words
from spin_agent.jobs.run.workers import Workers
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.jobs import HaltReason, Outcome, outcome
from spin_agent.shared.rpc import in_background, write_all
from spin_agent.system import limits, processes, terminal

_UNWATCHED = "its launcher could not be watched"


class Attempt:
    def __init__(
        self, log: LogWriter, marker: str, secrets: Iterable[str], ends: tuple[int, int], troubles: Troubles
    ) -> None:
        """`ends` are the read and write ends of the output's pipe or terminal. The attempt closes them when it ends."""
        self.log = log
        self.workers = Workers(troubles)
        self.exit_code: int | None = None
        self.on_failing: Callable[[], object] = lambda: None  # called when a worker fails and torchrun ends the rest
        self.failures = Failures(self.workers, self.recent, self.mask, lambda: self.on_failing(), troubles)
        self.breakpoints = Breakpoints(self.workers, self.say_from_handler)
        self._marker = marker
        self._troubles = troubles
        self._secrets = list(secrets)
        self._has_terminal = os.isatty(ends[1])
        self._halted_by: HaltReason | None = None
        self._done = threading.Event()
        self._exited_at = self._last_oom_kill = float("-inf")
        self._oom_kills, self._memory_watched_at = _count_oom_kills(), time.monotonic()
        self._reaper: threading.Thread | None = None
        self._cleared = False
        self._reading, self._writing = ends
        self._output = Capture(log, ends, self._secrets, self.workers, troubles)
        self._output.on_shared = self.failures.read

    @property
    def last_output(self) -> float:
        return self._output.last_output

    def recent(self, rank: int | None = None) -> list[tuple[float, bytes]]:
        """The latest output of one rank, or of the whole node, with its monotonic times."""
        return self._output.recent(rank)

    def log_sizes(self, number: int) -> dict[str, int]:
        """How much was written to each stream, by its name in attempt `number`."""
        return {streams.key(number, stream): log.size for stream, log in self._output.logs.items()}

    def start(self, command: Command) -> None:
        self.breakpoints.watch(command.shell.env)
        workspace = command.shell.env.get("SPIN_WORKSPACE", command.shell.cwd)
        self.workers.on(
            "import time", lambda _, message: warm_hint.consider(workspace, message.fields, self.say_from_handler)
        )
        self.workers.listen(command.shell.env)
        spawned: queue.SimpleQueue[subprocess.Popen[bytes] | None] = queue.SimpleQueue()
        self._reaper = in_background(self._reap, spawned)  # first, since the command may use up the node's threads
        child = None
        try:
            child = self._spawn(command)
            self.failures.watch(command, child.pid)
        finally:
            spawned.put(child)
        with self._troubles.noting(_UNWATCHED):
            in_background(self._watch_launchers, command.shell.env)

    def _watch_launchers(self, env: Mapping[str, str]) -> None:
        with self._troubles.noting(_UNWATCHED):
            launcher_watch.watch(env, self._done, self.say)

    def _spawn(self, command: Command) -> subprocess.Popen[bytes]:
        env, cwd = command.shell.env, command.shell.cwd
        set_limits = limits.setter(command.shell.limits, command.shell.umask)
        if self._has_terminal:
            return terminal.start_on(self._writing, command.argv, env, cwd, command.program, set_limits)
        return subprocess.Popen(
            command.argv,
            executable=command.program,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._writing,
            stderr=self._writing,
            start_new_session=True,
            preexec_fn=set_limits,
        )

    def type(self, keys: bytes) -> None:
        if self._has_terminal and not self._cleared:
            write_all(self._reading, keys)

    def resize(self, size: list[int]) -> None:
        if not self._cleared:
            terminal.resize(self._reading, size)

    def say(self, text: str) -> None:
        with self._troubles.noting(UNSTORED):
            os.write(self._writing, f"spin: {text}\n".encode(errors="replace"))

    def say_from_handler(self, text: str) -> None:
        """A worker's message may be handled by the thread that reads the output, which must not wait for room in it."""
        in_background(self.say, text).join(0.2)

    def mask(self, text: str) -> str:
        """Mask secrets in text that did not come through the output, such as a worker's message."""
        masker = Masker(self._secrets)
        return (masker.feed(text.encode(errors="replace")) + masker.finish()).decode(errors="replace")

    def halt(self, reason: HaltReason) -> None:
        self._halted_by = self._halted_by or reason
        self._done.set()

    def wait(self, timeout: float | None = None) -> HaltReason | None:
        """Wait for the command to exit, or for a halt, whose reason is returned."""
        self._done.wait(timeout)
        return self._halted_by if self.exit_code is None else None

    def watch_memory(self, at_most_every: float = 0.0) -> None:
        if time.monotonic() < self._memory_watched_at + at_most_every:
            return
        count, self._memory_watched_at = _count_oom_kills(), time.monotonic()
        if count > self._oom_kills:
            self._oom_kills, self._last_oom_kill = count, time.monotonic()

    def end(self, kill_at: Callable[[], float]) -> None:
        """End every process, and store what is left of the output."""
        processes.end(self._marker, kill_at, os.getpid())
        if self._reaper:
            self._reaper.join(timeout=5)  # returns at once, unless there is a child that we may not signal
        self.workers.close()
        self._cleared = True
        self._output.close()
        os.close(self._writing)
        os.close(self._reading)

    def own_outcome(self, grace: float) -> tuple[Outcome, float]:
        """How the command ended by itself, and when the trouble began."""
        self._await_output()
        self.watch_memory()
        # torchrun reports a killed worker only once its other workers are gone, which may take the whole grace.
        oom_killed = self._exited_at - self._last_oom_kill < grace + LAST_WORDS
        found, when = self.failures.diagnose(self.recent(), self.exit_code, oom_killed)
        return outcome(self.exit_code, None, found), min(when or self._exited_at, self._exited_at)

    def halted_outcome(self, reason: HaltReason) -> Outcome:
        """Return a halted command's outcome. Call this before signalling it, since Spin causes any later errors."""
        self._await_output()
        self.watch_memory()
        oom_killed = time.monotonic() - self._last_oom_kill < LAST_WORDS
        return outcome(None, reason, self.failures.diagnose(last_words(self.recent()), None, oom_killed)[0])

    def _await_output(self) -> None:
        self.workers.catch_up()
        self._output.catch_up()

    def _reap(self, spawned: queue.SimpleQueue[subprocess.Popen[bytes] | None]) -> None:
        """Collect the command, and the orphans that this process adopts, until there is no child left."""
        child = spawned.get()
        with contextlib.suppress(ChildProcessError):
            while child:
                pid, status = os.waitpid(-1, 0)
                if pid == child.pid:
                    child.returncode = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    self._exited_at = time.monotonic()
                    self.exit_code = processes.exit_code(child.returncode)
                    self._done.set()


def _count_oom_kills() -> int:
    with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/vmstat", "rb") as file:
        return int(file.read().partition(b"\noom_kill ")[2].split(None, 1)[0])
    return 0
