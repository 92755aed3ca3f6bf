"""This node's part of a job, attempt by attempt. Its methods block; the supervisor calls them on spare threads."""

from __future__ import annotations

import os
import time
from typing import Callable

from .. import processes, records, terminal
from ..refusal import Refusal
from ..shell import bash_or_sh
from . import environment, stacks
from .attempt import Attempt
from .folder import JobFolder, first_plan
from .log import LogWriter
from .model import Outcome, Plan, Seat, Spec, Stack, Verdict, fault, outcome

_ON_END_TIMEOUT = 60.0
_FOR_OTHERS_STACKS = 1.5  # ending our workers breaks the collective that a slower node's are stuck in


class Runner:
    def __init__(
        self, spec: Spec, seat: Seat, folder: JobFolder, cwd: str, stacks_file: str, pipe: tuple[int, int]
    ) -> None:
        """Does now all that could fail at the start, so that the job starts on all nodes or on none."""
        self.marker = os.urandom(8).hex()
        self.log_sizes: dict[str, int] = {}
        self._spec, self._seat, self._folder, self._cwd, self._stacks_file = spec, seat, folder, cwd, stacks_file
        self._pipe = pipe
        records.write_atomically(stacks_file, b"", durable=False)
        self._command = environment.build(spec, seat, first_plan(spec), cwd, self.marker, stacks_file)

    def open(self, number: int) -> Attempt:
        log = LogWriter(self._folder.attempt(number), self._spec["log_limit"], self.log_sizes.get(str(number), 0))
        size = self._spec["terminal"] if self._seat["name"] == self._spec["members"][0] else None
        ends = terminal.open_terminal(size) if size else (os.dup(self._pipe[0]), os.dup(self._pipe[1]))
        return Attempt(log, self.marker, self._seat["secrets"].values(), ends)

    def run(
        self, attempt: Attempt, plan: Plan, grace: Callable[[], float], report: Callable[[Outcome, float], None]
    ) -> None:
        """Return when no process is left. A failure is reported at once, so that the others need not wait for that."""
        halted = None
        if failure := self._start(attempt, plan):
            report(failure, time.monotonic())
        elif reason := attempt.wait():
            halted, halted_at = attempt.halted_outcome(reason), time.monotonic()
            if reason == "stall":
                halted["stacks"] = self.stacks()
                time.sleep(_FOR_OTHERS_STACKS)
        else:
            report(*attempt.own_outcome(self._spec["grace"]))
        self._close(attempt, plan["attempt"], grace)
        if halted:
            halted["exit_code"] = attempt.exit_code
            report(halted, halted_at)

    def run_on_end(self, script: str, verdict: Verdict) -> None:
        cause = verdict["cause"]
        env = {
            **self._command.shell.env,
            "SPIN_JOB_STATE": verdict["state"],
            "SPIN_JOB_CAUSE": f"{cause['node']}: {cause['message']}".replace("\0", "") if cause else "",
        }
        shell = self._command.shell._replace(env=env, cwd=self._cwd)
        attempt = self.open(verdict["attempt"])
        attempt.log.end_line()  # the job may have left a progress bar
        try:
            attempt.start(environment.Command(bash_or_sh(env), ["on_end", "-c", script], shell))
            attempt.wait(_ON_END_TIMEOUT)
            if attempt.exit_code is None:
                attempt.say(f"on_end took over {_ON_END_TIMEOUT:.0f} s, and was ended")
            elif attempt.exit_code:
                attempt.say(f"on_end exited with code {attempt.exit_code}")
        except OSError as error:
            attempt.say(f"on_end did not start: {error}")
        self._close(attempt, verdict["attempt"], lambda: 2.0)

    def stacks(self) -> list[Stack]:
        return stacks.capture(
            self._seat["name"], processes.find(self.marker, os.getpid()), self._stacks_file, self._cwd
        )

    def _start(self, attempt: Attempt, plan: Plan) -> Outcome | None:
        try:
            if after := plan["after"]:
                attempt.say(f"attempt {plan['attempt']} begins; the last ended on {after['node']}: {after['message']}")
                self._command = environment.build(
                    self._spec, self._seat, plan, self._cwd, self.marker, self._stacks_file
                )
            attempt.start(self._command)
        except (OSError, Refusal) as error:
            refusal = Refusal.of(error)
            message = f"{self._spec['command'][0]} did not start: {refusal.cause}"
            attempt.say(message)
            return outcome(125 if refusal.code == "activate" else 127, None, fault("setup", "start", message))
        return None

    def _close(self, attempt: Attempt, number: int, grace: Callable[[], float]) -> None:
        began = time.monotonic()
        attempt.end(lambda: began + grace())
        self.log_sizes[str(number)] = attempt.log.size
