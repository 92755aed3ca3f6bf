"""Making generations while an attempt runs, and making them safe. Rank 0's supervisor does this.

One generation is made at a time, so a script that saves faster than the link can carry has some saves skipped. The
last safe generation is kept until the next is safe. No member but the first few gets the list of all files.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from typing import Any, Iterable, Mapping

from spin_agent.jobs.checkpoints import generation, names
from spin_agent.jobs.checkpoints.calls import CANCELLED, Calls, Check, Reply, cancelled
from spin_agent.jobs.checkpoints.capture import CHANGED
from spin_agent.jobs.checkpoints.fetch import MISSING
from spin_agent.jobs.checkpoints.generation import File, Generation
from spin_agent.jobs.checkpoints.judge import Activity, Counts, Judge
from spin_agent.jobs.checkpoints.notices import Notices
from spin_agent.jobs.checkpoints.restore import Restored
from spin_agent.jobs.troubles import explain
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import AttemptPlan, Spec
from spin_agent.shared.rpc import in_background

_RECORDERS = 3  # members that record each generation
_QUIET, _LONGEST_WAIT = 0.05, 0.1  # a pause lets a save's last renames and deletions into it
_LOGS_ALONE, _LOGS_AMONG_SAVES = 5.0, 60.0  # seconds between generations in which only logs have changed
_RETRY = 10.0
_OVERDUE = 60.0  # seconds after which the user is told that a save is not safe yet
_OVERTAKEN = 10.0  # the same, if the script has saved again meanwhile
_TRIES_BEFORE_TELLING = 3


class Leader:
    def __init__(self, spec: Spec, plan: AttemptPlan, calls: Calls, notices: Notices, restored: Restored) -> None:
        self.turn = plan["attempt"]
        self._spec, self._ranks, self._calls, self._notices = spec, plan["ranks"], calls, notices
        self._disks = {member: restored.disks.get(member, member) for member in (*self._ranks, *spec["members"])}
        now = time.monotonic()
        self._news = threading.Condition()
        self._judge = Judge(
            len(self._ranks), now, _earlier_counts(restored.generation, len(self._ranks)), self.turn > 0
        )
        self._heard_at = self._captured_at = now
        self._changed_at: float | None = None  # the first change that no generation has
        self._capture_at = self._copy_at = 0.0
        self._failed_captures = 0
        # The newest generation; the newest that is not tentative; the newest that is copied; and the last safe one.
        self._current = self._usable = restored.generation
        self._copied: Generation | None = None
        self._safe = restored.safe
        self._recorded: Generation | None = None
        self._failures: dict[str, AgentError] = {}  # why members could not hold the current generation
        self._holding = set(restored.disks)  # those that may have chunks to release
        self._deleted: set[str] = set()  # paths that have left the generations since the last safe one
        self._is_finishing = False
        self._thread = in_background(self._run)

    def hear(self, rank: int, activity: Activity) -> None:
        with self._news:
            now = time.monotonic()
            self._review(now)
            if activity["changes"] != self._judge.latest[rank]["changes"]:
                self._heard_at, self._changed_at = now, self._changed_at or now
            self._judge.hear(rank, activity)
            self._news.notify()

    def cancel(self) -> None:
        with self._news:
            self._is_finishing = True
            self._news.notify()

    def finish(self, check: Check) -> bool:
        """Record the last whole save, once the attempt's processes are gone. Return whether that is all they wrote."""
        self.cancel()
        self._thread.join()
        replies, absent = self._each(self._ranks, "activity", check)
        for rank, member in enumerate(self._ranks):
            if member in replies:
                self.hear(rank, replies[member]["activity"])
        with self._news:
            latest = dict(self._judge.latest)
            if not self._judge.is_contradicted():
                self._usable = self._current
            # An absent rank that has ever written may have written its part of one more save.
            is_whole = all(
                not latest[rank]["writes"] if member in absent else latest[rank]["ending"]
                for rank, member in enumerate(self._ranks)
            ) and not self._judge.obstacle(latest, time.monotonic())
            if is_whole:
                self._judge.accept(latest, time.monotonic())
        # With --keep-going, the nodes' results do not depend on each other.
        done = [member for rank, member in enumerate(self._ranks) if latest[rank]["ending"] == "well"]
        wholly = list(replies) if is_whole else done if self._spec["keep_going"] else []
        if wholly or self._usable is self._current:
            since = self._current.order
            captured, failed = self._calls.run_each(
                replies,
                "capture",
                check,
                lambda one: {"turn": self.turn, "since": since, "only_logs": one not in wholly},
            )
            if failed:
                self._notices.problem(self.turn, explain(next(iter(failed.values()))))
                is_whole = False
            else:
                self._usable = self._merged(captured)
        self._commit(self._usable, False, [member for member in self._recorders() if member not in absent], check)
        return is_whole

    def _run(self) -> None:
        while True:
            try:
                if self._await_work():
                    self._capture()
                self._make_safe()
            except Exception as error:
                if self._is_finishing:
                    return
                self._notices.problem(self.turn, explain(error))
                self._capture_at = self._copy_at = time.monotonic() + _RETRY

    def _check(self) -> None:
        if self._is_finishing:
            raise cancelled()

    def _review(self, now: float) -> None:
        if not (self._usable is self._current or self._judge.is_tentative(now) or self._judge.is_contradicted()):
            self._judge.confirm()
            self._usable = self._current

    def _await_work(self) -> bool:
        """Wait until there is a save to capture, and return True, or one to copy or record."""
        while True:
            with self._news:
                self._check()
                now, judge = time.monotonic(), self._judge
                self._review(now)
                log_interval = _LOGS_AMONG_SAVES if judge.has_seen_a_save() else _LOGS_ALONE
                has_logs = judge.has_changed("log_changes") and now >= self._captured_at + log_interval
                if judge.has_changed() or has_logs:
                    obstacle, waited = judge.obstacle(judge.latest, now), now - (self._changed_at or now)
                    is_quiet = now >= self._heard_at + _QUIET or waited >= _LONGEST_WAIT
                    if obstacle is None and is_quiet and now >= self._capture_at:
                        return True
                    if obstacle and waited >= _OVERDUE and now >= self._heard_at + _OVERDUE / 2:
                        self._notices.problem(self.turn, f"the newest is not whole: {obstacle}")
                is_unrecorded = self._usable is self._current and self._recorded is not self._current
                if now >= self._copy_at and (self._copied is not self._current or is_unrecorded):
                    return False
                if now >= self._heard_at + 1.0:
                    self._news.wait(0.5)
            time.sleep(_QUIET / 2)  # so that the reports of many ranks are judged together

    def _capture(self) -> None:
        began = time.monotonic()
        captured, failed = self._each(self._ranks, "capture", self._check, since=self._current.order, only_logs=False)
        now = time.monotonic()
        if error := next(iter(failed.values()), None):
            self._failed_captures += 1
            self._capture_at = now + (min(now - began, _RETRY) if error.code == CHANGED else 1.0)
            if self._failed_captures >= _TRIES_BEFORE_TELLING and now >= self._captured_at + _OVERTAKEN:
                self._notices.problem(self.turn, explain(error))
            return
        cut = {rank: captured[member]["activity"] for rank, member in enumerate(self._ranks)}
        for rank, activity in cut.items():
            self.hear(rank, activity)
        with self._news:
            if self._judge.obstacle(cut, now):  # the next save had begun on some rank
                return
            self._judge.accept(cut, began)
            self._changed_at = now if self._judge.has_changed() else None
            self._current, self._captured_at = self._merged(captured), now
            self._failed_captures, self._copy_at = 0, 0.0
            self._review(now)

    def _merged(self, captured: Mapping[str, Reply]) -> Generation:
        ranks = {member: rank for rank, member in enumerate(self._ranks)}
        changes = {ranks[member]: generation.load_changes(reply["changes"]) for member, reply in captured.items()}
        merged = generation.merge(self._current, changes)
        if not self._spec["keep_going"]:
            merged = generation.without_versions(merged, self._is_given_up)
        writes = [(*series, count) for series, count in self._judge.counts().items()]
        merged = self._notices.conflicts(merged)._replace(writes=writes)
        paths = set(self._current.files).union(*(change.written for change in changes.values()))
        self._deleted = (self._deleted | paths).difference(merged.files)
        has_only_logs = all(file.is_log for file in merged.versions())
        written = (file for change in changes.values() for file in change.written.values())
        times = [file.mtime for file in written if has_only_logs or not file.is_log]
        if not times:
            return merged
        return merged._replace(time=min(max(max(times) / 1e9, merged.time or 0.0), time.time()))  # clocks differ

    def _is_given_up(self, path: str, rank: int) -> bool:
        return self._judge.has_given_up(rank, names.series(self._current.roots, path))

    def _make_safe(self) -> None:
        if time.monotonic() < self._copy_at:
            return
        if self._copied is not self._current:
            placed = self._copy(self._current)
            with self._news:
                self._usable = placed if self._usable is self._current else self._usable
                self._current = self._copied = placed
        if self._usable is self._current and self._recorded is not self._current:
            self._record(self._current)

    def _copy(self, save: Generation) -> Generation:
        """Have two disks store each file. A member that cannot is replaced by the next."""
        began, self._failures = time.monotonic(), {}

        def check() -> None:
            self._check()
            if time.monotonic() - began >= (_OVERTAKEN if self._judge.has_changed() else _OVERDUE):
                self._notices.problem(self.turn, "the network is still carrying an earlier one")

        keep = [one.order for one in (self._safe, self._recorded, self._usable) if one]
        while disks := self._able_to_hold():
            placed = generation.place(save, disks)
            shares: dict[str, list[tuple[str, File]]] = collections.defaultdict(list)
            for path, versions in placed.files.items():
                for rank, file in versions.items():
                    sources = list(dict.fromkeys([*save.files[path][rank].holders, *file.holders, self._calls.me]))
                    for holder in file.holders:
                        shares[holder].append((path, file._replace(holders=sources)))

            def arguments(holder: str, shares: Mapping[str, list[tuple[str, File]]] = shares) -> dict[str, Any]:
                contacts = self._calls.contacts_of({source for _, file in shares[holder] for source in file.holders})
                return {
                    "turn": self.turn,
                    "order": save.order,
                    "files": shares[holder],
                    "keep": keep,
                    "contacts": contacts,
                }

            self._holding.update(shares)
            _, failed = self._calls.run_each(shares, "hold", check, arguments)
            if not failed:
                return placed
            if all(
                error.code in (MISSING, CANCELLED) for error in failed.values()
            ):  # another holder would do no better
                raise next(iter(failed.values()))
            self._failures.update({member: error for member, error in failed.items() if error.code != MISSING})
        return save

    def _able_to_hold(self) -> dict[str, str]:
        """Spares come and go, so they hold copies only if the ranks have no two disks between them."""
        able = {member: disk for member, disk in self._disks.items() if member not in self._failures}
        ranks = {member: able[member] for member in self._ranks if member in able}
        return ranks if len(set(ranks.values())) > 1 else able

    def _recorders(self) -> list[str]:
        first_on_disk = {disk: member for member, disk in reversed(list(self._able_to_hold().items()))}
        on_their_disks = [member for member in self._disks if first_on_disk.get(self._disks[member]) == member]
        return list(dict.fromkeys([self._calls.me, *on_their_disks[:_RECORDERS]]))

    def _record(self, save: Generation) -> None:
        copies = save.copies() if self._able_to_hold() else 0
        # One copy is better than none, but must not take the place of a save that has two.
        is_safe = copies > 1 or not save.files or (copies == 1 and not (self._safe and self._safe.copies() > 1))
        recorders = self._commit(save, is_safe, self._recorders(), self._check)
        copies = min(copies, len({self._disks[member] for member in recorders}))
        self._recorded = save
        if is_safe and (copies == save.copies() or not save.files):
            self._safe = save
            self._notices.saved(self.turn, save, copies)
            self._each(self._holding, "release", self._check, safe=save.order, deleted=sorted(self._deleted))
            self._deleted = set()
            self._holding = {holder for file in save.versions() for holder in file.holders} | set(self._ranks)
        if copies > 1 or not save.files:
            self._notices.problem(self.turn, None)
        elif self._failures:
            self._notices.problem(self.turn, explain(next(iter(self._failures.values()))))
            self._copied = self._recorded = None
            self._copy_at = time.monotonic() + _RETRY
        else:
            self._notices.problem(self.turn, "the job has no second disk to copy them to. Add a spare.")
        for member in recorders[1:]:
            with contextlib.suppress(AgentError):
                self._calls.ask(member, "summary", summary=self._notices.summary)

    def _commit(self, save: Generation, is_safe: bool, members: Iterable[str], check: Check) -> list[str]:
        recorded, failed = self._each(members, "commit", check, wanted=save._asdict(), is_safe=is_safe)
        self._failures.update(failed)
        return list(recorded)

    def _each(
        self, members: Iterable[str], name: str, check: Check, **arguments: Any
    ) -> tuple[dict[str, Reply], dict[str, AgentError]]:
        return self._calls.run_each(members, name, check, lambda _: {"turn": self.turn, **arguments})


def _earlier_counts(restored: Generation, size: int) -> Counts:
    """Those of the series that still have files, on ranks that there still are."""
    present = {names.series(restored.roots, path) for path in restored.files}
    return {(rank, name): count for rank, name, count in restored.writes if rank < size and name in present}
