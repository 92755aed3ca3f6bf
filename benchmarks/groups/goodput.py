"""How much of its time a job spends on steps that it keeps, when something fails every two minutes."""

import contextlib
import itertools
import shlex
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.cluster import wait_until
from tests.jobs.support import kill

from ..lab import PROGRAMS, Lab
from ..registry import benchmark
from ..rows import Row

_PERIOD, _FAULTS = 120.0, 3
_OUTAGE, _REBOOT = 25.0, 10.0  # seconds
_SCRIPT, _VICTIM = "paced_ddp.py", "node1"
_RESTARTS = 100


class Job:
    """The script on two nodes."""

    def __init__(self, lab):
        self.lab, self.ledger = lab, lab.project.with_suffix(".ledger")
        shutil.copy(PROGRAMS / _SCRIPT, lab.project)
        self.ledger.touch()

    def steps(self):
        lines = self.ledger.read_text().split("\n")[:-1]
        return [(int(step), float(moment)) for step, moment in map(str.split, lines)]

    def kill_worker(self):
        running = [one for one in self.lab.cluster.processes(_VICTIM) if _SCRIPT in one.cmdline]
        if workers := [one for one in running if "RANK" in one.environ]:  # none if it has yet to recover
            kill(workers)

    def pull_cable(self):
        self.lab.cluster.cut(_VICTIM)
        time.sleep(_OUTAGE)
        self.lab.cluster.heal(_VICTIM)

    def reboot(self):
        self.lab.cluster.crash(_VICTIM)
        time.sleep(_REBOOT)
        self.lab.cluster.boot(_VICTIM)


class UnderSpin(Job):
    """Each node has its own disk. `wait` stays attached, and brings a rebooted node back."""

    def start(self):
        options = ["--all", "--push", "--restarts", str(_RESTARTS), "--checkpoints", "ckpt"]
        self._job = self.lab.detach(*options, "--", "torchrun", _SCRIPT, "ckpt/last.pt", self.ledger)
        self.lab.start("wait", self._job)

    def stop(self):
        self.lab.spin("stop", self._job, code=None)


class UnderTorchrun(Job):
    """The nodes share a disk. After a reboot torchrun is started again at once, as a service manager would."""

    def start(self):
        for node in self.lab.nodes:
            self._launch(node)

    def reboot(self):
        super().reboot()
        self._launch(_VICTIM)

    def stop(self):
        """Closing the cluster ends it."""

    def _launch(self, node):
        address, project = self.lab.cluster.address, self.lab.project
        command = [
            *("torchrun", "--nnodes=2", f"--max-restarts={_RESTARTS}", f"--local-addr={address(node)}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={address('node0')}:29400"),
            f"--rdzv-conf=is_host={int(node == 'node0')}",
            *(_SCRIPT, "ckpt/last.pt", str(self.ledger)),
        ]
        # With a shared store, restarted workers read the addresses of the dead ones, and fail again.
        variables = "GLOO_SOCKET_IFNAME=eth0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
        script = f"cd {shlex.quote(str(project))} && {variables} setsid -f {shlex.join(command)} >>{node}.log 2>&1"
        self.lab.program(["ssh", "-n", node, script])


MIXES = {
    "a worker is killed": ["kill_worker"],
    f"a reboot, a killed worker or a {_OUTAGE:g} s outage": ["reboot", "kill_worker", "pull_cable"],
}


@benchmark("faults", repeats=1)
def faults(settings):
    """The share of time on kept training steps, with a fault every 2 minutes, beside torchrun's --max-restarts."""
    count = max(_FAULTS // settings.shrink, 1)
    runs = [(kind, mix) for mix in MIXES for kind in (UnderSpin, UnderTorchrun)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(runs)) as pool:
        jobs = [kind(stack.enter_context(Lab.open(2))) for kind, _ in runs]
        for job in jobs:
            job.start()
            stack.callback(job.stop)
        for job in jobs:
            wait_until(lambda job=job: len(job.steps()) > 20 or time.sleep(1), "training to start", 300)
        # The jobs mostly sleep, so they run side by side. Their faults are staggered, so their restarts do not compete.
        offsets = [number * _PERIOD / (len(runs) + 1) for number in range(len(runs))]
        shares = list(pool.map(kept_share, jobs, [MIXES[mix] for _, mix in runs], offsets, itertools.repeat(count)))
    for mix, ours, theirs in zip(MIXES, shares[::2], shares[1::2], strict=True):
        against = "torchrun --max-restarts, shared disk"
        yield Row(f"time on kept steps, 2 nodes; every 2 minutes {mix}", "%", [ours], against, [theirs])


def kept_share(job, faults, offset, count):
    time.sleep(offset)
    before, began = job.steps(), time.monotonic()
    for number, fault in zip(range(1, count + 1), itertools.cycle(faults)):
        getattr(job, fault)()
        time.sleep(max(began + number * _PERIOD - time.monotonic(), 0))
    steps, elapsed = job.steps(), time.monotonic() - began
    step_seconds = statistics.median(second[1] - first[1] for first, second in itertools.pairwise(steps))
    kept = steps[-1][0] - before[-1][0]  # a step that was repeated counts once
    return 100 * kept * step_seconds / elapsed
