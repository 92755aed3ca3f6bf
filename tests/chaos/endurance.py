"""One job with restarts and checkpoints, under round after round of faults. It must finish, and lose nothing."""

import collections
import contextlib
import itertools
import json
import random
import time
from pathlib import Path
from typing import NamedTuple

from spin_agent.shared.saves import newest
from tests.chaos.outages import OUTAGES
from tests.chaos.results import Result, await_
from tests.jobs.support import kill
from tests.world import World

TARGETS = ("orphan", "overlap", "torn restore", "lost save", "needless restart", "stuck")
_TIMEOUT = 240.0
_LOOK_EVERY = 15.0  # seconds between the commands of a user who follows nothing, and waits for a node to rejoin


class Round(NamedTuple):
    faults: tuple[str, ...]  # one, or two at once
    downtime: float
    seed: int


class Scenario(NamedTuple):
    number: int
    ranks: int
    spares: int
    attached: bool  # whether `wait` stays with the job
    save_every: int  # steps
    rounds: tuple[Round, ...]
    warm: bool = False

    def trial(self, cluster):
        return Endurance(cluster, self)


class Entry(NamedTuple):
    time: float
    attempt: int
    node: str
    event: str
    value: str


class Endurance:
    def __init__(self, cluster, scenario):
        self.world = World(cluster, nodes=scenario.ranks + scenario.spares)
        self.folder = self.world.project.with_suffix(".ledgers")
        self.down = set()
        self._scenario = scenario
        self._follower = None
        self._next_look = 0.0
        self._read_up_to = collections.Counter()
        self._entries = []  # but for the signs of life
        self._spans = {}  # each attempt's first and last sign of life

    def run(self):
        """Yield each round's result. After a miss the job may be in no state for more."""
        try:
            for number, round_ in enumerate(self._scenario.rounds):
                misses, victims, seconds, takeover = {}, [], None, None
                try:
                    if number == 0:
                        self._start()
                    seconds, takeover = self._play(round_, victims, misses)
                    if number == len(self._scenario.rounds) - 1:
                        self._finish(misses)
                except (TimeoutError, AssertionError) as error:
                    misses["stuck"] = f"{error}\n{self._describe()}"
                scenario = self._scenario
                job = f"{scenario.ranks}+{scenario.spares} nodes, {'attached' if scenario.attached else 'detached'}"
                job += f", {sum(one.event == 'warm' for one in self._entries)} warm starts" * scenario.warm
                label = f"{scenario.number}.{number} on {', '.join(victims)} for {round_.downtime:g} s ({job})"
                yield Result(label, round_.faults, True, misses, seconds, takeover)
                if misses:
                    break
        finally:
            with contextlib.suppress(AssertionError):  # what was left behind has been counted
                if leftovers := self.world.supervisors():
                    kill(leftovers + self.world.job_processes())
                self.world.close()

    def _start(self):
        scenario, nodes = self._scenario, self.world.nodes
        self.folder.mkdir()
        self.world.write({"trainer.py": Path(__file__).with_name("trainer.py").read_text()})
        on_end = f"echo $SPIN_JOB_STATE >> {self.folder}/on_end"
        ranks, spares = nodes[: scenario.ranks], nodes[scenario.ranks :]
        self.world.configure(nodes=ranks, spares=spares, on_end=on_end, warm=scenario.warm)
        options = ["--all", "--push", "--restarts", "50", "--grace", "2", "--checkpoints", "ckpt"]
        self._job = self.world.detach(*options, "--", "python3", "trainer.py", self.folder, str(scenario.save_every))
        if scenario.attached:
            with (self.folder / "follower").open("w") as output:
                self._follower = self.world.start("wait", self._job, stdout=output, stderr=output)
        await_(lambda: self._is_healthy(0), "the job's first safe save", _TIMEOUT)

    def _play(self, round_, victims, misses):
        """Return the seconds from the mending until the job had a new safe save, and those that a takeover took."""
        chance, outages = random.Random(round_.seed), [OUTAGES[name] for name in round_.faults]
        attempt, ranks = self._attempt(), self._ranks()
        spares = [node for node in self.world.nodes if node not in ranks]
        struck = []
        time.sleep(chance.uniform(0, self._scenario.save_every / 10))
        safe, began, takeover = self._safe_step(), time.time(), None
        for outage in outages:
            among = {"rank": [chance.choice(ranks)], "spare": spares, "all": self.world.nodes}[outage.target]
            for node in among:
                outage.inject(self, node)
                struck.append((outage, node))
                victims.append(node)
            time.sleep(chance.uniform(0, 1))
        if any(outage.needs_takeover for outage in outages):
            await_(lambda: self._attempt() > attempt and self._ranks(), "a spare to take over", _TIMEOUT)
            takeover = self._spans[self._attempt()][0] - began
        elif any(outage.mend for outage in outages):
            time.sleep(round_.downtime)
        for outage, node in struck:
            if outage.mend:
                outage.mend(self, node)
        mended, self._next_look = time.time(), 0.0
        await_(lambda: self._is_healthy(mended), "the job to go on, with a new safe save", _TIMEOUT)
        for order in self.folder.glob("raise.*"):  # its worker was gone, and has not come back
            order.unlink(missing_ok=True)
        self._check(attempt, safe, misses)
        if self._attempt() > attempt and all(outage.is_harmless(self._scenario) for outage in outages):
            misses["needless restart"] = self._describe()
        return time.time() - mended, takeover

    def _check(self, attempt, safe, misses):
        """Look at the attempts after this one. `safe` is the step that was reported safe before they began."""
        later = [entry for entry in self._entries if entry.attempt > attempt]
        resumed = collections.defaultdict(list)
        for entry in later:
            if entry.event == "torn":
                misses["torn restore"] = f"{entry.node} in attempt {entry.attempt}: {entry.value}"
            elif entry.event == "resumed":
                resumed[entry.attempt].append(int(entry.value))
        for number, steps in resumed.items():
            if len(steps) > self._scenario.ranks:
                misses["overlap"] = f"attempt {number} had {len(steps)} ranks"
            if len(set(steps)) > 1:
                misses["torn restore"] = f"the ranks of attempt {number} resumed from steps {steps}"
            if min(steps) < safe:
                misses["lost save"] = f"step {safe} was safe, and attempt {number} resumed from {min(steps)}"
        for (first, (_, end)), (second, (start, _)) in itertools.pairwise(sorted(self._spans.items())):
            if end > start:
                misses["overlap"] = f"attempt {first} ran {end - start:.1f} s into attempt {second}"
        # A node that is fetching the job's code again has a process that belongs to no attempt.
        running = [one for one in self.world.job_processes() if "SPIN_ATTEMPT" in one.environ] if later else []
        if old := [one for one in running if int(one.environ["SPIN_ATTEMPT"]) <= attempt]:
            misses["orphan"] = str([process.cmdline for process in old])

    def _finish(self, misses):
        (self.folder / "finish").touch()
        await_(lambda: not self.world.supervisors(), "the supervisors to finish", _TIMEOUT)
        if orphans := self.world.job_processes():
            misses["orphan"] = str([process.cmdline for process in orphans])
        ended = time.time()
        self.world.spin("wait", self._job)
        time.sleep(1)  # a warm worker does not look like a job's process, but it would write to its ledger
        if self._spans[self._attempt()][1] > ended:
            misses["orphan"] = "a worker outlived the supervisors"
        assert self._follower is None or self._follower.wait(_TIMEOUT) == 0, "the follower saw no success"
        assert (calls := (self.folder / "on_end").read_text().split()) == ["succeeded"], f"on_end got {calls}"

    # What the job is doing. This is read from the disks, since asking Spin would help it along.

    def _is_healthy(self, since):
        """Whether every node is a member again, and the latest attempt has made a safe save since then."""
        if not self._follower and time.monotonic() > self._next_look:
            if not self._are_all_supervised():
                self.world.spin("jobs")
            self._next_look = time.monotonic() + _LOOK_EVERY
        states = self._states().values()
        assert not any(state["verdict"] for state in states), "the job has ended"
        saves, ranks = newest(state["saves"] for state in states), self._ranks()
        if not (ranks and saves and saves["copies"] > 1):
            return False
        is_new = (saves["time"] or 0) > max(since, self._spans[self._attempt()][0])
        return is_new and self._are_all_supervised() and all(self.world.job_processes(node) for node in ranks)

    def _are_all_supervised(self):
        return all(self.world.supervisors(node) for node in self.world.nodes)

    def _safe_step(self):
        saves = newest(state["saves"] for state in self._states().values())
        self._read_ledgers()
        return [int(one.value) for one in self._entries if one.event == "saved" and one.time < saves["time"] + 0.5][-1]

    def _attempt(self):
        self._read_ledgers()
        return max(self._spans, default=0)

    def _ranks(self):
        """Those of the latest attempt, once all have begun it."""
        attempt = self._attempt()
        ranks = sorted({one.node for one in self._entries if one.attempt == attempt and one.event == "resumed"})
        return ranks if len(ranks) >= self._scenario.ranks else None

    def _read_ledgers(self):
        new = []
        for path in self.folder.glob("*.ledger"):
            attempt, node, _ = path.name.split(".")
            with path.open() as ledger:
                ledger.seek(self._read_up_to[path])
                lines = ledger.read().split("\n")[:-1]
            self._read_up_to[path] += sum(len(line) + 1 for line in lines)
            for moment, event, value in (line.split(" ", 2) for line in lines):
                new.append(Entry(float(moment), int(attempt), node, event, value))
        for entry in sorted(new):
            first, last = self._spans.get(entry.attempt, (entry.time, entry.time))
            self._spans[entry.attempt] = (min(first, entry.time), max(last, entry.time))
        self._entries += [entry for entry in sorted(new) if entry.event != "alive"]

    def _states(self):
        states = {}
        for node in self.world.nodes:
            with contextlib.suppress(OSError):
                path = self.world.home(node) / f".local/state/spin/nodes/{node}/jobs/{self._job}/state.json"
                states[node] = json.loads(path.read_text())
        return states

    def _describe(self):
        lines = [f"    supervised: {[node for node in self.world.nodes if self.world.supervisors(node)]}"]
        for node, state in self._states().items():
            plan, verdict = state["plan"], state["verdict"] or {}
            cause = verdict.get("cause") or plan["after"] or {}
            lines.append(
                f"    {node}: attempt {plan['attempt']} on {plan['ranks']}, waits for {state['waiting_for']}, "
                f"verdict {verdict.get('state')}, last cause {cause.get('node')}: {cause.get('message')}, "
                f"saves {state['saves']}, troubles {state['troubles']}"
            )
        return "\n".join(lines)
