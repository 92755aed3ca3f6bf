"""Giving every node the same whole save: before an attempt, led by its rank 0, and at the end, led by the decider.

finish      the last attempt's leader, if it is still there, records that attempt's last whole save
survey      each member says which generations it has recorded, and whose disk it shares
inventory   only when the job has no generation yet: each rank says what it has under the paths
stage       each rank fetches what it lacks. If some of that cannot be had, the next older generation is tried,
            but never one older than the last that was safe
apply       each rank moves the files into place
"""

from __future__ import annotations

import os
import time
from typing import Any, Iterable, Mapping, NamedTuple

from spin_agent.jobs.checkpoints import generation, inventory
from spin_agent.jobs.checkpoints.calls import CANCELLED, UNREACHABLE, Calls, Check, Reply
from spin_agent.jobs.checkpoints.fetch import MISSING
from spin_agent.jobs.checkpoints.generation import Generation, Order
from spin_agent.jobs.checkpoints.notices import Notices
from spin_agent.jobs.checkpoints.tree import outermost
from spin_agent.shared import manifest
from spin_agent.shared.errors import AgentError
from spin_agent.shared.jobs import Spec

_DIRECT = 4  # this many ranks fetch from the holders, and each relays to two more
_PAUSE = 1.0
_AFRESH = "Resume with --from, which also asks the earlier job's nodes, or delete the paths to start afresh."


class Restored(NamedTuple):
    generation: Generation
    safe: Generation | None  # the last safe one, which must be kept until this one is safe
    disks: dict[str, str]  # for each member that answered, a name for its disk


class _Recorded(NamedTuple):
    order: Order
    job: str
    member: str
    which: str


class Restore:
    def __init__(self, spec: Spec, ranks: list[str], turn: int, calls: Calls, notices: Notices, check: Check) -> None:
        self.present: list[str] = []
        self._spec, self._ranks, self._turn = spec, ranks, turn
        self._calls, self._notices, self._check = calls, notices, check
        self._needed = set(ranks)  # those without which it cannot go on
        self._surveys: dict[str, Reply] = {}

    def before_attempt(self) -> Restored | None:
        """Return None if all members share their disk. Wait for a node that has the save, but not for ever."""
        deadline, has_told = time.monotonic() + self._spec["silence_limit"], False
        while True:
            try:
                self._finish_last_attempt()
                return self._restore(self._ranks, was_interrupted=self._turn > 0, is_final=False)
            except AgentError as error:
                if error.code == MISSING and self._turn == 0:
                    raise AgentError(f"an earlier job's last save cannot be had: {error.cause}", _AFRESH) from None
                if error.code not in (MISSING, UNREACHABLE, CANCELLED) or time.monotonic() >= deadline:
                    raise
                self._check()
                if not has_told:
                    self._notices.say(f"waiting to restore the checkpoints: {error.cause}")
                    has_told = True
            time.sleep(_PAUSE)

    def at_the_end(self, has_succeeded: bool) -> None:
        self._needed = set()
        is_whole = self._finish_last_attempt()
        if has_succeeded and is_whole is False:  # an older save must not take the place of the job's results
            raise AgentError("the last save could not be collected from all nodes")
        self._restore(
            self.present, was_interrupted=not has_succeeded, is_final=True, lacks_results=has_succeeded and not is_whole
        )

    def _finish_last_attempt(self) -> bool | None:
        """Return whether all that the attempt wrote is recorded, or None if nobody led it who still answers."""
        replies = self._each(self._spec["members"], "finish")
        self.present = list(replies)
        for reply in replies.values():
            self._notices.hear(reply["summary"])
            for line in reply["lines"]:
                self._notices.say(line)
        return next((reply["is_whole"] for reply in replies.values() if reply["turn"] == self._turn - 1), None)

    def _restore(
        self, receivers: list[str], was_interrupted: bool, is_final: bool, lacks_results: bool = False
    ) -> Restored | None:
        token, ranks = os.urandom(4).hex(), set(self._ranks)
        # The first to be asked on a disk writes it for all, so that must be a rank.
        self._surveys = self._each([one for one in self.present if one in ranks], "survey", token=token)
        self._surveys.update(self._each([one for one in self.present if one not in ranks], "survey", token=token))
        self.present = list(self._surveys)
        recorded = [
            _Recorded((order[0], order[1]), job, member, which)
            for member, survey in self._surveys.items()
            for which, (order, job) in survey["records"].items()
        ]
        own = [record for record in recorded if record.job == self._spec["id"]]
        roots = None if own else self._roots_on_separate_disks()
        if roots == []:
            self._each(self.present, "retire", keeps_record=False)
            self._notices.update(self._turn, shared=True, merged=is_final)
            return None
        self._notices.update(self._turn, shared=False)
        if is_final and (lacks_results or not own):
            raise AgentError("no node that answers knows its last save")

        epoch = max([time.time_ns() // 1_000_000, *(record.order[0] + 1 for record in recorded)])
        # What the controller has brought from other nodes is newer than anything recorded here.
        left, safe = self._candidates(own or recorded, bool(own)) if own or not self._spec["carried"] else ([], None)
        receivers = [member for member in receivers if member in self._surveys]
        while True:
            base = self._load(left.pop()) if left else None
            chosen = base if base and roots is None else self._with_inventories(base, roots or [])
            wanted = generation.for_new_attempt(chosen, epoch)
            try:
                staged = self._stage(receivers, wanted, chosen.order)
                break
            except AgentError as error:
                if error.code != MISSING or not left:
                    raise

        applied = self._each(staged, "apply", was_interrupted=was_interrupted, is_final=is_final)
        self._tell(wanted, applied, is_final)
        disks = {member: "/".join(one["disks"][root] for root in wanted.roots) for member, one in self._surveys.items()}
        if is_final:
            self._conclude(wanted, list(applied), disks)
        return Restored(wanted, safe, disks)

    def _candidates(self, recorded: list[_Recorded], are_own: bool) -> tuple[list[_Recorded], Generation | None]:
        """Return the generations that may be restored, oldest first, and the last safe one."""
        safe = max((record for record in recorded if record.which == "safe"), default=None)
        floors = [tuple(survey["floor"]) for survey in self._surveys.values() if survey["floor"]]
        floor = max([*floors, safe.order if safe else (0, 0)])
        candidates = {record.order: record for record in sorted(recorded) if record.order >= floor}
        summary = self._notices.summary
        if (are_own and not candidates) or (not are_own and summary and summary["number"]):
            raise AgentError("no node that answers has the record of the last safe save", code=MISSING)
        if floors and not candidates:
            self._notices.say("an earlier job's last safe save is on other nodes; starting from what these nodes have")
        return list(candidates.values()), self._load(safe) if safe else None

    def _roots_on_separate_disks(self) -> list[str]:
        owners = [survey["disks"] for survey in self._surveys.values()]
        roots = outermost(self._spec["checkpoints"])
        return [root for root in roots if len(owners) == 1 or len({one[root] for one in owners}) > 1]

    def _load(self, record: _Recorded) -> Generation:
        reply = self._calls.run(record.member, "generation", self._check, turn=self._turn, which=record.which)
        return generation.load(reply["generation"])

    def _with_inventories(self, base: Generation | None, roots: list[str]) -> Generation:
        """The job's first generation: an earlier job's last, if any, with all that the ranks have besides."""
        epoch = base.order[0] if base else None
        base = base or Generation((0, 0), "", roots, None, {}, [])
        files = {path: versions for path, versions in base.files.items() if manifest.is_within(path, roots)}
        base = base._replace(job=self._spec["id"], roots=roots, files=files, told=[])

        def arguments(member: str) -> dict[str, Any]:
            return {"roots": self._written_by(member, roots), "epoch": epoch}

        replies = self._each(self._ranks, "inventory", arguments)
        changes = {rank: generation.load_changes(replies[one]["changes"]) for rank, one in enumerate(self._ranks)}
        pushed = {rank: set(replies[one]["pushed"]) for rank, one in enumerate(self._ranks)}
        merged = generation.merge(base, inventory.without_stale_copies(changes, pushed))
        newest = max((file.mtime / 1e9 for file in merged.versions()), default=None)
        order = merged.order if merged.files and merged.files != base.files else base.order
        return self._notices.conflicts(merged._replace(order=order, time=newest))

    def _written_by(self, member: str, roots: Iterable[str]) -> list[str]:
        return [root for root in roots if self._surveys[member]["disks"][root] == member]

    def _stage(self, receivers: list[str], wanted: Generation, descends_from: Order) -> list[str]:
        ranks = {member: rank for rank, member in enumerate(self._ranks)}
        positions = {member: position for position, member in enumerate(receivers)}
        common = {
            "wanted": wanted._asdict(),
            "descends_from": descends_from,
            "contacts": self._calls.contacts_of(self.present) if wanted.files else {},
        }

        def arguments(member: str) -> dict[str, Any]:
            relay = receivers[(positions[member] - _DIRECT) // 2] if positions[member] >= _DIRECT else None
            return {
                **common,
                "rank": ranks.get(member),
                "roots": self._written_by(member, wanted.roots),
                "relay": relay,
            }

        return list(self._each(receivers, "stage", arguments))

    def _tell(self, wanted: Generation, applied: Mapping[str, Reply], is_final: bool) -> None:
        say, count = self._notices.say, len(wanted.files)
        if displaced := [member for member, reply in applied.items() if reply["moved"]]:
            reply, others = applied[displaced[0]], len(displaced) - 1
            what = reply["first"][0] + (f" and {reply['moved'] - 1} more" if reply["moved"] > 1 else "")
            also = f"; {others} more node{'s' * (others > 1)} did the same" if others else ""
            say(f"{displaced[0]} moved what is not part of the last whole save ({what}) to {reply['aside']}{also}")
        if not is_final and count and (self._turn or any(reply["installed"] for reply in applied.values())):
            when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(wanted.time))
            say(f"every node has the save of {when} ({count} file{'s' * (count > 1)})")
        elif not is_final and self._turn:
            say("no whole save was made yet, so this attempt starts without one")

    def _conclude(self, wanted: Generation, applied: list[str], disks: Mapping[str, str]) -> None:
        """The stores are no longer needed if the files themselves are on all ranks."""
        copies = len({disks[member] for member in applied})
        is_merged = set(self._ranks) <= set(applied)
        self._notices.saved(self._turn, wanted, copies)
        self._notices.update(self._turn, merged=is_merged, **({"problem": None} if copies > 1 else {}))
        if is_merged or copies > 1:
            self._each(applied, "retire", keeps_record=True)

    def _each(self, members: Iterable[str], name: str, arguments: Any = None, **common: Any) -> dict[str, Reply]:
        """Run a task on the members. Raise if one fails that is needed, or if files cannot be had."""
        replies, failed = self._calls.run_each(
            members,
            name,
            self._check,
            lambda one: {"turn": self._turn, **common, **(arguments(one) if arguments else {})},
        )
        for member, error in failed.items():
            if member in self._needed or error.code == MISSING:
                raise error
            if member in self._ranks and error.code != UNREACHABLE:
                self._notices.say(f"the last save could not be put on {error.cause}. {error.next_step}".rstrip())
        return replies
