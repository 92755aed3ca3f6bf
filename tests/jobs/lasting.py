"""A job for the tests of outages, which shows what it has done without any help from `spinctl`."""

import json
import shutil

from tests.cluster import wait_until
from tests.jobs.support import SLEEP, start

QUICK = ("--restarts", "2", "--grace", "1")


class Job:
    """Its first attempt runs until it is ended. Later ones note where they ran, which shows without a controller."""

    def __init__(self, world, *options, then="true", **settings):
        self.world, self._notes = world, world.project.with_suffix(".notes")
        self._notes.touch()
        self._notes.chmod(0o666)  # for a login that is not root
        on_end = f'echo "on_end $SPIN_JOB_STATE ${{#TOKEN}}" >> {self._notes}'
        settings = {"lost_after": "4s", "on_end": on_end, **settings}
        world.configure(**{key: value for key, value in settings.items() if value is not None})
        note = f'echo "attempt $SPIN_ATTEMPT $SPIN_NODE_NAME $SPIN_NODE_RANK ${{#TOKEN}}" >> {self._notes}'
        world.write({"job.sh": f"[ $SPIN_ATTEMPT = 0 ] && {{ {SLEEP}; }}\n{note}\n{then}\n"})
        self.id = start(world, "--push", *options, "--", "sh", "job.sh")

    def notes(self, kind):
        return sorted(line.partition(" ")[2] for line in self._notes.read_text().splitlines() if line.startswith(kind))

    def await_end_unattended(self):
        wait_until(lambda: self.notes("on_end") and not self.world.supervisors(), "the job to end", timeout=120)

    def record(self, node):
        return record(self.world, node, self.id)

    def info(self, **options):
        return self.world.json("jobs", self.id, **options)

    def await_wait(self, what, **options):
        def waiting():
            info = self.info(**options)
            return info if info["waiting_for"] and info["waiting_for"]["what"] == what else None

        return wait_until(waiting, f"the job to wait for {what}", timeout=120)


def record(world, node, job):
    return json.loads((world.home(node) / f".local/state/spin/nodes/{node}/jobs/{job}/state.json").read_text())


def reboot(world, *nodes, wiping=False):
    for node in nodes:
        world.cluster.crash(node)
    for node in nodes:
        for path in world.home(node).iterdir() if wiping else ():
            shutil.rmtree(path)
        world.cluster.boot(node)
