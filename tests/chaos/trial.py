"""One fault against a job that has no restarts, and the check of every target."""

import contextlib
import re
import time
from pathlib import Path
from typing import NamedTuple

from tests.chaos.faults import FAULTS
from tests.chaos.results import Result, await_
from tests.jobs.support import blamed, kill, lines_of
from tests.world import World

NODES = 4
TARGETS = ("orphan", "log line", "stuck", "wrong verdict")
_TIMEOUT = 120.0
_IN_FLIGHT = 1.0  # seconds; what was still in the pipe when a node lost power cannot have been stored


class Scenario(NamedTuple):
    number: int
    fault: str
    victim: str
    ddp: bool
    attached: bool  # whether `run` stays with the job
    after: float  # seconds from the first line to the fault

    def trial(self, cluster):
        return Trial(cluster, self)


class Trial:
    def __init__(self, cluster, scenario):
        self.world = World(cluster, nodes=NODES)
        self.victim = scenario.victim
        self.folder = self.world.project.with_suffix(".ledgers")
        self._scenario, self._fault = scenario, FAULTS[scenario.fault]
        self._followed = self.folder / "followed"
        self._follower = None
        self._misses = {}

    def run(self):
        seconds = float("nan")
        try:
            self._start()
            struck = time.monotonic()
            self._fault.inject(self)
            seconds = self._await_end() - struck
            self._fault.mend(self)
            self._check_verdict()
            self._check_logs(struck)
        except TimeoutError as error:
            self._misses["stuck"] = str(error)
        finally:
            with contextlib.suppress(AssertionError):  # what was left behind has been counted
                self.world.close()
        scenario = self._scenario
        job = f"{'DDP' if scenario.ddp else 'plain'}, {'attached' if scenario.attached else 'detached'}"
        label = f"{scenario.number} on {self.victim} ({job}, no restarts)"
        yield Result(label, (scenario.fault,), False, self._misses, seconds if self._fault.kind else None)

    def replace_controller(self):
        kill(self.world.cluster.processes("controller"))  # its warm connections too
        self._follow("logs", "--follow")

    def _start(self):
        self.folder.mkdir()
        self.world.configure(lost_after="12s")
        self.world.write({"workload.py": Path(__file__).with_name("workload.py").read_text()})
        launcher = ["torchrun"] if self._scenario.ddp else ["sh", "-c", 'python3 "$@"; exit', "sh"]
        arguments = ["--all", "--push", "--grace", "5", "--", *launcher, "workload.py", self.folder]
        if self._scenario.attached:
            self._follow("run", *arguments)
        else:
            self.world.detach(*arguments)
        _await(lambda: all(map(self._ledger, self.world.nodes)), "the job to start", 5 * _TIMEOUT)
        if self._follower:
            _await(lambda: "line 0" in self._followed.read_text(), "`run` to show a line")
        time.sleep(self._scenario.after)

    def _follow(self, *arguments):
        with self._followed.open("w") as stdout:
            self._follower = self.world.start(*arguments, stdout=stdout)

    def _await_end(self):
        """Spin is not asked: the nodes must manage by themselves."""
        if self._fault.kind is None:
            enough = len(self._ledger(self.victim)) + 20
            _await(lambda: len(self._ledger(self.victim)) >= enough, "the job to go on")
            (self.folder / "finish").touch()
        ended = None

        def is_over():
            nonlocal ended
            running = self.world.cluster.processes()
            if not any("SPIN_MARKER" in process.environ for process in running):
                ended = ended or time.monotonic()
            return (
                not any("jobs.supervise.watchdog" in " ".join(one.cmdline) for one in running)
                and not self.world.supervisors()
            )

        _await(is_over, "the supervisors to finish")
        if orphans := self.world.job_processes():
            self._misses["orphan"] = str([process.cmdline for process in orphans])
        if self._follower:
            _await(lambda: self._follower.poll() is not None, "the follower to exit")
        return ended or time.monotonic()

    def _check_verdict(self):
        def listing():
            found = self.world.json("jobs")
            return not found["unreachable"] and found["jobs"][0]["ended"] and found["jobs"]

        [info] = _await(listing, "every node to answer, and the job to be listed as over")
        code = self._fault.exit_codes[self._scenario.ddp]
        expected = (code, self._fault.kind and (self.victim, self._fault.kind))
        if (info["exit_code"], info["cause"] and blamed(info)) != expected:
            self._misses["wrong verdict"] = f"expected {expected}, not {info['exit_code']} and {info['cause']}"
        if self._follower:
            summary = self._follower.stderr.read()
            named = self._fault.kind is None or re.search(rf"^{self.victim}\b", summary, re.MULTILINE)
            if self._follower.returncode != code or not named:
                self._misses["wrong verdict"] = f"the follower exited with {self._follower.returncode}: {summary}"

    def _check_logs(self, struck):
        stored = self.world.spin("logs").stdout
        for node in self.world.nodes:
            ledger, kept = self._ledger(node), _numbers(node, stored)
            is_victim = node == self.victim
            due = [at for at in ledger if not (is_victim and self._fault.kills_the_logger and at > struck - _IN_FLIGHT)]
            # A worker may have been ended between printing a line and noting it.
            if kept != list(range(len(kept))) or not len(due) <= len(kept) <= len(ledger) + 1:
                self._misses["log line"] = f"{node} printed {len(ledger)} lines, and its log has {kept}"
            if self._follower:
                shown = _numbers(node, self._followed.read_text())
                if shown != (kept[: len(shown)] if is_victim and self._fault.kind == "node-lost" else kept):
                    self._misses["log line"] = f"{node}'s log has {len(kept)} lines, and the follower showed {shown}"

    def _ledger(self, node):
        path = self.folder / node
        return [float(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _numbers(node, output):
    return [int(line[5:]) for line in lines_of(node, output) if line.startswith("line ")]


def _await(condition, what, timeout=_TIMEOUT):
    return await_(condition, what, timeout)
