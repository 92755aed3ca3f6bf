"""Why an attempt failed on this node, from what its workers report through worker/failures.py, or else from its log."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, Sequence, Tuple

from spin_agent.jobs.output import diagnosis, symptoms
from spin_agent.jobs.output.endings import Ending, explain
from spin_agent.jobs.run import launcher_watch
from spin_agent.jobs.run.environment import Command
from spin_agent.jobs.run.stderr_tails import FileTail, PipeTail
from spin_agent.jobs.run.workers import Message, Worker, Workers
from spin_agent.jobs.troubles import Troubles
from spin_agent.shared.jobs import Fault, fault
from spin_agent.shared.rpc import in_background
from spin_agent.system import processes

Pieces = Sequence[Tuple[float, bytes]]

LAST_WORDS = 5.0  # seconds before the end in which an error counts; the program survived an earlier one
_UNWATCHED = "its launcher could not be watched"
_FROM_BEING_ENDED = (1, -signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGABRT)  # exit codes
_SHORTEST_KILL = 25.0  # torchrun kills a worker that ignores TERM after 30 s


class _Record:
    """What is known of one process."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.traceback = self.dump = ""
        self.code: int | None = None
        self.stderr: FileTail | PipeTail | None = None
        self.failed_at: float | None = None
        self.was_ended = False  # by its launcher, after another had failed

    @property
    def is_rank(self) -> bool:
        return self.worker.source != "alone" and not self.worker.is_launcher

    def read_dump(self) -> None:
        with contextlib.suppress(OSError), open(self.worker.private_path("crash"), errors="replace") as file:
            if not self.was_ended and (dump := file.read(1 << 20)):
                self.dump, self.failed_at = dump, self.failed_at or time.monotonic()


class Failures:
    def __init__(
        self,
        workers: Workers,
        recent: Callable[[int | None], Pieces],
        mask: Callable[[str], str],
        on_failing: Callable[[], object],
        troubles: Troubles,
    ) -> None:
        """`on_failing` is called when a worker has failed and the command is sure to follow."""
        self.before_ending: Callable[[], object] = lambda: None  # torchrun waits for it before it ends its workers
        self._recent, self._mask, self._on_failing, self._troubles = recent, mask, on_failing, troubles
        self._records: dict[Worker, _Record] = {}
        self._command: tuple[Command, int] | None = None
        self._ending_since = self._noticed_at = float("-inf")
        self._is_over = False
        for kind, handler in {
            "register": self._registered,
            "gone": self._gone,
            "exception": self._raised,
            "child-failed": self._child_failed,
            "stderr-file": self._stderr_is_a_file,
            "stderr-pipe": self._stderr_is_a_pipe,
            "workers-failed": self._workers_failed,
            "workers-ended": self._workers_ended,
        }.items():
            workers.on(kind, handler)

    def watch(self, command: Command, pid: int) -> None:
        self._command = command, pid

    def read(self, output: bytes) -> None:
        """Notice a failure in the output of a torchrun that has no hook."""
        with self._troubles.noting(_UNWATCHED):
            if diagnosis.is_ending_workers(output) and time.monotonic() > self._noticed_at + LAST_WORDS:
                self._noticed_at = time.monotonic()
                in_background(self._tell_if_final, None)

    # Messages from workers.

    def _registered(self, worker: Worker, _: Message) -> None:
        """Forget what the job has survived: an earlier holder of this rank, and helpers that ended a while ago."""

        def is_past(old: _Record) -> bool:
            if old.worker is worker or old.worker.gone_at is None:
                return False
            is_replaced = worker.is_launcher or (worker.source != "alone" and worker.rank == old.worker.rank)
            is_helper = not old.is_rank and not old.worker.is_launcher
            return is_replaced or (is_helper and old.worker.gone_at < worker.registered_at - LAST_WORDS)

        kept = {known: record for known, record in self._records.items() if not is_past(record)}
        self._records = {**kept, worker: kept.get(worker) or _Record(worker)}

    def _gone(self, worker: Worker, _: Message) -> None:
        self._records[worker].read_dump()
        if not any(other.pid == worker.pid and other.gone_at is None for other in self._records):  # else it exec'd
            with contextlib.suppress(OSError):
                os.unlink(worker.private_path("crash"))

    def _raised(self, worker: Worker, message: Message) -> None:
        record = self._records[worker]
        if not record.was_ended:
            record.traceback, record.failed_at = message.fields["traceback"], message.at

    def _child_failed(self, parent: Worker, message: Message) -> None:
        """torch.multiprocessing.spawn catches its children's exceptions, and then ends the other children."""
        child = next((worker for worker in self._records if worker.pid == message.fields["child"]), parent)
        record = self._records[child]
        record.code = message.fields["code"]
        record.traceback = message.fields["traceback"].partition("error:\n")[2] if record.code is None else ""
        record.failed_at = record.failed_at or child.gone_at or message.at

    def _stderr_is_a_file(self, worker: Worker, message: Message) -> None:
        self._records[worker].stderr = FileTail(**message.fields)

    def _stderr_is_a_pipe(self, worker: Worker, message: Message) -> None:
        self._records[worker].stderr = PipeTail(*message.descriptors)

    def _workers_failed(self, launcher: Worker, message: Message) -> None:
        self._ending_since = self._noticed_at = message.at
        self._note_codes(message.fields["codes"], message.at)
        for record in self._records.values():
            record.read_dump()
            record.was_ended = record.is_rank and record.failed_at is None and record.worker.gone_at is None
        in_background(self._release_launcher, launcher.pid, message)

    def _workers_ended(self, _: Worker, message: Message) -> None:
        """A worker that is killed can take longer to exit than its victims, so the launcher may see it only now."""
        grace = float(self._command[0].shell.env.get("PET_SHUTDOWN_TIMEOUT", 30)) if self._command else 30.0
        if message.at < self._ending_since + min(grace, _SHORTEST_KILL):
            codes = {rank: code for rank, code in message.fields["codes"].items() if code not in _FROM_BEING_ENDED}
            self._note_codes(codes, self._ending_since)

    def _note_codes(self, codes: dict[int, int], at: float) -> None:
        for record in self._records.values():
            if record.is_rank and record.worker.rank in codes:
                record.code = diagnosis.as_returncode(codes[record.worker.rank])
                record.failed_at = record.failed_at or min(record.worker.gone_at or at, at)

    def _release_launcher(self, pid: int, message: Message) -> None:
        with self._troubles.noting(_UNWATCHED):
            if not self._is_over:
                self.before_ending()
        if not message.fields["restarts"]:
            self._tell_if_final(pid)
        os.close(*message.descriptors)

    def _tell_if_final(self, launcher: int | None) -> None:
        with self._troubles.noting(_UNWATCHED):
            if self._command and not self._is_over:
                (_, argv, shell, *_), pid = self._command
                marker = shell.env[processes.MARKER]
                if diagnosis.fails_with_a_worker(argv, shell.env) or launcher_watch.will_fail_the_job(
                    launcher, pid, marker
                ):
                    self._on_failing()

    # The conclusion.

    def diagnose(self, output: Pieces, exit_code: int | None, oom_killed: bool) -> tuple[Fault | None, float | None]:
        """The fault, and when it began if that is known. `exit_code` is None if Spin is halting the command."""
        self._is_over = True
        if exit_code == 0:
            return None, None
        with self._troubles.noting("its output could not be searched for the cause"):
            found, when = self._reported(exit_code, oom_killed) or self._logged(output, exit_code, oom_killed)
            if found and found.get("timed_out") and any(record.is_rank for record in self._records.values()):
                found["unaffected"] = [one.worker.rank for one in self._records.values() if self._is_unaffected(one)]
            return found, when
        return fault("exit", "exit", f"exited with code {exit_code}") if exit_code else None, None

    def _reported(self, exit_code: int | None, oom_killed: bool) -> tuple[Fault, float | None] | None:
        for record in self._records.values():
            record.read_dump()
        failed = [record for record in self._records.values() if record.failed_at and self._counts(record, exit_code)]
        newest = max((record.worker.registered_at for record in failed), default=0.0)
        failed = [record for record in failed if self._last_seen(record) >= newest]  # the script survived the others
        failed.sort(key=lambda record: (not record.is_rank, record.failed_at))
        faults = [explain(self._ending(record), self._project(), oom_killed) for record in failed]
        if (found := diagnosis.first_fault(faults)) is None:
            return None
        record = failed[faults.index(found)]
        if found["message"].startswith("torch.distributed.elastic.multiprocessing.api.SignalException"):
            return None  # the launcher was signalled, and its log says how
        found["worker_exit_code"] = (found["worker_exit_code"] or 1) if record.is_rank else None
        return found, record.failed_at

    def _counts(self, record: _Record, exit_code: int | None) -> bool:
        """Whether the failure can be why the command ended. A script may have gone on to fail otherwise."""
        is_recent = self._last_seen(record) > time.monotonic() - LAST_WORDS
        is_passed_on = exit_code == 1 or bool(record.dump and (diagnosis.as_returncode(exit_code) or 0) < 0)
        if record.is_rank or record.worker.is_launcher:
            return is_recent or is_passed_on
        is_last = all(other.registered_at <= self._last_seen(record) for other in self._records)
        was_killed = (diagnosis.as_returncode(exit_code) or 0) < 0 and exit_code != 128 + signal.SIGABRT
        return is_recent and (is_passed_on or (is_last and not was_killed))

    def _last_seen(self, record: _Record) -> float:
        """When the process ended, or the launcher that started it."""
        now, started = time.monotonic(), record.worker.registered_at
        launchers = [one for one in self._records if one.is_launcher and one.registered_at <= started]
        return max(worker.gone_at or now for worker in (record.worker, *launchers))

    def _logged(self, output: Pieces, exit_code: int | None, oom_killed: bool) -> tuple[Fault | None, float | None]:
        text = _text(output)
        last = max(self._records.values(), key=lambda record: record.worker.gone_at or 0, default=None)
        if last and last.stderr and not last.is_rank and (last.worker.gone_at or 0) > time.monotonic() - 1:
            text += self._mask(last.stderr.read().decode(errors="replace"))  # it may have printed a caught exception
        found = diagnosis.diagnose(text, exit_code, oom_killed, self._project())
        if found and found["detail"] in ("exception", "cuda-oom"):
            start = found["message"][:40].encode()
            return found, next((at for at, data in reversed(output) if start in data), None)
        return found, None

    def _ending(self, record: _Record) -> Ending:
        traceback, dump = (diagnosis.plain_lines(self._mask(text)) for text in (record.traceback, record.dump))
        return Ending(
            record.worker.rank if record.is_rank else None, record.code, self._output(record), traceback, dump
        )

    def _output(self, record: _Record) -> list[str]:
        worker = record.worker
        if record.stderr:
            text = self._mask(record.stderr.read().decode(errors="replace"))
        elif record.is_rank and any(self._recent(other.rank) for other in self._records if other.source != "alone"):
            text = _text(self._recent(worker.rank))
        else:  # the ranks' output is merged, as in a pipe to `tee`
            text = _text(self._recent(None))
        return diagnosis.lines_of(worker.rank if record.is_rank else None, text)

    def _is_unaffected(self, record: _Record) -> bool:
        is_running = record.was_ended or record.worker.gone_at is None
        if not record.is_rank or not is_running or record.failed_at:
            return False
        return not symptoms.is_timeout("\n".join(self._output(record)[-100:]))

    def _project(self) -> str:
        return self._command[0].shell.env.get("SPIN_WORKSPACE", "") if self._command else ""


def last_words(output: Pieces) -> Pieces:
    """What a command that is being halted printed last. A later note of Spin's does not show that it went on."""
    own = (at for at, data in output if not all(line.startswith(b"spin: ") for line in data.splitlines()))
    last = max(own, default=float("-inf"))
    return [(at, data) for at, data in output if at >= last - LAST_WORDS]


def _text(pieces: Pieces) -> str:
    return b"".join(data for _, data in pieces)[-(256 << 10) :].decode(errors="replace")
