"""Running this node's part of a job, attempt by attempt. Methods block, so the supervisor uses other threads."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from typing import TYPE_CHECKING, Callable

from spin_agent.jobs.folder import JobFolder, first_plan
from spin_agent.jobs.output.log import LogWriter
from spin_agent.jobs.run import environment, stacks, task_shell
from spin_agent.jobs.run.attempt import Attempt
from spin_agent.jobs.run.ranks.monitor import RankMonitor
from spin_agent.jobs.troubles import Troubles, explain
from spin_agent.shared import records
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import AttemptPlan, HaltReason, NodeParams, Outcome, Spec, Stack, Verdict, fault, outcome
from spin_agent.shared.saves import Saves
from spin_agent.system import processes, terminal
from spin_agent.system.shell import bash_or_sh

if TYPE_CHECKING:
    from spin_agent.jobs.checkpoints.service import Checkpoints

_ON_END_TIMEOUT = 60.0
_FOR_OTHERS_STACKS = 1.5  # seconds for slower nodes to read stacks; ending our workers would unblock theirs
_UNEXAMINED = "the state of its ranks could not be stored"
_EXEC_REMEDIES = {
    errno.E2BIG: "Its arguments and variables are too large together; pass the data in a file.",
    errno.ENOEXEC: "It has no `#!` line, or was built for another kind of machine; name its interpreter.",
    errno.EACCES: "Check its permissions, and that its disk is not mounted `noexec`.",
    errno.ETXTBSY: "Something is still writing it; try again.",
}


class Runner:
    def __init__(
        self,
        spec: Spec,
        params: NodeParams,
        folder: JobFolder,
        workspace: str,
        cwd: str,
        stacks_file: str,
        pipe: tuple[int, int],
        troubles: Troubles,
    ) -> None:
        self.marker = os.urandom(8).hex()
        self.log_sizes: dict[str, int] = {}
        self.ranks: RankMonitor | None = None  # of the latest attempt
        self._spec, self._params, self._folder, self._cwd, self._stacks_file = spec, params, folder, cwd, stacks_file
        self._pipe, self._troubles = pipe, troubles
        records.write_atomically(stacks_file, b"", durable=False)
        self._is_prepared = False
        self.restoring_at = 0.0  # counts as output, since a long restore is not a stall
        self.checkpoints: Checkpoints | None = None
        if spec["checkpoints"]:
            from spin_agent.jobs.checkpoints import service  # here, so that other jobs start sooner

            self.checkpoints = service.Checkpoints(spec, params["name"], workspace, cwd, troubles)

    def prepare(self) -> None:
        """Do now whatever could fail at the start, so that the job starts on all nodes or on none."""
        self._build(first_plan(self._spec))
        if self.checkpoints:
            self.checkpoints.check_paths()

    @property
    def saves(self) -> Saves | None:
        return self.checkpoints.notices.summary if self.checkpoints else None

    @property
    def warnings(self) -> list[str]:
        return list(self._command.warnings)

    def open(self, number: int) -> Attempt:
        log = LogWriter(self._folder.attempt(number), self._spec["log_limit"], self.log_sizes.get(str(number), 0))
        size = self._spec["terminal"] if self._params["name"] == self._spec["members"][0] else None
        ends = terminal.open_terminal(size) if size else (os.dup(self._pipe[0]), os.dup(self._pipe[1]))
        return Attempt(log, self.marker, self._params["secrets"].values(), ends, self._troubles)

    def run(
        self, attempt: Attempt, plan: AttemptPlan, grace: Callable[[], float], report: Callable[[Outcome, float], None]
    ) -> None:
        """Run an attempt until no process is left. Report a failure at once, so that other nodes need not wait."""
        halted = None
        self.ranks = ranks = RankMonitor(attempt, self._spec, self._params["name"], self._cwd, self._stacks_file)
        if failure := self._start(attempt, plan):
            report(failure, time.monotonic())
        elif reason := attempt.wait():
            halted, halted_at = attempt.halted_outcome(reason), time.monotonic()
            with self._troubles.noting(_UNEXAMINED):
                ranks.add_evidence(halted)
            if reason == "stall":
                with self._troubles.noting("its workers' stacks could not be read"):
                    halted["stacks"] = self.stacks()
            if reason in ("stall", "hang"):
                time.sleep(_FOR_OTHERS_STACKS)
            if self.checkpoints:
                self.checkpoints.terminating()
        else:
            result, when = attempt.own_outcome(self._spec["grace"])
            with self._troubles.noting(_UNEXAMINED):
                ranks.add_evidence(result)
            report(result, when)
        was_killed = self._close(attempt, plan["attempt"], grace)
        if self.checkpoints:
            self.checkpoints.ended(succeeded=attempt.exit_code == 0 and not halted, was_killed=was_killed)
        if halted:
            halted["exit_code"] = attempt.exit_code
            report(halted, halted_at)

    def gather_saves(self, plan: AttemptPlan, verdict: Verdict | None) -> None:
        """Give every node the job's last save. All members must call this."""
        if self.checkpoints and (lines := self.checkpoints.gather(plan, verdict)):
            attempt = self._reopen(plan["attempt"])
            for line in lines:
                attempt.say(line)
            self._close(attempt, plan["attempt"], lambda: 0.0)

    def run_on_end(self, script: str, verdict: Verdict) -> None:
        cause = verdict["cause"]
        attempt = self._reopen(verdict["attempt"])
        try:
            if not self._is_prepared:
                self.prepare()
            env = {
                **self._command.shell.env,
                "SPIN_JOB_STATE": verdict["state"],
                "SPIN_JOB_CAUSE": f"{cause['node']}: {cause['message']}".replace("\0", "") if cause else "",
            }
            shell, program = self._command.shell._replace(env=env, cwd=self._cwd), bash_or_sh(env)
            attempt.start(environment.Command(program, ["on_end", "-c", task_shell.checked(script, program)], shell))
            attempt.wait(_ON_END_TIMEOUT)
            if attempt.exit_code is None:
                attempt.say(f"on_end took over {_ON_END_TIMEOUT:.0f} s, and was ended")
            elif attempt.exit_code:
                attempt.say(f"on_end exited with code {attempt.exit_code}")
        except Exception as error:
            attempt.say(f"on_end did not start: {explain(error)}")
        self._close(attempt, verdict["attempt"], lambda: 2.0)

    def stacks(self) -> list[Stack]:
        return stacks.capture(
            self._params["name"], processes.find(self.marker, os.getpid()), self._stacks_file, self._cwd
        )

    def _reopen(self, number: int) -> Attempt:
        attempt = self.open(number)
        with contextlib.suppress(OSError):  # only the layout of the log depends on it
            attempt.log.end_line()  # the job may have left a progress bar
        return attempt

    def _build(self, plan: AttemptPlan) -> None:
        self._command = environment.build(self._spec, self._params, plan, self._cwd, self.marker, self._stacks_file)
        self._is_prepared = True

    def _start(self, attempt: Attempt, plan: AttemptPlan) -> Outcome | None:
        try:
            if after := plan["after"]:
                attempt.say(f"attempt {plan['attempt']} begins; the last ended on {after['node']}: {after['message']}")
                self._build(plan)
            if failure := self._restore(attempt, plan):
                return failure
            if not attempt.wait(0):  # it may have been halted meanwhile
                attempt.start(self._command)
        except Exception as error:
            message = f"{self._spec['command'][0]} did not start: {explain(_of_exec(error, self._command.program))}"
            attempt.say(message)
            return outcome(
                127 if _is_missing(error, self._command.program) else 125, None, fault("setup", "start", message)
            )
        return None

    def _restore(self, attempt: Attempt, plan: AttemptPlan) -> Outcome | None:
        def halted() -> HaltReason | None:
            self.restoring_at = time.monotonic()
            return attempt.wait(0)

        try:
            if self.checkpoints:
                self.checkpoints.notices.write_to(attempt.say)
                self.checkpoints.restore(plan, halted)
        except Exception as error:
            message = f"the checkpoints could not be restored: {explain(error)}"
            attempt.say(message)
            return outcome(125, None, fault("setup", "checkpoints", message))
        return None

    def _close(self, attempt: Attempt, number: int, grace: Callable[[], float]) -> bool:
        """Return whether some process outlasted the grace period."""
        if self.checkpoints:
            self.checkpoints.notices.write_to(None)
        began = time.monotonic()
        attempt.end(lambda: began + grace())
        self.log_sizes.update(attempt.log_sizes(number))
        return time.monotonic() >= began + grace()


def _is_missing(error: Exception, program: str) -> bool:
    if isinstance(error, AgentError):
        return error.code == "127"
    return isinstance(error, FileNotFoundError) and error.filename == program


def _of_exec(error: Exception, program: str) -> Exception:
    """Add a next step to an error from exec, since the system's message seldom says what to do."""
    if isinstance(error, OSError) and error.filename == program and error.errno in _EXEC_REMEDIES:
        return AgentError(os.strerror(error.errno), _EXEC_REMEDIES[error.errno])
    return error
